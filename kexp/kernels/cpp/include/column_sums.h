// Sums over the rows, such as a weight's gradient, taken by a kernel that runs along the rows.
#pragma once
#include "rows.h"

namespace kexp {
namespace {

// Each block of rows has partial sums of its own, and a task is whole blocks. So threads share nothing, and the result
// does not depend on which of them took a task.
struct ColumnSums {
    static constexpr int64_t MOST_ROWS = 64;  // in a block: their plain sum loses little, and is 1/64 of their bytes

    int64_t block_rows, blocks, width, stride;
    void* memory;

    ColumnSums(int count, int64_t rows, int64_t width, int64_t threads)
        : block_rows(least(MOST_ROWS, pieces(rows, threads))), blocks(pieces(rows, block_rows)), width(width),
          stride(round_up(width, 64) + 16), memory(aligned_alloc(64, count * blocks * stride * sizeof(float))) {}

    KEXP_INLINE float* of(int nth, int64_t row) const {
        return (float*)memory + (nth * blocks + row / block_rows) * stride;
    }

    template <class T>
    void write(int nth, T* to) const {
        for (int64_t column = 0; column < width; column += LANES) {
            Sum<1> total;
            const float* partial = of(nth, 0) + column;
            for (int64_t block = 0; block < blocks; block++, partial += stride) {
                total.take(load(partial), LANES, 0);
                if (block % STEPS_PER_CARRY == STEPS_PER_CARRY - 1) total.carry();
            }
            store(to + column, total.lanes(), least(LANES, width - column));
        }
    }
};

// A block's first row overwrites, so the memory needs no zeroing, and that row may be repeated.
KEXP_INLINE void add_to(float* sums, vec value, bool opens_block) {
    store(sums, opens_block ? value : load(sums) + value);
}

}  // namespace
}  // namespace kexp
