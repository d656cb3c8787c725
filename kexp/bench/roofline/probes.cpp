// The loops that find a CPU's ceilings. Each repeats inside one parallel region, so that no dispatch is counted.
#include "host.h"
#include "maths.h"

#if defined(__AVX512F__)
constexpr int VECTOR_BYTES = 64, CHAINS = 24;
#elif defined(__AVX__)
constexpr int VECTOR_BYTES = 32, CHAINS = 12;
#elif defined(__aarch64__)
constexpr int VECTOR_BYTES = 16, CHAINS = 24;
#else
constexpr int VECTOR_BYTES = 16, CHAINS = 12;
#endif
constexpr int UNROLL = 4;
typedef float Vector __attribute__((vector_size(VECTOR_BYTES)));

// Makes the compiler compute a value, and forget what it is.
static inline void keep(Vector& value) {
#if defined(__x86_64__)
    asm volatile("" : "+v"(value));
#elif defined(__aarch64__)
    asm volatile("" : "+w"(value));
#else
    asm volatile("" : "+m"(value));
#endif
}

// Calls step(i) on every vector of each thread's own share, which stays in that thread's cache if it fits.
template <class Step>
static void sweep(int64_t bytes, int64_t repeats, int64_t threads, Step step) {
    kexp::parallel(threads, [=](int thread, int team) {
        const Step own = step;
        const int64_t groups = bytes / VECTOR_BYTES / UNROLL;
        const int64_t first = groups * thread / team * UNROLL, last = groups * (thread + 1) / team * UNROLL;
        for (int64_t repeat = 0; repeat < repeats; repeat++) {
            for (int64_t i = first; i < last; i += UNROLL)
#pragma GCC unroll 4
                for (int j = 0; j < UNROLL; j++) own(i + j);
            asm volatile("" ::: "memory");
        }
    });
}

static void read_all(const Vector* from, int64_t bytes, int64_t repeats, int64_t threads) {
    sweep(bytes, repeats, threads, [=](int64_t i) {
        Vector value = from[i];
        keep(value);
    });
}

static void copy_cached(const Vector* from, Vector* to, int64_t bytes, int64_t repeats, int64_t threads) {
    sweep(bytes, repeats, threads, [=](int64_t i) {
        Vector value = from[i];
        keep(value);  // or the loop becomes a call of memcpy
        to[i] = value;
    });
}

// Stores that bypass the cache save reading each line before it is written.
static void copy_streaming(const Vector* from, Vector* to, int64_t bytes, int64_t repeats, int64_t threads) {
#if defined(__AVX__)
    sweep(bytes, repeats, threads, [=](int64_t i) { asm volatile("vmovntps %1, %0" : "=m"(to[i]) : "v"(from[i])); });
#else
    copy_cached(from, to, bytes, repeats, threads);
#endif
}

// Enough independent chains to fill every pipeline, and few enough to stay in registers. Threads take the repeats in
// portions, as a product's do: with even shares, the slowest core would set a ceiling that a kernel can beat.
template <class Step>
static void chains(int64_t repeats, int64_t threads, Step step) {
    const int64_t portion = repeats / 64 + 1;
    int64_t remaining = repeats * threads;
    kexp::parallel(threads, [&](int, int) {
        Vector sums[CHAINS] = {}, a = Vector{} + 0.7f, b = Vector{} + 1.3e-3f;
        keep(b);
        for (int64_t left; (left = __atomic_fetch_sub(&remaining, portion, __ATOMIC_RELAXED)) > 0;)
            for (int64_t repeat = left < portion ? left : portion; repeat > 0; repeat--)
#pragma GCC unroll 24
                for (int chain = 0; chain < CHAINS; chain++) {
                    keep(a);  // or the product is computed once
                    step(sums[chain], a, b);
                    keep(sums[chain]);
                }
    });
}

static void multiply_add(int64_t repeats, int64_t threads) {
    chains(repeats, threads, [](Vector& sum, Vector a, Vector b) { sum += a * b; });
}

// Twice the products of multiply_add. Without the instruction, that is two calls of it.
static void dot_bfloat16(int64_t repeats, int64_t threads) {
#if defined(__AVX512BF16__)
    chains(repeats, threads, [](Vector& sum, Vector a, Vector b) {
        asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    });
#else
    multiply_add(2 * repeats, threads);
#endif
}

// One multiply-add in each repeat, which waits for the one before.
static void one_chain(int64_t repeats, int64_t threads) {
    kexp::parallel(threads, [=](int, int) {
        Vector value = {}, a = Vector{} + 0.7f, b = Vector{} + 1.3e-3f;
        for (int64_t repeat = 0; repeat < repeats; repeat++) {
            value = value * a + b;
            keep(value);
        }
    });
}

// The kernels' own functions, each on values that are ordinary for it.
#define FUNCTION_PROBE(name, expression) \
    static void apply_##name(const kexp::vec* from, kexp::vec* to, int64_t bytes, int64_t repeats, int64_t threads) { \
        constexpr int PARTS = sizeof(Vector) / sizeof(kexp::vec); \
        sweep(bytes, repeats, threads, [=](int64_t i) __attribute__((always_inline)) { \
            for (int64_t part = i * PARTS; part < (i + 1) * PARTS; part++) { \
                const kexp::vec x = from[part]; \
                to[part] = expression; \
            } \
        }); \
    } \
    KEXP_EXPORT(apply_##name)

FUNCTION_PROBE(div, 1.3f / x)
FUNCTION_PROBE(sqrt, kexp::sqrt(x))
FUNCTION_PROBE(exp, kexp::exp(x))
FUNCTION_PROBE(exp2, kexp::exp2(x))
FUNCTION_PROBE(expm1, kexp::expm1(x))
FUNCTION_PROBE(log, kexp::log(x))
FUNCTION_PROBE(log1p, kexp::log1p(x))
FUNCTION_PROBE(tanh, kexp::tanh(x))
FUNCTION_PROBE(erf, kexp::erf(x))
FUNCTION_PROBE(normal_cdf, kexp::normal_cdf(x))

// Of one repeat of multiply_add on one thread.
extern "C" int flops_per_repeat() { return 2 * CHAINS * VECTOR_BYTES / sizeof(float); }

KEXP_EXPORT(read_all)
KEXP_EXPORT(copy_cached)
KEXP_EXPORT(copy_streaming)
KEXP_EXPORT(multiply_add)
KEXP_EXPORT(dot_bfloat16)
KEXP_EXPORT(one_chain)
