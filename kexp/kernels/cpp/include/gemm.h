// epilogue(x @ weight.T), with x of M x K and the weight of N x K.
// The weight's panels are either packed once by `pack`, or copied piece by piece during the product.
#pragma once
#include "blocks.h"
#include "dots.h"
#include "panels.h"

namespace kexp {
namespace {

// Whether a row is so small that products of it could be denormal, and so lost to `pair_dot`.
template <class T>
bool is_faint(const T* row, int64_t k) {
    constexpr uint32_t FAINT = (127 - 63) << 23;  // 2^-63, the root of the smallest normal number
    bool any = false;
    for (int64_t term = 0; term < k; term++) {
        const uint32_t size = ((uvec)broadcast(row + term))[0] & 0x7fffffff;
        if (size >= FAINT) return false;
        any |= size != 0;
    }
    return any;
}

// One call's division into tasks. A task is a block of rows times a span of panels, over all of K or a part of it.
struct Plan {
    int64_t block_rows, blocks, span, spans, depth;
    Split split;

    template <class T>
    Plan(int64_t m, const Weight<T>& weight, bool is_packed, Blocking blocking, int64_t available) {
        const int64_t work = most(m, STREAMING_ROWS) * weight.k * pieces(weight.n, LANES);
        const int threads = threads_for(work, available);
        span = 1;
        depth = round_up(pieces(weight.k, pieces(weight.k, blocking.depth)), 2);
        if (!is_packed && weight.k_stride != 1 && m <= 4 * TILE_ROWS) {
            // With little arithmetic to hide behind, memory must be read in order: a few long pieces of rows at a time.
            span = pieces(weight.panels(), round_up(pieces(weight.panels(), 32), threads));
            depth = 16;
        }
        spans = pieces(weight.panels(), span);
        block_rows = rows_in_a_block(m, spans, blocking, threads);
        blocks = pieces(m, block_rows);
        split = Split(blocks * spans, weight.k, work, available);
    }
};

// One thread's part of a product, with x rounded to the weight's type T and multiplied as X, in tiles of up to `max_rows`.
template <class X, int max_rows, class Given, class T, class Epilogue>
class Worker {
    using W = Packed<T>;
    static constexpr bool STAGED = !same<X, Given> || !same<T, Given>;
    static constexpr int X_PER_STEP = TERMS<W> / TERMS<X>;

    const Given* const x;
    const int64_t m;
    const Weight<T> weight;
    const char* const packed;
    const Storage storage = packed ? reinterpret_cast<const Header*>(packed)->storage : OWN_TYPE;
    const Plan plan;
    const Epilogue epilogue;
    Partials& partials;
    // bfloat16 rows are pairs as they lie, if K is even.
    const bool is_staged = STAGED && !(same<X, pair> && same<Given, T> && weight.k % 2 == 0);
    const int64_t x_stride = is_staged ? round_up(pieces(weight.k, TERMS<X>), LANES) : weight.k / TERMS<X>;
    Scratch<float> sums{plan.split.parts > 1 ? 0 : plan.span * plan.block_rows * PANEL};
    Scratch<X> staged{is_staged ? plan.block_rows * x_stride : 0};
    Scratch<W> piece{packed && (storage == OWN_TYPE || plan.block_rows <= STREAMING_ROWS) ? 0 : plan.depth * PANEL};
    int64_t staged_row = -1;

  public:
    Worker(const Given* x, int64_t m, Weight<T> weight, const char* packed, Plan plan, Epilogue epilogue,
           Partials& partials)
        : x(x), m(m), weight(weight), packed(packed), plan(plan), epilogue(epilogue), partials(partials) {}

    void run(int64_t task, int64_t part) {
        const int64_t first_row = task / plan.spans * plan.block_rows, first_panel = task % plan.spans * plan.span;
        const int64_t rows = least(plan.block_rows, m - first_row);
        const int64_t panels = least(plan.span, weight.panels() - first_panel);
        const X* block = rows_of_x(first_row, rows);
        const RowTiles tiles(rows, max_rows);
        const bool is_split = plan.split.parts > 1;
        float* const to = is_split ? partials.of(task, part) : sums.data;
        const int64_t begin = part * plan.split.length, end = least(begin + plan.split.length, weight.k);
        for (int64_t term = begin; term < end; term += plan.depth) {
            const Terms terms{term, least(plan.depth, end - term), term > begin};
            for (int64_t i = 0; i < panels; i++)
                multiply_piece(block, first_row, tiles, first_panel + i, terms, to + i * rows * PANEL);
        }
        if (is_split && partials.finish(task))
            for (int64_t i = 0; i < panels; i++) merge(task, i * rows * PANEL, first_row, rows, first_panel + i);
    }

  private:
    struct Terms { int64_t first, count; bool accumulate; };

    const X* rows_of_x(int64_t first_row, int64_t rows) {
        const Given* const from = x + first_row * weight.k;
        if (!STAGED || !is_staged) return reinterpret_cast<const X*>(from);
        if (staged_row != first_row) stage_rows<T>(staged.data, x_stride, from, weight.k, rows, weight.k);
        staged_row = first_row;
        return staged.data;
    }

