// The register tile in integers. A step takes four terms, and its int32 sums are exact on every instruction set.
#pragma once
#include "tile.h"

namespace kexp {
namespace {

constexpr int QUAD = 4;  // terms of a column in one lane, a byte each

// x is stored as `Activation`, with OFFSET added, and `dot` adds the products of the parts of each lane to its sum.
#if __AVX512VNNI__ || __AVXVNNI__
using Activation = uint8_t;
constexpr int OFFSET = 128;
#elif __ARM_FEATURE_DOTPROD
using Activation = int8_t;
constexpr int OFFSET = 0;
#else
using Activation = int16_t;  // the multiply of bytes, vpmaddubsw, would saturate
constexpr int OFFSET = 0;
#endif
constexpr int DOTS = sizeof(Activation);  // in a step

KEXP_INLINE ivec dot(ivec sum, ivec x, ivec w) {
#if __AVX512VNNI__
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(x), "v"(w));
#elif __AVXVNNI__
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(x), "x"(w));
#elif __ARM_FEATURE_DOTPROD
    asm("sdot %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(x), "w"(w));
#elif KEXP_AVX2
    ivec products;
    asm("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+v"(sum), "=&v"(products) : "v"(x), "v"(w));
#elif __x86_64__
    asm("pmaddwd %1, %0" : "+x"(x) : "x"(w));
    sum += x;
#else
    sum += ((ivec)((uvec)x << 16) >> 16) * ((ivec)((uvec)w << 16) >> 16) + (x >> 16) * (w >> 16);
#endif
    return sum;
}

// Where a step takes two dots, the first two terms are stored as the even bytes, which shifts can widen.
KEXP_INLINE uvec in_stored_order(uvec quads) {
    return DOTS == 1 ? quads : (quads & 0xff0000ff) | (quads << 8 & 0xff0000) | (quads >> 8 & 0xff00);
}

// The weights for one of a step's dots. A narrower format would be unpacked here.
KEXP_INLINE ivec load_weights(const int8_t* from, int part) {
    using Signed = Vector<int16_t, 2 * LANES>::type;
    using Unsigned = Vector<uint16_t, 2 * LANES>::type;
    const Unsigned bytes = read_bytes<Unsigned>(from, sizeof(vec));
    return DOTS == 1 ? (ivec)bytes : (ivec)((Signed)(part == 0 ? bytes << 8 : bytes) >> 8);
}

// PANEL columns. The weights follow it, step by step.
struct Int8Panel {
    float scales[PANEL];
    int32_t starts[PANEL];  // of the sums: they cancel OFFSET

    static int64_t bytes(int64_t depth) { return round_up(sizeof(Int8Panel) + depth * PANEL, CACHE_LINE); }
    const int8_t* weights() const { return reinterpret_cast<const int8_t*>(this + 1); }
};

// sums[row][column] = the integer sum over `depth` terms, times the scales of its column and of its row.
struct Int8Tile {
    const Activation* x;
    const float* x_scales;
    int64_t depth;
    const Int8Panel* panel;
    float* sums;
    const char* ahead;  // memory that is needed later, fetched behind the arithmetic
    int64_t ahead_stride;
};

// A `streaming` tile is its panel's only one, and so fetches as much in each step as it reads.
template <int rows, bool streaming>
__attribute__((noinline)) void multiply_int8_tile(const Int8Tile& tile) {
    ivec sums[rows][TILE_VECTORS];
    KEXP_UNROLL for (int row = 0; row < rows; row++)
        KEXP_UNROLL for (int v = 0; v < TILE_VECTORS; v++)
            sums[row][v] = read_bytes<ivec>(tile.panel->starts + v * LANES, sizeof(vec));

    const int64_t depth = tile.depth, ahead_stride = streaming ? QUAD * PANEL : tile.ahead_stride;
    const int8_t* w = tile.panel->weights();
    const char* ahead = tile.ahead;
    for (const Activation *x = tile.x, *const end = x + depth; x != end; x += QUAD, w += QUAD * PANEL) {
        KEXP_UNROLL for (int line = 0; line < (streaming ? QUAD * PANEL : 1); line += CACHE_LINE)
            __builtin_prefetch(ahead + line, 0, streaming ? 3 : 2);
        ahead += ahead_stride;
        KEXP_UNROLL for (int part = 0; part < DOTS; part++) {
            ivec columns[TILE_VECTORS];
            KEXP_UNROLL for (int v = 0; v < TILE_VECTORS; v++) columns[v] = load_weights(w + v * sizeof(vec), part);
            KEXP_UNROLL for (int row = 0; row < rows; row++) {
                int32_t terms;
                __builtin_memcpy(&terms, x + row * depth + part * QUAD / DOTS, sizeof terms);
                KEXP_UNROLL for (int v = 0; v < TILE_VECTORS; v++)
                    sums[row][v] = dot(sums[row][v], ivec{} + terms, columns[v]);
            }
        }
    }

    float* const out = tile.sums;
    const float *const scales = tile.panel->scales, *const x_scales = tile.x_scales;
    KEXP_UNROLL for (int row = 0; row < rows; row++) {
        const float x_scale = x_scales[row];
        KEXP_UNROLL for (int v = 0; v < TILE_VECTORS; v++) {
            const vec sum = __builtin_convertvector(sums[row][v], vec);
            store(out + row * PANEL + v * LANES, sum * load(scales + v * LANES) * x_scale);
        }
    }
}

template <bool streaming, int max_rows = TILE_ROWS>
KEXP_INLINE void multiply_int8(int rows, const Int8Tile& tile) {
    if constexpr (max_rows > 1)
        if (rows < max_rows) return multiply_int8<streaming, max_rows - 1>(rows, tile);
    multiply_int8_tile<max_rows, streaming>(tile);
}

}  // namespace
}  // namespace kexp
