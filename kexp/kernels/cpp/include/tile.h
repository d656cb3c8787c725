// The register tile under every matrix product: a few rows of x times a panel of w, summed in float32.
// Define KEXP_TILE_ROWS and KEXP_TILE_VECTORS first. Every smaller tile is compiled too, and serves the edges.
#pragma once
#include "host.h"
#include "simd.h"

namespace kexp {
namespace {

constexpr int TILE_ROWS = KEXP_TILE_ROWS, TILE_VECTORS = KEXP_TILE_VECTORS;
constexpr int PANEL = TILE_VECTORS * LANES;  // columns, and the distance between rows of a panel or of its sums
constexpr int CACHE_LINE = 64;
constexpr int STREAM_AHEAD = 4096;  // bytes by which a fetch from main memory leads the arithmetic

template <bool first, class A, class B> struct Either { using type = A; };
template <class A, class B> struct Either<false, A, B> { using type = B; };

// Two bfloat16 that are neighbours along the summed axis, the earlier one in the low half.
struct __attribute__((may_alias)) pair { uint32_t bits; };
template <class T> constexpr int TERMS = same<T, pair> ? 2 : 1;

KEXP_INLINE vec load_pairs(const pair* from) { return read_bytes<vec>(from, sizeof(vec)); }
KEXP_INLINE vec in_all_lanes(pair value) { return (vec)(uvec{} + value.bits); }
KEXP_INLINE vec in_all_lanes(float value) { return splat(value); }

// Twice the rate of a multiply-add, but denormal inputs and sums count as zero.
#if (KEXP_AVX512 && __AVX512BF16__) || __ARM_FEATURE_BF16_VECTOR_ARITHMETIC
constexpr bool HAS_PAIR_DOT = true;
#else
constexpr bool HAS_PAIR_DOT = false;
#endif

KEXP_INLINE vec pair_dot(vec sum, vec a, vec b) {
#if KEXP_AVX512 && __AVX512BF16__
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#elif __ARM_FEATURE_BF16_VECTOR_ARITHMETIC
    asm("bfdot %0.4s, %1.8h, %2.8h" : "+w"(sum) : "w"(a), "w"(b));
#endif
    return sum;
}

// sums[row][column] (+)= the sum over steps of x[row * row_stride + step * step_stride] * w[step * PANEL + column].
// X and W are float and any float type, float and pair (a step then takes two x), or pair and pair.
template <class X, class W>
struct Tile {
    const X* x;
    int64_t row_stride, step_stride;
    const W* w;
    int64_t steps;
    float* sums;
    bool accumulate;
    const char* ahead = nullptr;  // memory that later tiles need, fetched a line per step behind the arithmetic
    int64_t ahead_stride = 0;
};

template <int rows, int vectors, class X, class W>
KEXP_INLINE void multiply_step(vec (&sums)[rows][vectors], const X* x, int64_t row_stride, const W* w) {
    KEXP_UNROLL for (int term = 0; term < TERMS<W> / TERMS<X>; term++) {
        vec columns[vectors];
        KEXP_UNROLL for (int v = 0; v < vectors; v++) {
            if constexpr (!same<W, pair>) columns[v] = load(w + v * LANES);
            else if constexpr (same<X, pair>) columns[v] = load_pairs(w + v * LANES);
            else if (term == 0) columns[v] = (vec)((uvec)load_pairs(w + v * LANES) << 16);
            else columns[v] = (vec)((uvec)load_pairs(w + v * LANES) & 0xffff0000);
        }
        KEXP_UNROLL for (int row = 0; row < rows; row++) {
            const vec value = in_all_lanes(x[row * row_stride + term]);
            KEXP_UNROLL for (int v = 0; v < vectors; v++) {
                if constexpr (same<X, pair>) sums[row][v] = pair_dot(sums[row][v], value, columns[v]);
                else sums[row][v] += value * columns[v];
            }
        }
    }
}

// A `streaming` tile is the only reader of its weights, and so fetches as much in each step as it reads.
template <int rows, int vectors, bool streaming = false, class X, class W>
__attribute__((noinline)) void multiply_tile(const Tile<X, W>& tile) {
    // A small tile has too few sums to hide the latency of a multiply-add, so successive steps take turns among copies.
    constexpr int COPIES = rows * vectors <= 2 ? 4 : rows * vectors <= 4 ? 2 : 1;
    vec sums[COPIES][rows][vectors];
    KEXP_UNROLL for (int copy = 0; copy < COPIES; copy++)
        KEXP_UNROLL for (int row = 0; row < rows; row++)
            KEXP_UNROLL for (int v = 0; v < vectors; v++) sums[copy][row][v] = vec{};

    const int64_t row_stride = tile.row_stride, step_stride = tile.step_stride;
    const X* x = tile.x;
    const W *w = tile.w, *const end = w + tile.steps * PANEL;
    const char* ahead = tile.ahead ? tile.ahead : reinterpret_cast<const char*>(w);
#if !KEXP_AVX512
#pragma GCC unroll 4  // with narrow vectors a step is so short that the loop's own instructions count
#endif
    for (const W* const whole = end - tile.steps % COPIES * PANEL; w != whole; ahead += tile.ahead_stride) {
        if constexpr (streaming) {
            KEXP_UNROLL for (unsigned line = 0; line < COPIES * PANEL * sizeof(W); line += CACHE_LINE)
                __builtin_prefetch(reinterpret_cast<const char*>(w) + STREAM_AHEAD + line, 0, 2);
        } else {
            __builtin_prefetch(ahead, 0, 2);
        }
        KEXP_UNROLL for (int copy = 0; copy < COPIES; copy++, w += PANEL, x += step_stride)
            multiply_step(sums[copy], x, row_stride, w);
    }
    for (; COPIES > 1 && w != end; w += PANEL, x += step_stride) multiply_step(sums[0], x, row_stride, w);

    float* out = tile.sums;
    const bool accumulate = tile.accumulate;
    KEXP_UNROLL for (int row = 0; row < rows; row++) {
        KEXP_UNROLL for (int v = 0; v < vectors; v++) {
            vec sum = sums[0][row][v];
            KEXP_UNROLL for (int copy = 1; copy < COPIES; copy++) sum += sums[copy][row][v];
            if (accumulate) sum += load(out + row * PANEL + v * LANES);
            store(out + row * PANEL + v * LANES, sum);
        }
    }
}

// Picks the tile of `rows` x `vectors` at run time.
template <int max_rows = TILE_ROWS, int max_vectors = TILE_VECTORS, class X, class W>
KEXP_INLINE void multiply(int rows, int vectors, const Tile<X, W>& tile) {
    if constexpr (max_rows > 1)
        if (rows < max_rows) return multiply<max_rows - 1, max_vectors>(rows, vectors, tile);
    if constexpr (max_vectors > 1)
        if (vectors < max_vectors) return multiply<max_rows, max_vectors - 1>(max_rows, vectors, tile);
    multiply_tile<max_rows, max_vectors>(tile);
}

// The same over a whole panel's width.
template <int max_rows, class X, class W>
KEXP_INLINE void multiply_streaming(int rows, const Tile<X, W>& tile) {
    if constexpr (max_rows > 1)
        if (rows < max_rows) return multiply_streaming<max_rows - 1>(rows, tile);
    multiply_tile<max_rows, TILE_VECTORS, true>(tile);
}

// Cuts rows into tiles of nearly equal height, since a last tile of one or two rows would be slow.
struct RowTiles {
    int count, height, taller;

    explicit RowTiles(int rows, int max_rows = TILE_ROWS)
        : count(pieces(rows, max_rows)), height(rows / count), taller(rows % count) {}
    int first(int tile) const { return tile * height + least(tile, taller); }
    int rows(int tile) const { return height + (tile < taller); }
};

}  // namespace
}  // namespace kexp
