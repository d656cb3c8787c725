// The arguments of attention, and the steps of an online softmax that both of its paths take.
#pragma once
#include "maths.h"
#include "tasks.h"

namespace kexp {
namespace {

// Strides in elements. The last axis is contiguous.
template <class T> struct Tokens { T* data; int64_t batch, head, token; };
struct Mask { const void* data; bool is_boolean; int64_t batch, head, query; };

template <class T> struct Head { const T *q, *k, *v; T* out; int64_t mask; };

template <class T>
struct Attention {
    Tokens<const T> q, k, v;
    Tokens<T> out;
    Mask mask;
    int64_t batch, heads, group, queries, keys, size, value_size;  // `group` heads share their keys and values
    bool is_causal;
    float scale;

    Head<T> head(int64_t index) const {
        const int64_t b = index / heads, h = index % heads, shared = h / group;
        return {q.data + b * q.batch + h * q.head, k.data + b * k.batch + shared * k.head,
                v.data + b * v.batch + shared * v.head, out.data + b * out.batch + h * out.head,
                b * mask.batch + h * mask.head};
    }
};

// What `count` neighbouring elements of a mask add to their scores.
template <class T> KEXP_INLINE vec load_bias(const T* mask, int count) { return load(mask, count); }

KEXP_INLINE vec load_bias(const bool* mask, int count) {
    using Bytes = Vector<uint8_t, LANES>::type;
    const Bytes bytes = read_bytes<Bytes>(mask, count);
    return zero_extend(__builtin_convertvector(bytes, hvec)) == 0 ? splat(-INF) : vec{};
}

// Until a query has seen a key, its peak is -inf, which cannot be subtracted from scores of -inf.
KEXP_INLINE vec finite_shift(vec peak) { return peak == -INF ? vec{} : peak; }

// exp(x) for x <= 0, in fewer steps than the general one. Under the normal range it is zero, since denormals are slow.
// Several vectors go through each step together, which hides its latency. A `rough` result is within 1.1e-4.
template <bool rough = false, int count>
KEXP_INLINE void softmax_weights(vec (&x)[count]) {
    constexpr int DEGREE = rough ? 3 : 5;
    constexpr float FINE[] = {1, 0.693147f, 0.24022247f, 0.055507116f, 0.009671301f, 0.0013269284f};
    constexpr float ROUGH[] = {1, 0.69328293f, 0.24221096f, 0.05500893f};
    vec biased[count], fraction[count];  // the low bits of `biased` are the result's exponent field
    KEXP_UNROLL for (int i = 0; i < count; i++) x[i] = at_least(x[i], splat(-127 / LOG2_E));
    KEXP_UNROLL for (int i = 0; i < count; i++) biased[i] = x[i] * LOG2_E + (ROUNDER + 127);
    KEXP_UNROLL for (int i = 0; i < count; i++) fraction[i] = x[i] * LOG2_E - (biased[i] - (ROUNDER + 127));
    KEXP_UNROLL for (int power = DEGREE; power >= 0; power--) {
        const vec term = splat(rough ? ROUGH[power] : FINE[power]);
        KEXP_UNROLL for (int i = 0; i < count; i++) x[i] = power == DEGREE ? term : rounded(x[i] * fraction[i] + term);
    }
    KEXP_UNROLL for (int i = 0; i < count; i++) x[i] *= (vec)((uvec)biased[i] << 23);
}

KEXP_INLINE vec softmax_weight(vec x) {
    vec one[] = {x};
    softmax_weights(one);
    return one[0];
}

// A query that saw no key gives zeros, as in PyTorch.
KEXP_INLINE vec reciprocal_or_zero(vec total) { return total == 0 ? vec{} : 1.0f / total; }

// Joins the online softmaxes of the parts of a task's keys. Each has a row of peaks, a row of totals and `depth` rows
// of sums, and rows are `stride` floats apart.
class SplitSoftmax {
    const int64_t parts, depth, stride;
    Partials partials;

  public:
    SplitSoftmax(const Split& split, int64_t depth, int64_t stride)
        : parts(split.parts), depth(depth), stride(stride), partials(split, (depth + 2) * stride) {}

    // Hands in one part, `vectors` wide. If no other is missing, it returns true, with the whole in `total` and `sums`.
    KEXP_INLINE bool join(int64_t task, int64_t part, int vectors, const vec* peak, vec* total, float* sums) {
        return parts == 1 || hand_in(task, part, vectors, peak, total, sums);
    }

  private:
    __attribute__((noinline))
    bool hand_in(int64_t task, int64_t part, int vectors, const vec* peak, vec* total, float* sums) {
        for (int v = 0; v < vectors; v++) {
            float* const to = partials.of(task, part) + v * LANES;
            store(to, peak[v]), store(to + stride, total[v]);
            for (int64_t d = 0; d < depth; d++) store(to + (d + 2) * stride, load(sums + d * stride + v * LANES));
        }
        if (!partials.finish(task)) return false;
        for (int v = 0; v < vectors; v++) total[v] = merge(task, v * LANES, sums + v * LANES);
        return true;
    }

    vec merge(int64_t task, int column, float* sums) const {
        vec largest = splat(-INF), total = {};
        for (int64_t part = 0; part < parts; part++) largest = maximum(largest, load(partials.of(task, part) + column));
        for (int64_t part = 0; part < parts; part++) {
            const float* const from = partials.of(task, part) + column;
            const vec weight = softmax_weight(load(from) - finite_shift(largest));
            total += load(from + stride) * weight;
            for (int64_t d = 0; d < depth; d++) {
                const vec earlier = part ? load(sums + d * stride) : vec{};
                store(sums + d * stride, earlier + load(from + (d + 2) * stride) * weight);
            }
        }
        return total;
    }
};

}  // namespace
}  // namespace kexp
