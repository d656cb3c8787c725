// The register tile of an indirect GEMM: each row of x is a pointer for each tap, into the input or at zeros.
// Define KEXP_DEPTHWISE and KEXP_WINOGRAD first, each as true or false.
#pragma once
#include "tile.h"

namespace kexp {
namespace {

constexpr bool DEPTHWISE = KEXP_DEPTHWISE, WINOGRAD = KEXP_WINOGRAD;

template <class T>
KEXP_INLINE void prefetch_row(const T* row, int columns) {
    for (int column = 0; column < columns; column += CACHE_LINE / sizeof(T)) __builtin_prefetch(row + column, 0, 2);
}

// sums[row][column] (+)= the sum over taps and terms of pointers[tap * tap_stride + row][first + term] * w[step][column].
// Rows of `sums` and steps of `w` are as wide as the tile. Depthwise, a tap has one step, and column c reads `first + c`.
struct IndirectTile {
    const float* const* pointers;
    int64_t tap_stride, taps, first, terms;
    const float* w;
    float* sums;
    bool accumulate;
    int columns;
    const char* ahead;  // memory that later tiles need, fetched a line per step behind the arithmetic
    int64_t ahead_stride;
};

template <int rows, int vectors>
__attribute__((noinline)) void multiply_indirect(const IndirectTile& tile) {
    vec sums[rows][vectors];
    KEXP_UNROLL for (int row = 0; row < rows; row++)
        KEXP_UNROLL for (int v = 0; v < vectors; v++) sums[row][v] = vec{};

    const float* w = tile.w;
    const char* ahead = tile.ahead;
    const int64_t first = tile.first, end = first + tile.terms, ahead_stride = tile.ahead_stride;
    const int last_count = tile.columns - (vectors - 1) * LANES;
    for (const float* const* x = tile.pointers, *const* stop = x + tile.taps * tile.tap_stride; x != stop; x += tile.tap_stride) {
        vec columns[vectors];
        if constexpr (DEPTHWISE) {
            KEXP_UNROLL for (int v = 0; v < vectors; v++, w += LANES) columns[v] = load(w);
            KEXP_UNROLL for (int row = 0; row < rows; row++) {
                const float* const pixel = x[row] + first;
                KEXP_UNROLL for (int v = 0; v < vectors; v++)
                    sums[row][v] += load(pixel + v * LANES, v + 1 < vectors ? LANES : last_count) * columns[v];
            }
        } else {
            const float* pixels[rows];
            KEXP_UNROLL for (int row = 0; row < rows; row++) pixels[row] = x[row];
            int64_t term = first;
#if !KEXP_AVX512
#pragma GCC unroll 2  // with narrow vectors a step is so short that the loop's own instructions count
#endif
            do {
                __builtin_prefetch(ahead, 0, 2);
                ahead += ahead_stride;
                KEXP_UNROLL for (int v = 0; v < vectors; v++, w += LANES) columns[v] = load(w);
                KEXP_UNROLL for (int row = 0; row < rows; row++) {
                    const vec value = splat(pixels[row][term]);
                    KEXP_UNROLL for (int v = 0; v < vectors; v++) sums[row][v] += value * columns[v];
                }
            } while (++term != end);
        }
    }

    float* out = tile.sums;
    const bool accumulate = tile.accumulate;
    KEXP_UNROLL for (int row = 0; row < rows; row++)
        KEXP_UNROLL for (int v = 0; v < vectors; v++, out += LANES) store(out, accumulate ? sums[row][v] + load(out) : sums[row][v]);
}

// Picks the tile at run time.
template <int max_rows = TILE_ROWS, int max_vectors = TILE_VECTORS>
KEXP_INLINE void multiply(int rows, int vectors, const IndirectTile& tile) {
    if constexpr (max_rows > 1)
        if (rows < max_rows) return multiply<max_rows - 1, max_vectors>(rows, vectors, tile);
    if constexpr (max_vectors > 1)
        if (vectors < max_vectors) return multiply<max_rows, max_vectors - 1>(max_rows, vectors, tile);
    multiply_indirect<max_rows, max_vectors>(tile);
}

// Runs `whole` on `count` rows, tile by tile, which together fetch the weights that follow its own: in a model, they
// come from main memory. It calls before(first, rows) and after(first, rows, sums) around each tile.
// With `keeps_sums`, each tile has rows of its own in `whole.sums`; otherwise all use the same.
template <class Before, class After>
KEXP_INLINE void multiply_rows(IndirectTile whole, int count, bool keeps_sums, Before before, After after) {
    const RowTiles tiles(count);
    const int vectors = pieces(whole.columns, LANES);
    const int64_t steps = whole.taps * whole.terms;
    IndirectTile tile = whole;
    tile.ahead = reinterpret_cast<const char*>(whole.w + steps * vectors * LANES);
    tile.ahead_stride = least(CACHE_LINE, pieces(vectors * sizeof(vec), tiles.count));
    for (int i = 0; i < tiles.count; i++, tile.ahead += steps * tile.ahead_stride) {
        const int first = tiles.first(i), rows = tiles.rows(i);
        tile.pointers = whole.pointers + first;
        if (keeps_sums) tile.sums = whole.sums + first * vectors * LANES;
        before(first, rows);
        multiply(rows, vectors, tile);
        after(first, rows, tile.sums);
    }
}

}  // namespace
}  // namespace kexp
