// The loops of a row kernel: how rows go to threads, how a pass walks along a row, and how it accumulates.
#pragma once
#if !__clang__
// Interleaves the unrolled steps, each of which is a long chain. GCC leaves this off on x86.
#pragma GCC optimize("schedule-insns", "sched-pressure")
#endif
#include <stdlib.h>

#include "host.h"
#include "maths.h"

#define KEXP_LAMBDA __attribute__((always_inline))

namespace kexp {
namespace {

constexpr int64_t ELEMENTS_PER_THREAD = 2048;  // less work than this does not pay for waking a thread
constexpr int64_t SHARED_WIDTH = 16384;        // a thread's part of a row from which the barriers cost little
constexpr int KEPT_GAP = 128;                  // floats
constexpr int STEPS_PER_CARRY = 32;            // plain additions between two compensated ones

inline int64_t useful_threads(int64_t threads, int64_t elements) {
    return least(least(threads, MAX_THREADS), pieces(elements, ELEMENTS_PER_THREAD));
}

// Accumulators. `parts` of them run side by side, so that an addition need not wait for the one before it.

template <int parts>
struct Sum {
    vec part[parts] = {};
    vec carried = {}, lost = {};  // Kahan's running sum, and what it has rounded away

    static KEXP_INLINE vec combine(vec a, vec b) { return a + b; }
    KEXP_INLINE void take(vec value, int count, int step) { part[step % parts] += first_lanes(value, count, 0); }
    KEXP_INLINE vec lanes() const { return (parts_total() + lost) + carried; }

    // Keeps the error of a long sum from growing with its length.
    KEXP_INLINE void carry() {
        vec term = parts_total() + lost, sum = carried + term;
        lost = abs(sum) < INF ? term - (sum - carried) : vec{};
        carried = sum;
        KEXP_UNROLL for (int step = 0; step < parts; step++) part[step] = vec{};
    }

    template <int from = 0, int many = parts>
    KEXP_INLINE vec parts_total() const {
        if constexpr (many == 1) return part[from];
        else return parts_total<from, many / 2>() + parts_total<from + many / 2, many - many / 2>();
    }
};

// The maximum if `sign` is 1, and the minimum if it is -1. A sum of squares is NaN only if a term is, so it watches
// for NaN on the multipliers, which would otherwise be idle.
template <int parts, int sign>
struct Extreme {
    vec part[parts], squares[parts];

    KEXP_INLINE Extreme() {
        KEXP_UNROLL for (int step = 0; step < parts; step++) part[step] = splat(-sign * INF), squares[step] = splat(1);
    }
    static KEXP_INLINE vec combine(vec a, vec b) { return sign > 0 ? maximum(a, b) : minimum(a, b); }
    static KEXP_INLINE vec ordered(vec a, vec b) { return sign > 0 ? at_least(a, b) : at_most(a, b); }
    KEXP_INLINE void carry() {}

    KEXP_INLINE void take(vec value, int count, int step) {
        value = first_lanes(value, count, -sign * INF);
        part[step % parts] = ordered(part[step % parts], value);
        squares[step % parts] += value * value;
    }

    KEXP_INLINE vec lanes() const {
        vec result = part[0], watch = squares[0];
        KEXP_UNROLL for (int step = 1; step < parts; step++)
            result = ordered(result, part[step]), watch += squares[step];
        return watch == watch ? result : watch;
    }
};

template <int parts> using Max = Extreme<parts, 1>;
template <int parts> using Min = Extreme<parts, -1>;

// Where the threads that share a row pool their parts of a reduction.
struct Exchange {
    Barrier barrier;
    float parts[MAX_THREADS];
};

// One thread's part of each of its rows: all of the row, unless the rows are too few to go round.
struct Share {
    int64_t begin, end;  // columns
    int thread, team;    // among the threads that share a row
    Exchange* exchange;

    // Where column 0 of the nth row of kept values would lie. The gap keeps the rows apart in the cache's sets.
    KEXP_INLINE float* kept_row(float* kept, int nth) const {
        return kept + nth * (round_up(end - begin, 64) + KEPT_GAP) - begin;
    }

    // Calls body(column, count, step) for each vector, `step` counting within the unrolled loop.
    template <int unroll, int parts, class Body, class... Accumulators>
    KEXP_INLINE void sweep(Body body, Accumulators&... accumulators) const {
        int64_t column = begin;
        const int64_t stop = end;
        for (;;) {
            int64_t pause = sizeof...(accumulators) ? least(stop, column + STEPS_PER_CARRY * parts * LANES) : stop;
            for (; column + unroll * LANES <= pause; column += unroll * LANES)
                KEXP_UNROLL for (int step = 0; step < unroll; step++) body(column + step * LANES, LANES, step);
            if (pause == stop) break;
            (accumulators.carry(), ...);
        }
        for (; column + LANES <= stop; column += LANES) body(column, LANES, 0);
        if (column < stop) body(column, int(stop - column) % LANES, parts - 1);
    }

