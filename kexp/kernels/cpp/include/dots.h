// A GEMM whose N is 1. A tile's vectors run along N, so here they run along K instead: each row is a dot product.
#pragma once
#include "blocks.h"
#include "panels.h"

namespace kexp {
namespace {

constexpr int DOT_ROWS = 4;             // that share each load of the vector
constexpr int DOT_DEPTH = 256 * LANES;  // terms summed in registers. Adding up such sums keeps long ones accurate.

template <class T, class Epilogue>
__attribute__((noinline)) void dot_rows(const T* x, int64_t m, Weight<T> weight, int64_t available, const Epilogue& epilogue) {
    const int64_t k = weight.k, groups = pieces(m, DOT_ROWS);
    Scratch<T> gathered(weight.k_stride == 1 ? 0 : k);
    for (int64_t term = 0; gathered.data && term < k; term++) gathered.data[term] = weight.data[term * weight.k_stride];
    const T* const vector = gathered.data ? gathered.data : weight.data;
    parallel(least(groups, threads_for(4 * m * pieces(k, LANES), available)), [&](int thread, int team) {
        for (int64_t group = groups * thread / team; group < groups * (thread + 1) / team; group++) {
            const int64_t first = group * DOT_ROWS, rows = least(DOT_ROWS, m - first);
            vec totals[DOT_ROWS] = {};
            for (int64_t begin = 0; begin < k; begin += DOT_DEPTH) {
                vec sums[DOT_ROWS] = {};
                auto take = [&](int64_t term, int count) __attribute__((always_inline)) {
                    const vec values = load(vector + term, count);
                    KEXP_UNROLL for (int row = 0; row < DOT_ROWS; row++)
                        sums[row] += load(x + (first + least(row, rows - 1)) * k + term, count) * values;
                };
                int64_t term = begin;
                const int64_t end = least(begin + DOT_DEPTH, k);
                for (; term + LANES <= end; term += LANES) take(term, LANES);
                if (term < end) take(term, end - term);
                KEXP_UNROLL for (int row = 0; row < DOT_ROWS; row++) totals[row] += sums[row];
            }
            float results[DOT_ROWS * PANEL];
            KEXP_UNROLL for (int row = 0; row < DOT_ROWS; row++) store(results + row * PANEL, splat(reduce_sum(totals[row])));
            finish(epilogue, results, first, rows, 0, 1);
        }
    });
}

}  // namespace
}  // namespace kexp
