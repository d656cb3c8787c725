// epilogue(x @ weight.T), with x of M x K and the weight of N x K.
// The weight is read as panels: PANEL columns of the result wide, K deep and contiguous. They are either packed once
// by `pack`, or copied piece by piece during the product.
#pragma once
#include "maths.h"
#include "stage.h"
#include "tasks.h"

namespace kexp {
namespace {

template <class T> using Packed = typename Either<same<T, bfloat16>, pair, T>::type;

// One of the strides is 1.
template <class T>
struct Weight {
    const T* data;
    int64_t n, k, n_stride, k_stride;

    int64_t panels() const { return pieces(n, PANEL); }
    int64_t panel_size() const { return pieces(k, TERMS<Packed<T>>) * PANEL; }
    int64_t packed_bytes() const { return panels() * panel_size() * sizeof(Packed<T>); }
};

struct Blocking {
    int64_t rows;   // of x that pass over a panel before the next panel: they should fit the level-2 cache
    int64_t depth;  // terms summed in registers. Adding up such partial sums also keeps long sums accurate.
    bool split_rows;  // whether threads share the weight and divide x, or the other way round
};

// Copies `depth` terms of a panel, from term `first` on.
template <class T>
void pack_piece(Packed<T>* to, const Weight<T> weight, int64_t panel, int64_t first, int64_t depth) {
    const T* from = weight.data + panel * PANEL * weight.n_stride + first * weight.k_stride;
    const int64_t columns = least(PANEL, weight.n - panel * PANEL);
    if (weight.k_stride == 1) stage_transposed(to, from, weight.n_stride, columns, depth);
    else stage_steps(to, PANEL, from, weight.k_stride, depth, columns);
}

template <class T>
void pack(Packed<T>* to, Weight<T> weight, int64_t threads) {
    Tasks tasks(weight.panels(), threads_for(weight.n * weight.k, threads));
    parallel(tasks.threads, [&](int thread, int team) {
        tasks.work(thread, team, [&](int64_t panel) {
            pack_piece(to + panel * weight.panel_size(), weight, panel, 0, weight.k);
        });
    });
}

// Whether a row is so small that products of it could be denormal, and so lost to `pair_dot`.
inline bool is_faint(const bfloat16* row, int64_t k) {
    constexpr uint16_t FAINT = (127 - 63) << 7;  // 2^-63, the root of the smallest normal number
    bool any = false;
    for (int64_t term = 0; term < k; term++) {
        uint16_t size = row[term].bits & 0x7fff;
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
        constexpr int STREAMING_ROWS = 4;  // under this many, a product takes as long as reading the weight
        constexpr int SPLIT_ROWS = 48;  // a thread needs this many to hide reading all of the weight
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
        blocks = pieces(m, blocking.rows);
        // More blocks even out the threads' shares, but each block reads the whole weight again.
        const int64_t enough = round_up(blocks, threads), possible = m / (2 * TILE_ROWS);
        const bool split_rows = blocking.split_rows && m >= SPLIT_ROWS * threads;
        auto uneven = [&] { return 16 * round_up(blocks * spans, threads) > 17 * blocks * spans; };
        while (blocks < least(enough, possible) && (split_rows || uneven())) blocks++;
        block_rows = pieces(m, blocks);
        blocks = pieces(m, block_rows);
        split = Split(blocks * spans, weight.k, work, available);
    }
};

// One thread's part of a product, with x multiplied as type X in tiles of up to `max_rows`.
template <class X, int max_rows, class T, class Epilogue>
class Worker {
    using W = Packed<T>;
    static constexpr bool STAGED = !same<X, T>;
    static constexpr int X_PER_STEP = TERMS<W> / TERMS<X>;

    const T* const x;
    const int64_t m;
    const Weight<T> weight;
    const W* const packed;
    const Plan plan;
    const Epilogue epilogue;
    Partials& partials;
    const int64_t x_stride = STAGED ? round_up(pieces(weight.k, TERMS<X>), LANES) : weight.k;
    Scratch<float> sums{plan.split.parts > 1 ? 0 : plan.span * plan.block_rows * PANEL};
    Scratch<X> staged{STAGED ? plan.block_rows * x_stride : 0};
    Scratch<W> piece{packed ? 0 : plan.depth * PANEL};
    int64_t staged_row = -1;

