// The probes of the floating-point tiles. A bfloat16 step is two multiply-adds where the CPU has no dot product.
#include "tile_probe.h"

template <class X, class W>
static void tile_of(int64_t repeats, int64_t threads) {
    using namespace kexp;
    parallel(threads, [=](int, int) {
        constexpr int X_PER_STEP = TERMS<W> / TERMS<X>, ROW = TILE_STEPS * X_PER_STEP;
        alignas(CACHE_LINE) W w[TILE_STEPS * PANEL] = {};
        alignas(CACHE_LINE) float sums[TILE_SUMS];
        X x[TILE_ROWS * ROW] = {};
        for (int64_t repeat = 0; repeat < repeats; repeat++) {
            asm volatile("" ::"r"(x), "r"(w), "r"(sums) : "memory");
            multiply_tile<TILE_ROWS, TILE_VECTORS>(Tile<X, W>{x, ROW, X_PER_STEP, w, TILE_STEPS, sums, false});
        }
    });
}

static void tile_float32(int64_t repeats, int64_t threads) { tile_of<float, float>(repeats, threads); }

static void tile_bfloat16(int64_t repeats, int64_t threads) {
    tile_of<kexp::Either<kexp::HAS_PAIR_DOT, kexp::pair, float>::type, kexp::pair>(repeats, threads);
}

KEXP_EXPORT(tile_float32)
KEXP_EXPORT(tile_bfloat16)
