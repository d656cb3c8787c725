// Pooling of a tensor that is seen as [outer, depth, height, width, inner]. With channels last, `inner` counts the
// channels and a vector runs across them. With channels first it is 1, and a vector runs along the width.
#pragma once
#include "reduce.h"

namespace kexp {
namespace {

// The elements that one output reads along an axis. `padded` counts the padding too, but no overhang of `ceil_mode`.
struct Window { int64_t first, count, padded; };

struct Axis {
    int64_t in, out, size, stride, padding, dilation;  // a size of 0 is adaptive

    Axis simplified() const { return size || in % out ? *this : Axis{in, out, in / out, in / out, 0, 1}; }
    bool is_whole() const { return out == 1 && size == in && !padding && dilation == 1; }
    int64_t extent() const { return (size - 1) * dilation + 1; }

    KEXP_INLINE Window window(int64_t place) const {
        if (!size) {
            const int64_t first = place * in / out, count = pieces((place + 1) * in, out) - first;
            return {first, count, count};
        }
        const int64_t start = place * stride - padding, beyond = start + extent() - in;
        const int64_t before = start < 0 ? taps(-start) : 0, after = beyond > 0 ? taps(beyond) : 0;
        return {start + before * dilation, size - before - after, least(size, in + padding - start)};
    }

    KEXP_INLINE int64_t taps(int64_t length) const { return dilation == 1 ? length : pieces(length, dilation); }
};

// `Kind` is Peak<1> or Total<true>.
template <class Kind, class T>
struct Pooling {
    static constexpr bool AVERAGES = same<Kind, Total<true>>;
    static constexpr int GROUP = 4;    // vectors that share the loops over a window
    static constexpr int LINE = 2048;  // floats
    static constexpr int MAX_STRIDE = 16, MAX_TAPS = 128;  // past these, a vector for each window is less work

    Axis depth, height, width;
    int64_t inner;
    bool counts_padding;
    int64_t divisor;  // 0 for the number of elements

    // The input rows that one output row reads.
    struct Rows { const T* corner; int64_t deep, high, counted; };

    static KEXP_INLINE vec combine(vec a, vec b) { return Kind::merged({a}, {b}).value; }
    KEXP_INLINE int64_t counted(Window window) const { return counts_padding ? window.padded : window.count; }

    KEXP_INLINE void write(T* to, vec value, vec elements, int count) const {
        prefetch(to, AHEAD_BYTES);
        store(to, AVERAGES ? value / (divisor ? splat(divisor) : elements) : value, count);
    }

    // Combines `wide` taps of every row, for `length` neighbouring elements. Calls use(offset, value, count).
    template <class Use>
    KEXP_INLINE void sweep(const Rows& rows, int64_t column, int64_t wide, int64_t length, Use use) const {
        const int64_t across = width.dilation * inner, down = height.dilation * width.in * inner;
        const int64_t back = depth.dilation * height.in * width.in * inner;
        auto take = [&](auto& found, int64_t offset, int count) KEXP_LAMBDA {
            constexpr int n = sizeof found / sizeof(vec);
            KEXP_UNROLL for (int i = 0; i < n; i++) found[i] = splat(Kind::NEUTRAL);
            const T* plane = rows.corner + column * inner + offset;
            for (int64_t d = rows.deep; d > 0; d--, plane += back) {
                const T* row = plane;
                for (int64_t h = rows.high; h > 0; h--, row += down) {
                    const T* tap = row;
                    for (int64_t w = wide; w > 0; w--, tap += across) {
                        KEXP_UNROLL for (int i = 0; i < n; i++) {
                            prefetch(tap + i * LANES, AHEAD_BYTES);
                            found[i] = combine(found[i], load(tap + i * LANES, count));
                        }
                    }
                }
            }
            KEXP_UNROLL for (int i = 0; i < n; i++) use(offset + i * LANES, found[i], count);
        };
        vec group[GROUP], one[1];
        int64_t offset = 0;
        for (; offset + GROUP * LANES <= length; offset += GROUP * LANES) take(group, offset, LANES);
        for (; offset + LANES <= length; offset += LANES) take(one, offset, LANES);
        if (offset < length) take(one, offset, int(length - offset) % LANES);
    }

    // These three write outputs `first` to `last` of a row, which starts at `out`.

    void across_channels(const Rows& rows, T* out, int64_t first, int64_t last) const {
        for (int64_t place = first; place < last; place++) {
            const Window window = width.window(place);
            const vec elements = splat(rows.counted * counted(window));
            sweep(rows, window.first, window.count, inner, [&](int64_t channel, vec value, int count) KEXP_LAMBDA {
                write(out + place * inner + channel, value, elements, count);
            });
        }
    }

    void along_windows(const Rows& rows, T* out, int64_t first, int64_t last) const {
        for (int64_t place = first; place < last; place++) {
            const Window window = width.window(place);
            vec lanes = splat(Kind::NEUTRAL);
            sweep(rows, window.first, 1, window.count, [&](int64_t, vec value, int count) KEXP_LAMBDA {
                lanes = combine(lanes, first_lanes(value, count, Kind::NEUTRAL));
            });
            write(out + place, across_lanes(lanes, combine), splat(rows.counted * counted(window)), 1);
        }
    }

