// The register tile of an indirect GEMM: each row of x is a pointer for each tap, into the input or at zeros.
// Define KEXP_DEPTHWISE and KEXP_WINOGRAD first, each as true or false.
#pragma once
#include "tile.h"

namespace kexp {
namespace {

constexpr bool DEPTHWISE = KEXP_DEPTHWISE, WINOGRAD = KEXP_WINOGRAD;

// Memory that is needed soon, in pieces as long as a panel is wide. The next tile asks for them at even gaps between its
// steps: all at once, they would stall it.
class Wishes {
    static constexpr int CAPACITY = 512;
    const char* pieces[CAPACITY];

  public:
    static constexpr int PIECE = most(PANEL * sizeof(float), CACHE_LINE);
    int count = 0;

    KEXP_INLINE void add(const void* start, int64_t bytes) {
        for (int64_t i = 0; i < bytes && count < CAPACITY; i += PIECE) pieces[count++] = static_cast<const char*>(start) + i;
    }

    KEXP_INLINE void fetch(int index) const {
        KEXP_UNROLL for (int line = 0; line < PIECE; line += CACHE_LINE) __builtin_prefetch(pieces[index] + line, 0, 2);
    }

    KEXP_INLINE void fetch_from(int index) {
        for (; index < count; index++) fetch(index);
        count = 0;
    }
};

// Runs of memory at even distances, such as a part of each channel's plane. They are wished for little by little, in
// step with the `rows` of work that must be done before they are needed.
struct Backlog {
    const void* start = nullptr;
    int64_t runs = 0, stride = 0, bytes = 0, rows = 1;
    int64_t run = 0, offset = 0, credit = 0;

    KEXP_INLINE void advance(Wishes& wishes, int rows_done) {
        for (credit += rows_done * runs * bytes; credit > 0 && run < runs; credit -= rows * Wishes::PIECE) {
            wishes.add(static_cast<const char*>(start) + run * stride + offset, 1);
            if ((offset += Wishes::PIECE) >= bytes) credit += rows * (offset - bytes), offset = 0, run++;
        }
    }
};

// sums[row][column] (+)= the sum over taps and terms of pointers[tap * tap_stride + row][first + term] * w[step][column].
// Rows of `sums` and steps of `w` are as wide as the tile. Depthwise, a tap has one step, and column c reads `first + c`.
struct IndirectTile {
    const float* const* pointers;
    int64_t tap_stride, taps, first, terms;
    const float* w;
    float* sums;
    bool accumulate;
    int columns;
};

template <int rows, int vectors>
__attribute__((noinline)) void multiply_indirect(const IndirectTile& tile, Wishes& wishes) {
    vec sums[rows][vectors];
    KEXP_UNROLL for (int row = 0; row < rows; row++)
        KEXP_UNROLL for (int v = 0; v < vectors; v++) sums[row][v] = vec{};

    const float* w = tile.w;
    const int64_t first = tile.first, end = first + tile.terms;
    const int gap = most(uint32_t(tile.taps * tile.terms) / uint32_t(wishes.count + 1), 1);
    int fetched = 0, until_fetch = wishes.count ? 1 : -1;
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
                if (__builtin_expect(--until_fetch == 0, 0)) {
                    wishes.fetch(fetched++);
                    until_fetch = fetched < wishes.count ? gap : -1;
                }
                KEXP_UNROLL for (int v = 0; v < vectors; v++, w += LANES) columns[v] = load(w);
                KEXP_UNROLL for (int row = 0; row < rows; row++) {
                    const vec value = splat(pixels[row][term]);
                    KEXP_UNROLL for (int v = 0; v < vectors; v++) sums[row][v] += value * columns[v];
                }
            } while (++term != end);
        }
    }

    wishes.fetch_from(fetched);
    float* out = tile.sums;
    const bool accumulate = tile.accumulate;
    KEXP_UNROLL for (int row = 0; row < rows; row++)
        KEXP_UNROLL for (int v = 0; v < vectors; v++, out += LANES) store(out, accumulate ? sums[row][v] + load(out) : sums[row][v]);
}

// Picks the tile at run time.
template <int max_rows = TILE_ROWS, int max_vectors = TILE_VECTORS>
KEXP_INLINE void multiply(int rows, int vectors, const IndirectTile& tile, Wishes& wishes) {
    if constexpr (max_rows > 1)
        if (rows < max_rows) return multiply<max_rows - 1, max_vectors>(rows, vectors, tile, wishes);
    if constexpr (max_vectors > 1)
        if (vectors < max_vectors) return multiply<max_rows, max_vectors - 1>(max_rows, vectors, tile, wishes);
    multiply_indirect<max_rows, max_vectors>(tile, wishes);
}

// Runs `whole` on `count` rows, tile by tile, with before(first, rows) and after(first, rows, sums) around each.
// With `keeps_sums`, each tile has rows of its own in `whole.sums`; otherwise all use the same.
// With `is_cold`, the tiles together fetch the weights that follow their own, which in a model come from main memory.
template <class Before, class After>
KEXP_INLINE void multiply_rows(IndirectTile whole, int count, bool keeps_sums, bool is_cold, Wishes& wishes, Before before,
                               After after) {
    const RowTiles tiles(count);
    const int vectors = pieces(whole.columns, LANES);
    const int64_t bytes = whole.taps * whole.terms * vectors * sizeof(vec), share = round_up(pieces(bytes, tiles.count), Wishes::PIECE);
    IndirectTile tile = whole;
    for (int i = 0; i < tiles.count; i++) {
        const int first = tiles.first(i), rows = tiles.rows(i);
        tile.pointers = whole.pointers + first;
        if (keeps_sums) tile.sums = whole.sums + first * vectors * LANES;
        before(first, rows);
        if (is_cold) wishes.add(reinterpret_cast<const char*>(whole.w) + bytes + i * share, least(share, bytes - i * share));
        multiply(rows, vectors, tile, wishes);
        after(first, rows, tile.sums);
    }
}

}  // namespace
}  // namespace kexp