    void multiply_piece(const X* block, int64_t first_row, RowTiles tiles, int64_t panel, Terms terms,
                        float* block_sums) {
        const int64_t term = terms.first, depth = terms.count, steps = pieces(depth, TERMS<W>);
        const int columns = least(PANEL, weight.n - panel * PANEL);
        const bool last = plan.split.parts == 1 && term + depth == weight.k;
        const char* const stored = packed ? packed + weight.offset(storage, panel, term) : nullptr;
        if (!packed) pack_piece(piece.data, weight, panel, term, depth);
        if constexpr (same<T, float>) {
            if (storage != OWN_TYPE && plan.block_rows <= STREAMING_ROWS) {
                as_stored(storage, stored, [&](auto* w) { stream_piece(block + term, tiles.rows(0), w, terms, block_sums); });
                if (last) finish(epilogue, block_sums, first_row, tiles.rows(0), panel * PANEL, columns);
                return;
            }
            if (storage != OWN_TYPE) as_stored(storage, stored, [&](auto* w) { convert_steps(piece.data, w, depth); });
        }
        const W* w = piece.data ? piece.data : reinterpret_cast<const W*>(stored);
        for (int i = 0; i < tiles.count; i++) {
            const int row = tiles.first(i), rows = tiles.rows(i);
            Tile<X, W> tile{block + row * x_stride + term / TERMS<X>, x_stride, X_PER_STEP, w, steps,
                block_sums + row * PANEL, terms.accumulate};
            if (tiles.count > 1) look_ahead(tile, i, tiles.count, panel, term + depth);
            if (last) epilogue.prefetch(first_row + row, rows, panel * PANEL, columns);
            multiply<max_rows>(rows, pieces(columns, LANES), tile);
            if (last) finish(epilogue, tile.sums, first_row + row, rows, panel * PANEL, columns);
        }
    }

    // A few rows read 16-bit weights where they lie. For more rows, it pays to widen a piece once.
    template <class Half>
    void stream_piece(const float* from, int rows, const Half* w, Terms terms, float* to) const {
        multiply_streaming<STREAMING_ROWS>(rows, Tile<float, Half>{from, x_stride, 1, w, terms.count, to, terms.accumulate});
    }

    // Adds up one panel's sums, which start at `offset` in each part of the task, and finishes them.
    __attribute__((noinline))
    void merge(int64_t task, int64_t offset, int64_t first_row, int rows, int64_t panel) const {
        const int columns = least(PANEL, weight.n - panel * PANEL);
        float* const total = partials.of(task, 0) + offset;
        for (int64_t part = 1; part < plan.split.parts; part++) {
            const float* const more = partials.of(task, part) + offset;
            for (int row = 0; row < rows; row++)
                for (int i = row * PANEL; i < row * PANEL + columns; i += LANES)
                    store(total + i, load(total + i) + load(more + i));
        }
        finish(epilogue, total, first_row, rows, panel * PANEL, columns);
    }

    // Has tile i of `count` fetch its share of the next piece of the weight, which in a model comes from main memory.
    void look_ahead(Tile<X, W>& tile, int i, int count, int64_t panel, int64_t next_term) const {
        if (next_term == weight.k) panel = panel + 1 < weight.panels() ? panel + 1 : 0, next_term = 0;
        if (packed) {
            tile.ahead_stride = least(CACHE_LINE, pieces(weight.step_bytes(storage), count));
            tile.ahead = packed + weight.offset(storage, panel, next_term) + i * tile.steps * tile.ahead_stride;
        } else if (weight.k_stride != 1 && plan.span == 1) {
            const int lines = pieces(PANEL * sizeof(T), CACHE_LINE) + 1, share = i - (count - lines * TERMS<W>);
            if (share < 0) return;
            const T* next = weight.data + panel * PANEL + (next_term + share / lines) * weight.k_stride;
            tile.ahead_stride = TERMS<W> * weight.k_stride * sizeof(T);
            tile.ahead = reinterpret_cast<const char*>(next) + share % lines * CACHE_LINE;
        }
    }
};

template <class X, int max_rows, class Given, class T, class Epilogue>
void run_workers(const Given* x, int64_t m, Weight<T> weight, const char* packed, Plan plan, Epilogue epilogue) {
    const Split split = plan.split;
    Tasks tasks(split.tasks * split.parts, split.threads);
    Partials partials(split, plan.span * plan.block_rows * PANEL);
    parallel(tasks.threads, [&](int thread, int team) {
        Worker<X, max_rows, Given, T, Epilogue> worker(x, m, weight, packed, plan, epilogue, partials);
        tasks.work(thread, team, [&](int64_t index) { worker.run(index / split.parts, index % split.parts); });
    });
}

// Calls epilogue(sum, row, column, count) once for every vector of the result, while its tile is still in the cache.
// `packed` is null, or what `pack` made of the weight. M, N and K are at least 1.
// A float32 x may come with a bfloat16 weight, and is then rounded to that.
template <class Given, class T, class Epilogue>
void product(const Given* x, int64_t m, Weight<T> weight, const char* packed, Blocking blocking, int64_t threads,
             Epilogue epilogue) {
    if constexpr (same<Given, T>)  // a weight that x is rounded for is always packed
        if (weight.n == 1 && !packed) return dot_rows(x, m, weight, threads, epilogue);
    const Plan plan(m, weight, packed, blocking, threads);
    if constexpr (same<T, bfloat16> && HAS_PAIR_DOT) {
        bool faint = false;
        for (int64_t row = 0; row < m; row++) faint |= is_faint(x + row * weight.k, weight.k);
        if (faint) run_workers<float, 1>(x, m, weight, packed, plan, epilogue);  // too rare to compile taller tiles for
        else run_workers<pair, TILE_ROWS>(x, m, weight, packed, plan, epilogue);
    } else {
        run_workers<float, TILE_ROWS>(x, m, weight, packed, plan, epilogue);
    }
}

}  // namespace
}  // namespace kexp