    // The rows are combined into one padded line first. A window then starts in every lane, and the stride picks some.
    void along_line(const Rows& rows, T* out, int64_t first, int64_t last, float* line) const {
        const int64_t start = first * width.stride - width.padding;
        const int64_t length = (last - first - 1) * width.stride + width.extent();
        const int64_t begin = most(0, -start), end = least(length, width.in - start);
        for (int64_t i = 0; i < begin; i += LANES) store(line + i, splat(Kind::NEUTRAL));
        sweep(rows, start + begin, 1, end - begin, [&](int64_t offset, vec value, int) KEXP_LAMBDA {
            store(line + begin + offset, value);
        });
        for (int64_t i = most(begin, end); i < length; i += LANES) store(line + i, splat(Kind::NEUTRAL));
        for (int64_t place = first; place < last; place += LANES, line += LANES * width.stride) {
            const int count = least(LANES, last - place);
            write(out + place, strided(line, count), counted_lanes(place) * float(rows.counted), count);
        }
    }

    KEXP_INLINE vec windows_at(const float* line) const {
        vec found = load(line);
        for (int64_t tap = 1; tap < width.size; tap++) found = combine(found, load(line + tap * width.dilation));
        return found;
    }

    KEXP_INLINE vec strided(const float* line, int count) const {
        if (width.stride == 1) return windows_at(line);
#if !__clang__
        if (width.stride == 2) return __builtin_shuffle(windows_at(line), windows_at(line + LANES), lane_index() * 2);
#endif
        float every[MAX_STRIDE * LANES], picked[LANES] = {};
        for (int64_t i = 0; i <= (count - 1) * width.stride; i += LANES) store(every + i, windows_at(line + i));
        for (int lane = 0; lane < count; lane++) picked[lane] = every[lane * width.stride];
        return load(picked);
    }

    // `counted` of the windows from `place` on. A distance too large for float32 is far from the edge anyway.
    KEXP_INLINE vec counted_lanes(int64_t place) const {
        const int64_t start = place * width.stride - width.padding, margin = counts_padding ? width.padding : 0;
        const vec steps = column_index(0) * float(width.stride);
        const vec before = float(-margin - start) - steps, after = float(start + width.size - width.in - margin) + steps;
        return float(width.size) - at_least(before, vec{}) - at_least(after, vec{});
    }

    // Writes outputs `first` to `last` of the whole tensor, each of `inner` elements.
    void run(const T* x, T* out, int64_t first, int64_t last) const {
        const bool is_short = width.size && width.stride <= MAX_STRIDE && width.stride * width.size <= MAX_TAPS;
        const bool by_line = inner == 1 && is_short && width.extent() <= LINE / 2;
        const int64_t span = by_line ? (LINE - width.extent()) / width.stride / LANES * LANES : width.out;
        alignas(64) float line[LINE + 4 * LANES] = {};
        int64_t row = first / width.out, h = row % height.out, d = row / height.out % depth.out;
        x += row / height.out / depth.out * depth.in * height.in * width.in * inner;
        for (; row * width.out < last; row++) {
            const Window deep = depth.window(d), high = height.window(h);
            const T* const corner = x + (deep.first * height.in + high.first) * width.in * inner;
            const Rows rows{corner, deep.count, high.count, counted(deep) * counted(high)};
            T* const to = out + row * width.out * inner;
            const int64_t end = least(width.out, last - row * width.out);
            for (int64_t place = most(0, first - row * width.out); place < end; place += span) {
                if (by_line) along_line(rows, to, place, least(end, place + span), line);
                else if (inner == 1 && width.dilation == 1) along_windows(rows, to, place, end);
                else across_channels(rows, to, place, end);
            }
            if (++h < height.out) continue;
            h = 0;
            if (++d == depth.out) d = 0, x += depth.in * height.in * width.in * inner;
        }
    }
};

// False if there is no memory.
template <class Kind, class T>
bool pool(const T* x, T* out, int64_t outer, int64_t inner, Axis depth, Axis height, Axis width, bool counts_padding,
          int64_t divisor, int64_t available) {
    depth = depth.simplified(), height = height.simplified(), width = width.simplified();
    const int64_t volume = depth.in * height.in * width.in, outputs = outer * depth.out * height.out * width.out;
    if (depth.is_whole() && height.is_whole() && width.is_whole() && !divisor)
        return reduce<Kind>(x, out, outer, volume, inner, available);
    const Pooling<Kind, T> pooling{depth, height, width, inner, counts_padding, divisor};
    parallel(least(outputs, useful_threads(available, most(outer * volume, outputs) * inner)), [&](int thread, int team) {
        pooling.run(x, out, outputs * thread / team, outputs * (thread + 1) / team);
    });
    return true;
}

}  // namespace
}  // namespace kexp
