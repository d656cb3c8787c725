// What a kernel takes from the process that loads it: torch's OpenMP threads, and a cheap call from Python or C.
// Both are declared here by their stable C names, so a build needs neither -fopenmp nor Python's headers.
// They are weak so that a kernel also links into a plain program, where it runs on one thread.
#pragma once
#include <sched.h>
#include <stdint.h>

#define KEXP_WEAK extern "C" __attribute__((weak))
KEXP_WEAK void GOMP_parallel(void (*body)(void*), void* data, unsigned threads, unsigned flags);
KEXP_WEAK int omp_get_thread_num();
KEXP_WEAK int omp_get_num_threads();
KEXP_WEAK void* PyCFunction_NewEx(void* definition, void* self, void* module);
KEXP_WEAK long long PyLong_AsLongLong(void* object);
KEXP_WEAK double PyFloat_AsDouble(void* object);
KEXP_WEAK void* PyBool_FromLong(long value);
KEXP_WEAK void* PyErr_Occurred();
KEXP_WEAK void* PyErr_NoMemory();
KEXP_WEAK int PyErr_BadArgument();
KEXP_WEAK void* PyEval_SaveThread();
KEXP_WEAK void PyEval_RestoreThread(void* state);

namespace kexp {
namespace {

constexpr int MAX_THREADS = 256;

template <class A, class B> constexpr bool same = false;
template <class A> constexpr bool same<A, A> = true;

// Runs body(thread, team) on each thread of a team of at most `threads`. OpenMP may grant fewer, or just one.
// It starts all of torch's threads and idles the rest: for a smaller team libgomp ends threads, and then creates them
// again for torch's next region.
template <class Body>
inline void parallel(int64_t threads, Body body) {
    if (threads <= 1 || !GOMP_parallel) return body(0, 1);
    struct Job { Body body; int64_t threads; } job{body, threads};
    auto enter = [](void* data) {
        Job& job = *static_cast<Job*>(data);
        const int thread = omp_get_thread_num(), granted = omp_get_num_threads();
        if (thread < job.threads) job.body(thread, granted < job.threads ? granted : job.threads);
    };
    GOMP_parallel(enter, &job, 0, 0);
}

// For the team of one call of `parallel`. OpenMP's own barrier would wait for the idle threads too.
class alignas(64) Barrier {
    static constexpr int SPINS = 256;  // a few microseconds. After that, the missing thread may need this very core.
    int64_t arrivals = 0;

  public:
    void wait(int team) {
        const int64_t all = (__atomic_fetch_add(&arrivals, 1, __ATOMIC_ACQ_REL) / team + 1) * team;
        for (int64_t spins = 0; __atomic_load_n(&arrivals, __ATOMIC_ACQUIRE) < all; spins++) {
            if (spins >= SPINS) sched_yield();
#if __x86_64__
            __builtin_ia32_pause();
#endif
        }
    }
};

template <class T> inline T from_python(void* object) { return (T)PyLong_AsLongLong(object); }
template <> inline float from_python<float>(void* object) { return PyFloat_AsDouble(object); }
template <> inline double from_python<double>(void* object) { return PyFloat_AsDouble(object); }

template <class T> constexpr bool is_real = same<T, float> || same<T, double>;

template <class T>
inline T from_word(int64_t word) {
    if constexpr (is_real<T>) {
        double value;
        __builtin_memcpy(&value, &word, sizeof word);
        return value;
    } else {
        return (T)word;
    }
}

// A function that takes its arguments as an array of words. `kinds` has 'd' for a double, and 'q' for any other.
struct Callee {
    bool (*call)(const int64_t* words);
    const char* kinds;
};

template <auto function> struct Export;

template <class Result, class... Parameters, Result (*function)(Parameters...)>
struct Export<function> {
    void* result = nullptr;

    __attribute__((noinline)) static bool run(Parameters... arguments) {
        if constexpr (same<Result, void>) return function(arguments...), true;
        else return function(arguments...);
    }

    // A constructor, because arguments in braces are evaluated from left to right.
    explicit Export(Parameters... arguments) {
        if (PyErr_Occurred()) return;
        void* state = PyEval_SaveThread();
        const bool done = run(arguments...);
        PyEval_RestoreThread(state);
        result = done ? PyBool_FromLong(1) : PyErr_NoMemory();
    }

    static void* call(void*, void** arguments, intptr_t count) {
        if (count == sizeof...(Parameters)) return Export{from_python<Parameters>(*arguments++)...}.result;
        PyErr_BadArgument();
        return nullptr;
    }

    static void* builtin(const char* name) {
        constexpr int METH_FASTCALL = 0x80;
        static struct {
            const char* name;
            decltype(&call) method;
            int flags;
            const char* doc;
        } definition = {name, call, METH_FASTCALL, nullptr};
        return PyCFunction_NewEx(&definition, nullptr, nullptr);
    }

    struct Called {
        bool done;
        explicit Called(Parameters... arguments) : done(run(arguments...)) {}
    };

    static bool call_with(const int64_t* words) { return Called{from_word<Parameters>(*words++)...}.done; }

    static const void* callee() {
        static const char kinds[] = {(is_real<Parameters> ? 'd' : 'q')..., 0};
        static const Callee found{call_with, kinds};
        return &found;
    }
};

}  // namespace
}  // namespace kexp

// Offers a function of pointers, integers and floats to `kexp.runtime.native.function` and to
// `kexp.runtime.sequence`. It runs without the GIL, and returns either nothing or a bool, where false raises MemoryError.
#define KEXP_EXPORT(name) \
    extern "C" void* kexp_export_##name() { return kexp::Export<name>::builtin(#name); } \
    extern "C" const void* kexp_callee_##name() { return kexp::Export<name>::callee(); }
