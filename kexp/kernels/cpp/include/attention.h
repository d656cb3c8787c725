// softmax(q @ k.T * scale + mask) @ v, a block of keys at a time with an online softmax.
// Scores are held transposed, keys down and queries across the lanes. So k and v are multiplied where they lie, at any
// token stride, and the softmax needs no sum across lanes. Calls with too few queries to fill the lanes go to decode.h.
#pragma once
#include "decode.h"
#include "stage.h"

namespace kexp {
namespace {

// Writes what a mask adds to each score, keys down and queries across. Tells whether it leaves any key visible.
template <class M>
__attribute__((noinline)) bool stage_mask(float* to, const M* mask, int64_t stride, int queries, int keys) {
    ivec visible = {};
    for (int key = 0; key < keys; key += LANES) {
        const int width = least(keys - key, LANES);
        ivec differences = {};
        for (int query = 0; query < queries; query += LANES) {
            vec square[LANES];
            if (stride == 0) {  // as in a padding mask
                const vec row = load_bias(mask + key, width);
                differences = row != -INF;
                KEXP_UNROLL for (int i = 0; i < LANES; i++) square[i] = splat(row[i]);
            } else {
                const M* from = mask + query * stride + key;
                KEXP_UNROLL for (int i = 0; i < LANES; i++) {
                    square[i] = load_bias(from, width);
                    differences |= (ivec)square[i] ^ (ivec)splat(-INF);
                    from += query + i + 1 < queries ? stride : 0;
                }
                transpose(square);
            }
            KEXP_UNROLL for (int i = 0; i < LANES; i++) store(to + (key + i) * PANEL + query, square[i]);
        }
        visible |= differences & (lane_index() < width);
    }
    return reduce_max(visible ? splat(1) : vec{});
}

template <class T>
__attribute__((noinline)) bool all_finite(const T* rows, int64_t stride, int count, int64_t size) {
    ivec unusual = {};
    for (int row = 0; row < count; row++)
        for (int64_t d = 0; d < size; d += LANES)
            unusual |= ~(abs(load(rows + row * stride + d, least(size - d, LANES))) < INF);
    return !reduce_max(unusual ? splat(1) : vec{});
}

// One thread's work on blocks of up to PANEL queries of one head. Every buffer is PANEL wide.
template <class T>
class QueryBlock {
    // bfloat16 is multiplied in pairs where the CPU can. The weights are then rounded to bfloat16, as in PyTorch.
    using X = typename Either<same<T, bfloat16> && HAS_PAIR_DOT, pair, float>::type;
    static constexpr int STEP = TERMS<X>;
    static constexpr bool STAGED = !same<T, X>;
    static constexpr int TOGETHER = 4;  // keys in one turn of the softmax's loops
    // Along a causal diagonal, keys are taken this many at a time and the queries before them are left out.
    static constexpr int DIAGONAL_STEP = pieces(TILE_VECTORS, 2) * LANES;

    const Attention<T> a;
    const int64_t key_block;
    Scratch<X> queries{round_up(a.size, LANES) * PANEL};
    Scratch<float> scores{round_up(key_block, LANES) * PANEL};
    Scratch<float> bias{a.mask.data ? round_up(key_block, LANES) * PANEL : 0};
    Scratch<float> sums{round_up(a.value_size, LANES) * PANEL};
    Scratch<X> staged{STAGED ? (key_block + 1) * round_up(most(a.size, a.value_size), LANES) : 0};
    vec peak[TILE_VECTORS], total[TILE_VECTORS];
    Head<T> head, next_head;
    int64_t first_query;
    int64_t fetched;  // the turn of `look_ahead`
    int count, vectors;
    bool started;  // whether `sums` holds anything

  public:
    QueryBlock(const Attention<T>& a, int64_t key_block) : a(a), key_block(key_block) {
        if (a.value_size % LANES) clear_sums();  // the rows that pad it are read, though never stored
    }

    // Attends to the keys from `begin` up to `end`, which in a causal call are all of them.
    void run(int64_t head_index, int64_t first, int queries_here, int64_t begin, int64_t end) {
        head = a.head(head_index), first_query = first, count = queries_here, vectors = pieces(count, LANES);
        next_head = a.head(least(head_index + 1, a.batch * a.heads - 1)), fetched = first / PANEL * RowTiles(a.value_size).count;
        stage_transposed(queries.data, head.q + first * a.q.token, a.q.token, count, a.size);
        for (int v = 0; v < vectors; v++) peak[v] = splat(-INF), total[v] = vec{};
        started = false;

        const int64_t seen_by_all = a.is_causal ? least(first, end) : end;
        for (int64_t key = begin; key < seen_by_all; key += key_block)
            attend(key, least(key_block, seen_by_all - key), 0, false);
        const int64_t seen = least(first + count, end), step = least(DIAGONAL_STEP, key_block);
        for (int64_t key = first; a.is_causal && key < seen; key += step)
            attend(key, least(step, seen - key), (key - first) / LANES, true);
        if (!started) clear_sums();
    }

