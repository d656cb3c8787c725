// Attention for a few queries, as when decoding: keys lie across the lanes, and k and v are read once, in order.
#pragma once
#include "heads.h"
#include "stage.h"

namespace kexp {
namespace {

// Lane i of the result is the sum of the lanes of parts[i].
template <int distance = LANES / 2>
KEXP_INLINE vec lane_sums(vec (&parts)[LANES]) {
    KEXP_UNROLL for (int i = 0; i < distance; i++) {
        exchange<distance>(parts[i], parts[i + distance]);
        parts[i] += parts[i + distance];
    }
    if constexpr (distance > 1) return lane_sums<distance / 2>(parts);
    return parts[0];
}

// One query's pass over the keys.
template <class T>
struct Query {
    static constexpr int KEY_BLOCK = 64;  // its keys and values stay in the cache for the other queries that share them

    Head<T> head;
    int64_t index;
    float* sums;
    vec peak, total;

    // Keys of the next block. The queries that share a block each fetch a share of the next, between their arithmetic.
    struct Ahead {
        int64_t first, count;

        // The part that goes with the vector of scores at `place`.
        KEXP_INLINE void fetch(const T* tokens, int64_t stride, int64_t size, int place) const {
            for (int64_t i = count * place / KEY_BLOCK; i < count * (place + LANES) / KEY_BLOCK; i++)
                for (int64_t d = 0; d < size; d += CACHE_LINE / sizeof(T))
                    __builtin_prefetch(tokens + (first + i) * stride + d, 0, 2);
        }
    };

    // Touches the first pages of the keys and values, so that their addresses are translated together.
    void start(const Attention<T>& a, int64_t begin, int64_t end) const {
        for (int64_t key = begin; key < least(end, begin + 4 * KEY_BLOCK); key += KEY_BLOCK / 4) {
            __builtin_prefetch(head.k + key * a.k.token, 0, 2);
            __builtin_prefetch(head.v + key * a.v.token, 0, 2);
        }
    }

    void attend(const Attention<T>& a, int64_t key, int64_t end, Ahead ahead) {
        const int keys = least(KEY_BLOCK, (a.is_causal ? least(end, index + 1) : end) - key);
        if (keys <= 0) return;
        alignas(CACHE_LINE) float weights[KEY_BLOCK];
        vec largest = peak;
        for (int i = 0; i < keys; i += LANES) {
            const int count = least(keys - i, LANES);
            ahead.fetch(head.k, a.k.token, a.size, i);
            const vec score = first_lanes(dots(a, key + i, count) * a.scale + bias(a, key + i, count), count, -INF);
            store(weights + i, score);
            largest = maximum(largest, score);
        }
        largest = splat(reduce_max(largest));
        const vec shift = finite_shift(largest), decay = softmax_weight(peak - shift);
        vec sum = {};
        for (int i = 0; i < keys; i += LANES) {
            const vec weight = softmax_weight(load(weights + i) - shift);
            store(weights + i, weight);
            ahead.fetch(head.v, a.v.token, a.value_size, i);
            sum += weight;
        }
        peak = largest, total = total * decay + sum;
        const T* values = head.v + key * a.v.token;
        int64_t d = 0;
        for (; d + 4 * LANES <= a.value_size; d += 4 * LANES)
            add_values<4>(values, a.v.token, d, LANES, weights, keys, decay);
        for (; d + 2 * LANES <= a.value_size; d += 2 * LANES)
            add_values<2>(values, a.v.token, d, LANES, weights, keys, decay);
        for (; d < a.value_size; d += LANES)
            add_values<1>(values, a.v.token, d, least(a.value_size - d, LANES), weights, keys, decay);
    }

    KEXP_INLINE vec dots(const Attention<T>& a, int64_t key, int count) const {
        const T *q = head.q + index * a.q.token, *k = head.k + key * a.k.token;
        const int64_t stride = a.k.token, whole = count == LANES ? a.size / LANES * LANES : 0;
        vec parts[LANES];
        KEXP_UNROLL for (int i = 0; i < LANES; i++) parts[i] = vec{};
        for (int64_t d = 0; d < whole; d += LANES) {
            const vec query = load(q + d);
            KEXP_UNROLL for (int i = 0; i < LANES; i++) parts[i] += query * load(k + i * stride + d);
        }
        for (int64_t d = whole; d < a.size; d += LANES) {
            const int width = least(a.size - d, LANES);
            const vec query = load(q + d, width);
            KEXP_UNROLL for (int i = 0; i < LANES; i++)
                if (i < count) parts[i] += query * load(k + i * stride + d, width);
        }
        return lane_sums(parts);
    }

