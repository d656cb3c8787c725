// epilogue(x @ weight.T) in 8-bit integers, with one scale for each row of x and one for each row of the weight.
// x is multiplied by `smoothing` and the weight divided by it, and both are rotated, which leaves the product as it was.
// A row is quantised on its own and summed exactly, so its result depends on no other row and on no thread count.
#pragma once
#include "blocks.h"
#include "quantise.h"
#include "stage.h"
#include "tasks.h"
#include "tile_int8.h"

namespace kexp {
namespace {

// The packed weight: its smoothing factors, and then its panels.
struct Int8Weight {
    char* data;
    int64_t n, k, depth = round_up(k, GROUP), panels = pieces(n, PANEL);

    int64_t offset(int64_t panel) const { return depth * sizeof(float) + panel * Int8Panel::bytes(depth); }
    int64_t bytes() const { return offset(panels); }
    float* smoothing() const { return reinterpret_cast<float*>(data); }
    Int8Panel* panel(int64_t index) const { return reinterpret_cast<Int8Panel*>(data + offset(index)); }
};

// Stores a quantised row of the weight in the order that the tile reads, and returns the sum of its terms.
inline int32_t arrange(int8_t* row, int64_t depth) {
    ivec sums = {};
    for (int64_t i = 0; i < depth; i += sizeof(vec)) {
        const uvec quads = read_bytes<uvec>(row + i, sizeof(vec));
        KEXP_UNROLL for (int term = 0; term < QUAD; term++) sums += (ivec)(quads << 8 * term) >> 24;
        write_bytes(row + i, in_stored_order(quads), sizeof(vec));
    }
    return ((ivec)across_lanes((vec)sums, [](vec a, vec b) { return (vec)((ivec)a + (ivec)b); }))[0];
}

// The rows of `from` are contiguous.
template <class T>
void pack_int8(Int8Weight to, const T* from, int64_t stride, const float* smoothing, int64_t threads) {
    const int64_t depth = to.depth, steps = depth / QUAD;
    float* const factors = to.smoothing();
    for (int64_t i = 0; i < depth; i++) factors[i] = i < to.k ? smoothing[i] : 1;
    auto divided = [=](vec values, int64_t i) { return values / load(factors + i); };
    Tasks tasks(to.panels, threads_for(to.n * to.k, threads));
    parallel(tasks.threads, [&](int thread, int team) {
        Scratch<float> rotated(depth), quads(PANEL * steps);
        tasks.work(thread, team, [&](int64_t index) {
            Int8Panel* const panel = to.panel(index);
            const int columns = least(PANEL, to.n - index * PANEL);
            if (columns < PANEL) __builtin_memset(panel, 0, Int8Panel::bytes(depth));
            for (int column = 0; column < columns; column++) {
                int8_t* const row = reinterpret_cast<int8_t*>(quads.data) + column * depth;
                const float scale = quantise<0>(row, from + (index * PANEL + column) * stride, to.k, divided, rotated.data);
                panel->scales[column] = scale / GROUP;  // the factors that the two rotations left out
                panel->starts[column] = -OFFSET * arrange(row, depth);
            }
            stage_transposed(reinterpret_cast<float*>(panel + 1), quads.data, steps, columns, steps);  // moves bits only
        });
    });
}

// A block of quantised rows times one panel.
template <class Epilogue>
void multiply_block(const Activation* x, const float* scales, int64_t first_row, int rows, const Int8Weight& weight,
                    int64_t index, const Epilogue& epilogue) {
    alignas(CACHE_LINE) float sums[TILE_ROWS * PANEL];
    const int columns = least(PANEL, weight.n - index * PANEL);
    const char* const next = reinterpret_cast<char*>(weight.panel(index + 1 < weight.panels ? index + 1 : 0));
    const RowTiles tiles(rows);
    const int64_t steps = weight.depth / QUAD, stride = least(CACHE_LINE, pieces(QUAD * PANEL + 4, tiles.count));
    for (int i = 0; i < tiles.count; i++) {
        const int64_t row = first_row + tiles.first(i);
        Int8Tile tile{x + row * weight.depth, scales + row, weight.depth, weight.panel(index), sums,
                      next + i * steps * stride, stride};
        epilogue.prefetch(row, tiles.rows(i), index * PANEL, columns);
        if (i == 0 && tiles.count * CACHE_LINE < QUAD * PANEL) {  // too few tiles to fetch the next panel between them
            tile.ahead = reinterpret_cast<const char*>(tile.panel) + STREAM_AHEAD;
            multiply_int8<true>(tiles.rows(i), tile);
        } else {
            multiply_int8<false>(tiles.rows(i), tile);
        }
        finish(epilogue, sums, row, tiles.rows(i), index * PANEL, columns);
    }
}

// M, N and K are at least 1, and K is at most 2^17, so that no sum overflows.
template <class T, class Epilogue>
void product_int8(const T* x, int64_t m, Int8Weight weight, Blocking blocking, int64_t available, Epilogue epilogue) {
    const int64_t depth = weight.depth, panels = weight.panels;
    const int threads = threads_for(most(m, 4 * STREAMING_ROWS) * depth / QUAD * pieces(weight.n, LANES), available);
    const int64_t block_rows = rows_in_a_block(m, panels, blocking, threads);
    const float* const factors = weight.smoothing();
    auto multiplied = [=](vec values, int64_t i) { return values * load(factors + i); };
    Scratch<Activation> integers(m * depth);
    Scratch<float> scales(m);
    Tasks tasks(pieces(m, block_rows) * panels, threads);
    Barrier quantised;
    parallel(tasks.threads, [&](int thread, int team) {
        Scratch<float> rotated(depth);
        for (int64_t row = m * thread / team; row < m * (thread + 1) / team; row++)
            scales.data[row] =
                quantise<OFFSET>(integers.data + row * depth, x + row * weight.k, weight.k, multiplied, rotated.data);
        quantised.wait(team);
        tasks.work(thread, team, [&](int64_t task) {
            const int64_t first_row = task / panels * block_rows, rows = least(block_rows, m - first_row);
            multiply_block(integers.data, scales.data, first_row, rows, weight, task % panels, epilogue);
        });
    });
}

}  // namespace
}  // namespace kexp
