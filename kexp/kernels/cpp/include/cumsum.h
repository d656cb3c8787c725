// Running sums over the width of a tensor that is seen as [outer, width, inner]. They are in float64, as PyTorch's are.
#pragma once
#include "doubles.h"
#include "rows.h"

namespace kexp {
namespace {

constexpr int MAX_COLUMNS = 1024;  // of a task, where the summed axis is not the last

// Lane i takes the sum of lanes 0 to i.
template <int distance = 1>
KEXP_INLINE dvec running_sums(dvec value) {
    dvec earlier = {};
#if __clang__
    KEXP_UNROLL for (int lane = distance; lane < HALF; lane++) earlier[lane] = value[lane - distance];
#else
    Vector<int64_t, HALF>::type from = {};
    KEXP_UNROLL for (int lane = 0; lane < HALF; lane++) from[lane] = HALF + lane - distance;
    earlier = __builtin_shuffle(earlier, value, from);
#endif
    if constexpr (2 * distance < HALF) return running_sums<2 * distance>(value + earlier);
    return value + earlier;
}

// Threads that share a row first add up their parts, so that each knows where its own sums start.
template <class T>
void cumsum_rows(const T* x, T* out, int64_t rows, int64_t width, int64_t available) {
    double totals[2][MAX_THREADS];  // rows take turns, so that one barrier is enough for each
    for_rows<0>(rows, width, available, 0, true, [&](int64_t first, int64_t last, Share share, float*) {
        for (int64_t row = first; row < last; row++) {
            const T* const from = x + row * width;
            T* const to = out + row * width;
            dvec carried = {};
            if (share.team > 1) {
                Doubles own = {};
                share.sweep<1, 1>([&](int64_t column, int count, int) KEXP_LAMBDA {
                    own = own + as_doubles(load(from + column, count));
                });
                totals[row % 2][share.thread] = own.total();
                share.exchange->barrier.wait(share.team);
                for (int other = 0; other < share.thread; other++) carried += totals[row % 2][other];
            }
            share.sweep<1, 1>([&](int64_t column, int count, int) KEXP_LAMBDA {
                prefetch(from + column, AHEAD_BYTES), prefetch(to + column, AHEAD_BYTES);
                const Doubles values = as_doubles(load(from + column, count));
                const dvec low = running_sums(values.low), high = running_sums(values.high) + low[HALF - 1];
                store(to + column, as_floats({carried + low, carried + high}), count);
                carried += high[HALF - 1];
            });
        }
    });
}

template <class T>
void cumsum(const T* x, T* out, int64_t outer, int64_t width, int64_t inner, int64_t available) {
    if (inner == 1) return cumsum_rows(x, out, outer, width, available);
    const int64_t threads = useful_threads(available, outer * width * inner);
    const int64_t columns = least(MAX_COLUMNS, round_up(pieces(inner, pieces(threads, outer)), LANES));
    const int64_t tiles = pieces(inner, columns), tasks = outer * tiles;
    parallel(least(threads, tasks), [&](int thread, int team) {
        Doubles sums[MAX_COLUMNS / LANES];
        for (int64_t task = tasks * thread / team; task < tasks * (thread + 1) / team; task++) {
            const int64_t start = task % tiles * columns;
            const Share tile{0, least(columns, inner - start)};
            for (int64_t slot = 0; slot * LANES < tile.end; slot++) sums[slot] = Doubles{};
            for (int64_t row = 0, at = task / tiles * width * inner + start; row < width; row++, at += inner) {
                tile.sweep<1, 1>([&](int64_t column, int count, int) KEXP_LAMBDA {
                    prefetch(x + at + column, AHEAD_BYTES), prefetch(out + at + column, AHEAD_BYTES);
                    Doubles& sum = sums[column / LANES];
                    sum = sum + as_doubles(load(x + at + column, count));
                    store(out + at + column, as_floats(sum), count);
                });
            }
        }
    });
}

}  // namespace
}  // namespace kexp