    // The reduction over the whole row, in every lane.
    template <class Accumulator>
    KEXP_INLINE vec total(const Accumulator& so_far) const {
        vec mine = across_lanes(so_far.lanes(), Accumulator::combine);
        return __builtin_expect(team == 1, 1) ? mine : splat(team_total<Accumulator>(mine[0]));
    }

    template <class Accumulator>
    __attribute__((noinline)) float team_total(float mine) const {
        exchange->parts[thread] = mine;
        exchange->barrier.wait(team);
        vec all = splat(exchange->parts[0]);
        for (int other = 1; other < team; other++) all = Accumulator::combine(all, splat(exchange->parts[other]));
        exchange->barrier.wait(team);
        return all[0];
    }
};

// Calls run(first, last) on a thread's tasks: its even part if `per_task` is 0, or else whichever come next.
// The team must not outnumber the tasks.
template <class Run>
KEXP_INLINE void take_tasks(int64_t tasks, int64_t per_task, int64_t* next, int thread, int team, Run run) {
    if (!per_task || team == 1) return run(tasks * thread / team, tasks * (thread + 1) / team);
    for (int64_t first; (first = __atomic_fetch_add(next, per_task, __ATOMIC_RELAXED)) < tasks;)
        run(first, least(tasks, first + per_task));
}

// Threads take whole rows, unless sharing each row keeps more of them busy.
struct RowPlan {
    int64_t threads;
    bool shared;

    RowPlan(int64_t rows, int64_t width, bool reduces, int64_t available) {
        const int64_t useful = useful_threads(available, rows * width);
        const int64_t sharing = least(useful, reduces ? width / SHARED_WIDTH : pieces(width, 64));
        shared = sharing == useful ? rows < 4 * useful && rows % useful : sharing > rows;
        threads = shared ? sharing : least(useful, rows);
    }
};

// Calls run(first_row, last_row, share, kept) until every element is done. False if there is no memory for kept values.
template <int kept_values, class Run>
bool for_rows(int64_t rows, int64_t width, int64_t available, int64_t rows_per_task, bool reduces, Run run) {
    const RowPlan plan(rows, width, reduces, available);
    const int64_t threads = plan.threads;
    const bool shared = plan.shared;
    // Whole cache lines, so that threads share none and streaming stores stay aligned.
    auto span = [&](int team) { return pieces(width, shared ? 64 * team : 64) * 64; };
    // OpenMP may grant fewer threads than asked; their longer spans still fit.
    int64_t room = kept_values * threads * (span(threads) + 64 + KEPT_GAP);
    void* memory = kept_values ? malloc((room + 16) * sizeof(float)) : nullptr;
    if (kept_values && !memory) return false;
    float* kept = (float*)(((uintptr_t)memory + 63) & -64);
    Exchange exchange;
    alignas(64) int64_t next = 0;
    parallel(threads, [&](int thread, int team) {
        float* mine = kept + kept_values * thread * (span(team) + KEPT_GAP);
        if (shared) {
            int64_t begin = least(width, thread * span(team));
            return run(0, rows, Share{begin, least(width, begin + span(team)), thread, team, &exchange}, mine);
        }
        take_tasks(rows, rows_per_task, &next, thread, team, [&](int64_t first, int64_t last) {
            run(first, last, Share{0, width, 0, 1, &exchange}, mine);
        });
    });
    free(memory);
    return true;
}

template <class T>
KEXP_INLINE bool aligned(const T* address) { return (uintptr_t)address % (LANES * sizeof(T)) == 0; }

template <bool may_stream = true, class T>
KEXP_INLINE void put(T* to, vec value, int count, bool streams = true) {
    if (may_stream && streams && count == LANES) stream(to, value);
    else store(to, value, count);
}

constexpr int AHEAD_BYTES = 2048;  // by which a prefetch usually leads; without any, a large tensor takes a third longer

KEXP_INLINE void prefetch(const void* address, int bytes_ahead) {
    __builtin_prefetch((const void*)((uintptr_t)address + bytes_ahead));
}

// Moves each value one place on, and the last to the front.
template <class T, int size>
KEXP_INLINE void age(T (&values)[size]) {
    T last = values[size - 1];
    KEXP_UNROLL for (int place = size - 1; place > 0; place--) values[place] = values[place - 1];
    values[0] = last;
}

}  // namespace
}  // namespace kexp