  public:
    Worker(const T* x, int64_t m, Weight<T> weight, const W* packed, Plan plan, Epilogue epilogue, Partials& partials)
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
        if constexpr (STAGED) {
            if (staged_row != first_row)
                stage_rows(staged.data, x_stride, x + first_row * weight.k, weight.k, rows, weight.k);
            staged_row = first_row;
            return staged.data;
        } else {
            return x + first_row * weight.k;
        }
    }

    void multiply_piece(const X* block, int64_t first_row, RowTiles tiles, int64_t panel, Terms terms,
                        float* block_sums) {
        const int64_t term = terms.first, depth = terms.count, steps = pieces(depth, TERMS<W>);
        const int columns = least(PANEL, weight.n - panel * PANEL);
        const bool last = plan.split.parts == 1 && term + depth == weight.k;
        if (!packed) pack_piece(piece.data, weight, panel, term, depth);
        const W* w = packed ? packed + panel * weight.panel_size() + term / TERMS<W> * PANEL : piece.data;
        for (int i = 0; i < tiles.count; i++) {
            const int row = tiles.first(i), rows = tiles.rows(i);
            Tile<X, W> tile{block + row * x_stride + term / TERMS<X>, x_stride, X_PER_STEP, w, steps,
                block_sums + row * PANEL, terms.accumulate};
            if (tiles.count > 1) look_ahead(tile, i, tiles.count, panel, term + depth);
            if (last) epilogue.prefetch(first_row + row, rows, panel * PANEL, columns);
            multiply<max_rows>(rows, pieces(columns, LANES), tile);
            if (last) finish(tile.sums, first_row + row, rows, panel * PANEL, columns);
        }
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
        finish(total, first_row, rows, panel * PANEL, columns);
    }

    // Has tile i of `count` fetch its share of the next piece of the weight, which in a model comes from main memory.
    void look_ahead(Tile<X, W>& tile, int i, int count, int64_t panel, int64_t next_term) const {
        if (next_term == weight.k) panel = panel + 1 < weight.panels() ? panel + 1 : 0, next_term = 0;
        if (packed) {
            const W* next = packed + panel * weight.panel_size() + next_term / TERMS<W> * PANEL;
            tile.ahead_stride = least(CACHE_LINE, pieces(PANEL * sizeof(W), count));
            tile.ahead = reinterpret_cast<const char*>(next) + i * tile.steps * tile.ahead_stride;
        } else if (weight.k_stride != 1 && plan.span == 1) {
            const int lines = pieces(PANEL * sizeof(T), CACHE_LINE) + 1, share = i - (count - lines * TERMS<W>);
            if (share < 0) return;
            const T* next = weight.data + panel * PANEL + (next_term + share / lines) * weight.k_stride;
            tile.ahead_stride = TERMS<W> * weight.k_stride * sizeof(T);
            tile.ahead = reinterpret_cast<const char*>(next) + share % lines * CACHE_LINE;
        }
    }

    __attribute__((noinline))
    void finish(const float* from, int64_t first_row, int rows, int64_t first_column, int columns) const {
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
};

// Asks for a patch of a matrix that an epilogue is about to read or write.
template <class T>
KEXP_INLINE void prefetch_patch(const T* corner, int64_t stride, int rows, int columns) {
    for (int row = 0; row < rows; row++)
        for (int column = 0; column < columns; column += CACHE_LINE / sizeof(T))
            __builtin_prefetch(corner + row * stride + column);
}

template <class X, int max_rows, class T, class Epilogue>
void run_workers(const T* x, int64_t m, Weight<T> weight, const Packed<T>* packed, Plan plan, Epilogue epilogue) {
    const Split split = plan.split;
    Tasks tasks(split.tasks * split.parts, split.threads);
    Partials partials(split, plan.span * plan.block_rows * PANEL);
    parallel(tasks.threads, [&](int thread, int team) {
        Worker<X, max_rows, T, Epilogue> worker(x, m, weight, packed, plan, epilogue, partials);
        tasks.work(thread, team, [&](int64_t index) { worker.run(index / split.parts, index % split.parts); });
    });
}

// Calls epilogue(sum, row, column, count) once for every vector of the result, while its tile is still in the cache.
// `packed` is null, or what `pack` made of the weight. M, N and K are at least 1.
template <class T, class Epilogue>
void product(const T* x, int64_t m, Weight<T> weight, const Packed<T>* packed, Blocking blocking, int64_t threads,
             Epilogue epilogue) {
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
