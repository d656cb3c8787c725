// What GEMMs of every arithmetic share: blocks of rows, and the epilogue's pass over a tile of sums.
#pragma once
#include "maths.h"
#include "tile.h"

namespace kexp {
namespace {

constexpr int STREAMING_ROWS = 4;  // up to this many, a GEMM takes as long as reading the weight

struct Blocking {
    int64_t rows;   // of x that pass over a panel before the next panel: they should fit the level-2 cache
    int64_t depth;  // terms summed in registers. Adding up such partial sums also keeps long sums accurate.
    bool split_rows;  // whether threads share the weight and divide x, or the other way round
};

// More blocks even out the threads' shares, but each block reads the whole weight again.
inline int64_t rows_in_a_block(int64_t m, int64_t tasks_per_block, Blocking blocking, int threads) {
    constexpr int SPLIT_ROWS = 48;  // a thread needs this many to hide reading all of the weight
    int64_t blocks = pieces(m, blocking.rows);
    const int64_t enough = round_up(blocks, threads), possible = m / (2 * TILE_ROWS);
    const bool split_rows = blocking.split_rows && m >= SPLIT_ROWS * threads;
    auto uneven = [&] { return 16 * round_up(blocks * tasks_per_block, threads) > 17 * blocks * tasks_per_block; };
    while (blocks < least(enough, possible) && (split_rows || uneven())) blocks++;
    return pieces(m, blocks);
}

// Asks for a patch of a matrix that an epilogue is about to read or write.
template <class T>
KEXP_INLINE void prefetch_patch(const T* corner, int64_t stride, int rows, int columns) {
    for (int row = 0; row < rows; row++)
        for (int column = 0; column < columns; column += CACHE_LINE / sizeof(T))
            __builtin_prefetch(corner + row * stride + column);
}

template <class Epilogue>
__attribute__((noinline))
void finish(const Epilogue& epilogue, const float* from, int64_t first_row, int rows, int64_t first_column, int columns) {
    const Epilogue apply = epilogue;  // a copy stays in registers across the stores
    for (int64_t row = first_row; row < first_row + rows; row++, from += PANEL) {
        if (columns == PANEL) {
            KEXP_UNROLL for (int i = 0; i < PANEL; i += LANES) apply(load(from + i), row, first_column + i, LANES);
        } else {
            for (int i = 0; i < columns; i += LANES)
                apply(load(from + i), row, first_column + i, least(columns - i, LANES));
        }
    }
}

}  // namespace
}  // namespace kexp
