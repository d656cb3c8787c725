// Shares numbered tasks among threads, and gives each thread working memory.
#pragma once
#include <stdlib.h>

#include "host.h"
#include "tile.h"

namespace kexp {
namespace {

// Waking the threads costs about as much as this many vector multiply-adds.
constexpr int64_t WAKING_COST = 6000;

// Once they are awake, one more that works costs little, so its share may be smaller than that.
inline int threads_for(int64_t vector_operations, int64_t available) {
    if (vector_operations < 2 * WAKING_COST) return 1;
    return most(1, least(least(available, MAX_THREADS), vector_operations / (WAKING_COST / 4)));
}

// Each thread owns a run of consecutive tasks, so that it finds its data in its own cache on the next call. When that
// is done it takes what a few others have left, so that one slow core does not hold up the rest.
class Tasks {
    static constexpr int HELPED = 3;  // each look at another's counter is a cache miss, for its owner too
    struct alignas(CACHE_LINE) Run { int64_t next, end; } runs[MAX_THREADS];

  public:
    const int threads;

    Tasks(int64_t count, int wanted) : threads(least(wanted, count)) {
        for (int thread = 0; thread < threads; thread++)
            runs[thread] = {pieces(count * thread, threads), pieces(count * (thread + 1), threads)};
    }

    // In a team of fewer than `threads`, a thread owns several runs. Those that it helps are far apart, since slow
    // cores tend to be neighbours.
    template <class Body>
    void work(int thread, int team, Body body) {
        const int owned = (threads - thread + team - 1) / team, helped = least(HELPED, threads - 1);
        for (int turn = 0; turn < owned + helped; turn++) {
            const int offset = turn < owned ? turn * team : (turn - owned + 1) * threads / (helped + 1);
            Run& run = runs[(thread + offset) % threads];
            while (__atomic_load_n(&run.next, __ATOMIC_RELAXED) < run.end) {
                int64_t task = __atomic_fetch_add(&run.next, 1, __ATOMIC_RELAXED);
                if (task < run.end) body(task);
            }
        }
    }
};

// Where tasks are too few for the threads, each is cut into parts along the axis that it sums over: K, or the keys.
struct Split {
    static constexpr int64_t SHORTEST = 64;  // terms; a shorter part costs more to merge than to compute
    int64_t tasks, parts, length;            // `length` terms in each part but the last
    int threads;

    Split() = default;
    Split(int64_t tasks, int64_t terms, int64_t vector_operations, int64_t available)
        : tasks(tasks), parts(1), length(terms), threads(threads_for(vector_operations, available)) {
        if (threads >= 2 * tasks && terms >= 2 * SHORTEST && vector_operations >= 4 * WAKING_COST) {
            length = round_up(pieces(terms, least(threads / tasks, terms / SHORTEST)), 16);
            parts = pieces(terms, length);
        }
        threads = least(threads, tasks * parts);
    }
};

// It is on the stack if small, so that a short call, such as one in decoding, allocates nothing.
template <class T>
class Scratch {
    alignas(CACHE_LINE) char small[16 << 10];
    void* const block;

  public:
    T* const data;

    explicit Scratch(int64_t count)
        : block(count * sizeof(T) <= sizeof small ? small : malloc(count * sizeof(T) + CACHE_LINE)),
          data(count ? reinterpret_cast<T*>(round_up(reinterpret_cast<intptr_t>(block), CACHE_LINE)) : nullptr) {
        if (!block) abort();
    }
    Scratch(const Scratch&) = delete;
    ~Scratch() {
        if (block != small) free(block);
    }
};

// The results of the parts of split tasks, `size` floats each. The thread that finishes a task's last part merges them
// in their order, so no thread waits and no result depends on timing.
class Partials {
    const int64_t parts, size;
    Scratch<float> memory;
    int finished[MAX_THREADS / 2];

  public:
    Partials(const Split& split, int64_t size)
        : parts(split.parts), size(round_up(size, CACHE_LINE / sizeof(float))),
          memory(parts > 1 ? split.tasks * parts * this->size : 0) {
        for (int task = 0; parts > 1 && task < split.tasks; task++) finished[task] = 0;
    }

    float* of(int64_t task, int64_t part) const { return memory.data + (task * parts + part) * size; }

    // Counts a part as stored, and tells whether all of the task's now are.
    bool finish(int64_t task) { return __atomic_add_fetch(&finished[task], 1, __ATOMIC_ACQ_REL) == parts; }
};

}  // namespace
}  // namespace kexp