    KEXP_INLINE vec bias(const Attention<T>& a, int64_t key, int count) const {
        if (!a.mask.data) return vec{};
        const int64_t at = head.mask + index * a.mask.query + key;
        if (a.mask.is_boolean) return load_bias(static_cast<const bool*>(a.mask.data) + at, count);
        return load_bias(static_cast<const T*>(a.mask.data) + at, count);
    }

    template <int vectors>
    KEXP_INLINE void add_values(const T* values, int64_t stride, int64_t d, int width, const float* weights, int keys,
                                vec decay) {
        vec parts[vectors];
        KEXP_UNROLL for (int v = 0; v < vectors; v++) parts[v] = vec{};
        for (int i = 0; i < keys; i++)
            KEXP_UNROLL for (int v = 0; v < vectors; v++)
                parts[v] += weights[i] * load(values + i * stride + d + v * LANES, width);
        KEXP_UNROLL for (int v = 0; v < vectors; v++)
            store(sums + d + v * LANES, load(sums + d + v * LANES) * decay + parts[v]);
    }

    void store_result(const Attention<T>& a) const {
        const vec factor = reciprocal_or_zero(splat(reduce_sum(total)));
        for (int64_t d = 0; d < a.value_size; d += LANES)
            store(head.out + index * a.out.token + d, load(sums + d) * factor, least(a.value_size - d, LANES));
    }
};

// A task is one query of one head.
template <class T>
Split decode_split(const Attention<T>& a, int64_t available) {
    constexpr int READ_COST = 4;  // of a vector from memory, in multiply-adds
    constexpr int LONG = 160;     // keys in a part whose balance gains more than its merge costs
    const int64_t rows = a.batch * a.heads * a.queries, keys = a.is_causal ? least(a.keys, a.queries) : a.keys;
    Split split(rows, keys, READ_COST * rows * keys * pieces(a.size + a.value_size, LANES), available);
    // If a few heads of keys do not divide among the threads, two threads read the same one. So cut them into parts that do.
    const int64_t key_heads = a.batch * a.heads / a.group;
    int64_t parts = 1;
    while (key_heads * parts % split.threads) parts++;
    const bool are_few = key_heads < 4 * split.threads && rows <= MAX_THREADS / 2;
    if (split.parts == 1 && parts > 1 && are_few && keys >= parts * LONG) {
        split.length = round_up(pieces(keys, parts), 16);
        split.parts = pieces(keys, split.length);
    }
    return split;
}

template <class T>
void decode(const Attention<T>& a, int64_t available) {
    constexpr int MAX_TOGETHER = 8;
    const Split split = decode_split(a, available);
    const int64_t jobs = split.tasks * split.parts, sharing = a.group * a.queries;
    const int64_t width = round_up(a.value_size, LANES);
    SplitSoftmax softmax(split, width / LANES, LANES);
    parallel(split.threads, [&](int thread, int team) {
        Scratch<float> sums(MAX_TOGETHER * width);
        Query<T> together[MAX_TOGETHER];
        for (int64_t job = jobs * thread / team, last = jobs * (thread + 1) / team; job < last;) {
            const int64_t first_row = job % split.tasks, part = job / split.tasks;
            const int count = least(least(MAX_TOGETHER, last - job), sharing - first_row % sharing);
            __builtin_memset(sums.data, 0, count * width * sizeof(float));
            for (int64_t i = 0, row = first_row; i < count; i++, row++)
                together[i] = {a.head(row / a.queries), row % a.queries, sums.data + i * width, splat(-INF), vec{}};
            const int64_t begin = part * split.length, end = least(begin + split.length, a.keys);
            together[0].start(a, begin, end);
            for (int64_t key = begin; key < end; key += Query<T>::KEY_BLOCK) {
                const int64_t next = key + Query<T>::KEY_BLOCK, coming = most(0, least(Query<T>::KEY_BLOCK, end - next));
                for (int i = 0; i < count; i++) {
                    const int64_t first = coming * i / count;
                    together[i].attend(a, key, end, {next + first, coming * (i + 1) / count - first});
                }
            }
            for (int i = 0; i < count; i++) {
                Query<T>& query = together[i];
                if (softmax.join(first_row + i, part, 1, &query.peak, &query.total, query.sums)) query.store_result(a);
            }
            job += count;
        }
    });
}

}  // namespace
}  // namespace kexp
