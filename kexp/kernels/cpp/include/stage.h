// Copies that bring an operand into the order and the type that a tile reads. Edges are padded with zeros to a whole
// step and a whole vector.
#pragma once
#include "tile.h"

namespace kexp {
namespace {

// Lanes i of `b` and i + distance of `a` change places, for every i without that bit.
template <int distance>
KEXP_INLINE void exchange(vec& a, vec& b) {
    vec low, high;
#if __clang__
    KEXP_UNROLL for (int lane = 0; lane < LANES; lane++) {
        low[lane] = lane & distance ? b[lane ^ distance] : a[lane];
        high[lane] = lane & distance ? b[lane] : a[lane ^ distance];
    }
#else
    ivec from = lane_index() + (((lane_index() & distance) != 0) & (LANES - distance));
    low = __builtin_shuffle(a, b, from);
    high = __builtin_shuffle(a, b, from + distance);
#endif
    a = low, b = high;
}

template <int distance = LANES / 2>
KEXP_INLINE void transpose(vec (&square)[LANES]) {
    KEXP_UNROLL for (int row = 0; row < LANES; row++)
        if (!(row & distance)) exchange<distance>(square[row], square[row + distance]);
    if constexpr (distance > 1) transpose<distance / 2>(square);
}

// Vector i of the result is column i of the `rows` x `columns` corner at `from`; the rest is zero.
template <class T>
KEXP_INLINE void load_transposed(vec (&square)[LANES], const T* from, int64_t stride, int64_t rows, int64_t columns) {
    if (rows >= LANES && columns >= LANES) {
        KEXP_UNROLL for (int row = 0; row < LANES; row++) square[row] = load(from + row * stride);
    } else {
        vec edge[LANES];
        for (int row = 0; row < LANES; row++)
            edge[row] = row < rows ? load(from + row * stride, least(columns, LANES)) : vec{};
        KEXP_UNROLL for (int row = 0; row < LANES; row++) square[row] = edge[row];
    }
    transpose(square);
}

// Stores one vector of one step. `terms` has a vector for each of the step's terms, in values that W holds exactly.
template <class W>
KEXP_INLINE void store_step(W* to, const vec* terms) {
    if constexpr (same<W, pair>) write_bytes(to, (uvec)terms[0] >> 16 | (uvec)terms[1], sizeof(vec));
    else store(to, terms[0]);
}

// Rows of `depth` terms stay rows, and are rounded to T.
template <class T = float, class X, class Given>
void stage_rows(X* to, int64_t to_stride, const Given* from, int64_t stride, int64_t rows, int64_t depth) {
    auto copy = [&](int64_t term, int count) {
        if constexpr (!same<X, pair>) {
            const vec values = load(from + term, count);
            store(to + term, same<Given, T> ? values : round_to<T>(values));
        } else if constexpr (same<Given, bfloat16>) {
            write_bytes(to + term / 2, read_bytes<hvec>(from + term, count * sizeof(Given)), sizeof(hvec));
        } else {
            write_bytes(to + term / 2, narrow(load(from + term, count), bfloat16{}), sizeof(hvec));
        }
    };
    const int64_t whole = depth / LANES * LANES;
    for (int64_t row = 0; row < rows; row++, to += to_stride, from += stride) {
        for (int64_t term = 0; term < whole; term += LANES) copy(term, LANES);
        if (whole < depth) copy(whole, depth - whole);
    }
}

// Rows of `columns` values, one row for each term, become steps.
template <class W, class T>
void stage_steps(W* to, int64_t to_stride, const T* from, int64_t stride, int64_t depth, int64_t columns) {
    for (int64_t term = 0; term < depth; term += TERMS<W>, to += to_stride, from += TERMS<W> * stride) {
        for (int64_t column = 0; column < columns; column += LANES) {
            vec terms[TERMS<W>];
            KEXP_UNROLL for (int i = 0; i < TERMS<W>; i++)
                terms[i] = term + i < depth ? load(from + i * stride + column, least(columns - column, LANES)) : vec{};
            store_step(to + column, terms);
        }
    }
}

// Rows of `depth` terms, one row for each column, become the steps of a panel.
template <class W, class T>
void stage_transposed(W* to, const T* from, int64_t stride, int64_t columns, int64_t depth) {
    for (int64_t column = 0; column < columns; column += LANES) {
        for (int64_t term = 0; term < depth; term += LANES) {
            vec square[LANES];
            load_transposed(square, from + column * stride + term, stride, columns - column, depth - term);
            KEXP_UNROLL for (int i = 0; i < LANES; i += TERMS<W>)
                if (term + i < depth) store_step(to + (term + i) / TERMS<W> * PANEL + column, square + i);
        }
    }
}

}  // namespace
}  // namespace kexp
