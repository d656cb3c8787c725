// The probe of the integer tile. It has its own source, since naming gemm_int8.h selects the instruction-set level.
#include "tile_probe.h"
#include "gemm_int8.h"

static void tile_int8(int64_t repeats, int64_t threads) {
    using namespace kexp;
    parallel(threads, [=](int, int) {
        constexpr int DEPTH = TILE_STEPS * QUAD;
        alignas(CACHE_LINE) struct { Int8Panel panel; int8_t weights[DEPTH * PANEL]; } w = {};
        alignas(CACHE_LINE) float sums[TILE_SUMS], scales[TILE_ROWS] = {};
        Activation x[TILE_ROWS * DEPTH] = {};
        for (int64_t repeat = 0; repeat < repeats; repeat++) {
            asm volatile("" ::"r"(x), "r"(&w), "r"(sums), "r"(scales) : "memory");
            multiply_int8_tile<TILE_ROWS, false>({x, scales, DEPTH, &w.panel, sums, (const char*)x, 0});
        }
    });
}

KEXP_EXPORT(tile_int8)