    void finish(SplitSoftmax& softmax, int64_t task, int64_t part) {
        if (softmax.join(task, part, vectors, peak, total, sums.data)) store_result();
    }

  private:
    void clear_sums() { __builtin_memset(sums.data, 0, round_up(a.value_size, LANES) * PANEL * sizeof(float)); }

    // Takes in `keys` keys, for the queries from vector `from` on.
    void attend(int64_t key, int keys, int from, bool diagonal) {
        const bool hidden = a.mask.data && !(a.mask.is_boolean ? take_mask<bool>(key, keys) : take_mask<T>(key, keys));
        // A weight of zero still passes on a NaN or an infinity among the hidden keys and values.
        if (hidden && all_finite(head.k + key * a.k.token, a.k.token, keys, a.size) &&
            all_finite(head.v + key * a.v.token, a.v.token, keys, a.value_size))
            return;
        multiply_keys(head.k + key * a.k.token, keys, from);
        for (int v = from; v < vectors; v++) soften(v, key, keys, diagonal);
        multiply_values(head.v + key * a.v.token, keys, from);
        started = true;
    }

    template <class M>
    bool take_mask(int64_t key, int keys) {
        const M* mask = static_cast<const M*>(a.mask.data) + head.mask + first_query * a.mask.query + key;
        return stage_mask(bias.data, mask, a.mask.query, count, keys);
    }

    void multiply_keys(const T* k, int keys, int from) {
        const X* x = reinterpret_cast<const X*>(k);
        int64_t stride = a.k.token;
        if constexpr (STAGED) {
            x = staged.data, stride = round_up(pieces(a.size, STEP), LANES);
            stage_rows(staged.data, stride, k, a.k.token, keys, a.size);
        }
        const X* const q = queries.data + from * LANES;
        const int64_t steps = pieces(a.size, STEP);
        const RowTiles tiles(keys);
        for (int i = 0; i < tiles.count; i++) {
            const int row = tiles.first(i);
            float* const to = scores.data + row * PANEL + from * LANES;
            multiply(tiles.rows(i), vectors - from, Tile<X, X>{x + row * stride, stride, 1, q, steps, to, false});
        }
    }

    // Turns one vector of queries' scores into weights, in place, and rescales what earlier keys contributed.
    void soften(int v, int64_t key, int keys, bool diagonal) {
        float* const column = scores.data + v * LANES;
        const float* const added = a.mask.data ? bias.data + v * LANES : nullptr;
        const vec scale = splat(a.scale);
        const int padded = round_up(keys, TOGETHER);
        vec largest[TOGETHER];
        KEXP_UNROLL for (int j = 0; j < TOGETHER; j++) largest[j] = peak[v];
        auto adjust = [&](auto change) {
            auto take = [&](int i, vec& so_far) {
                const vec score = change(load(column + i * PANEL) * scale, i);
                store(column + i * PANEL, score);
                so_far = at_least(score, so_far);
            };
            int i = 0;
            for (; i + TOGETHER <= keys; i += TOGETHER) KEXP_UNROLL for (int j = 0; j < TOGETHER; j++) take(i + j, largest[j]);
            for (; i < keys; i++) take(i, largest[0]);
            for (; i < padded; i++) store(column + i * PANEL, splat(-INF));
        };
        const ivec last_seen = lane_index() + int32_t(first_query + v * LANES - key);
        if (added) adjust([&](vec score, int i) { return score + load(added + i * PANEL); });
        else if (diagonal) adjust([&](vec score, int i) { return last_seen >= i ? score : splat(-INF); });
        else adjust([](vec score, int) { return score; });
        KEXP_UNROLL for (int j = 1; j < TOGETHER; j++) largest[0] = at_least(largest[j], largest[0]);
        const vec shift = finite_shift(largest[0]), decay = softmax_weight(peak[v] - shift);
        peak[v] = largest[0], total[v] = total[v] * decay + exponentiate(column, padded, shift);
        float* const earlier = sums.data + v * LANES;
        for (int64_t d = 0, end = started ? a.value_size : 0; d < end; d++)
            store(earlier + d * PANEL, load(earlier + d * PANEL) * decay);
    }

    // Stores exp(score - shift) as X, and returns the sum of what it stored.
    static vec exponentiate(float* column, int keys, vec shift) {
        vec sum = {};
        for (int i = 0; i < keys; i += TOGETHER) {
            vec weights[TOGETHER];
            KEXP_UNROLL for (int j = 0; j < TOGETHER; j++) weights[j] = load(column + (i + j) * PANEL) - shift;
            softmax_weights<STEP == 2>(weights);
            if constexpr (STEP == 2)
                KEXP_UNROLL for (vec& weight : weights) weight = (vec)(((uvec)weight + 0x8000) & 0xffff0000);
            KEXP_UNROLL for (int j = 0; j < TOGETHER; j += STEP)
                store_step(reinterpret_cast<X*>(column) + (i + j) / STEP * PANEL, weights + j);
            sum += (weights[0] + weights[1]) + (weights[2] + weights[3]);
        }
        return sum;
    }

    void multiply_values(const T* values, int keys, int from) {
        const X* x = reinterpret_cast<const X*>(values);
        int64_t stride = a.v.token;
        if constexpr (STAGED) {
            x = staged.data, stride = round_up(a.value_size, LANES);
            stage_steps(staged.data, stride, values, a.v.token, keys, a.value_size);
        }
        const X* const weights = reinterpret_cast<X*>(scores.data) + from * LANES;
        const int64_t steps = pieces(keys, STEP);
        const RowTiles tiles(a.value_size);
        for (int i = 0; i < tiles.count; i++) {
            const int d = tiles.first(i);
            float* const to = sums.data + d * PANEL + from * LANES;
            Tile<X, X> tile{x + d, 1, stride, weights, steps, to, started};
            if (keys == a.keys) look_ahead(tile, fetched++);
            multiply(tiles.rows(i), vectors - from, tile);
        }
    }

    // Short sequences have little arithmetic for each line that they read, and tokens lie too far apart for the CPU to
    // fetch them unasked. So each tile fetches a column of cache lines of the next head.
    void look_ahead(Tile<X, X>& tile, int64_t turn) const {
        const T* const tensors[] = {next_head.k, next_head.v, next_head.q, next_head.out};
        const int64_t strides[] = {a.k.token, a.v.token, a.q.token, a.out.token};
        const int64_t line = turn / STEP / 4 * (CACHE_LINE / sizeof(T)), which = turn / STEP % 4;
        if (line >= a.size) return;
        tile.ahead = reinterpret_cast<const char*>(tensors[which] + turn % STEP * strides[which] + line);
        tile.ahead_stride = STEP * strides[which] * sizeof(T);
    }

    void store_result() {
        const int64_t stride = a.out.token, size = a.value_size;
        for (int query = 0; query < count; query += LANES) {
            const vec factor = reciprocal_or_zero(total[query / LANES]);
            const float* const from = sums.data + query;
            T* const out = head.out + (first_query + query) * stride;
            const int rows = count - query;
            for (int64_t d = 0; d < size; d += LANES) {
                vec square[LANES];
                KEXP_UNROLL for (int i = 0; i < LANES; i++) square[i] = load(from + (d + i) * PANEL) * factor;
                transpose(square);
                KEXP_UNROLL for (int i = 0; i < LANES; i++)
                    if (i < rows) store(out + i * stride + d, square[i], least(size - d, LANES));
            }
        }
    }
};

// A task is a block of queries of one head. A causal call reads no more keys than it has queries, and is never split.
template <class T>
Split attention_split(const Attention<T>& a, int64_t available) {
    const int64_t heads = a.batch * a.heads, tasks = heads * pieces(a.queries, PANEL);
    const int64_t work = heads * pieces(a.queries, LANES) * a.keys * (a.size + a.value_size);
    return Split(tasks, a.keys, work, a.is_causal ? least(available, tasks) : available);
}

// Every size is at least 1, and a causal call has no mask.
template <class T>
void attention(const Attention<T>& a, int64_t key_block, int64_t available) {
    if (a.queries <= LANES / 2) return decode(a, available);
    const Split split = attention_split(a, available);
    const int64_t blocks = pieces(a.queries, PANEL);
    Tasks tasks(split.tasks * split.parts, split.threads);
    SplitSoftmax softmax(split, a.value_size, PANEL);
    parallel(tasks.threads, [&](int thread, int team) {
        QueryBlock<T> block(a, pieces(split.length, pieces(split.length, key_block)));
        tasks.work(thread, team, [&](int64_t index) {
            const int64_t task = index / split.parts, part = index % split.parts, begin = part * split.length;
            const int64_t first = (blocks - 1 - task % blocks) * PANEL;  // under a causal mask, the longest first
            const int64_t end = least(begin + split.length, a.keys);
            block.run(task / blocks, first, least(PANEL, a.queries - first), begin, end);
            block.finish(softmax, task, part);
        });
    });
}

}  // namespace
}  // namespace kexp
