// Reductions over the width of a tensor that is seen as [outer, width, inner].
#pragma once
#include "rows.h"

namespace kexp {
namespace {

// A reduction so far, in each lane. Each kind has `of` for a few vectors, where vector i is at position first + i,
// `merged` for two partial results, and `write`.
struct Partial {
    vec value, extra;

    Partial() = default;
    KEXP_INLINE Partial(vec value, vec extra = splat(0)) : value(value), extra(extra) {}
};

template <bool divides>
struct Total {
    static constexpr float NEUTRAL = 0;

    template <int n>
    static KEXP_INLINE Partial of(const vec (&values)[n], int64_t) {
        vec sum = values[0];
        KEXP_UNROLL for (int i = 1; i < n; i++) sum += values[i];
        return {sum};
    }
    static KEXP_INLINE Partial merged(Partial a, Partial b) { return {a.value + b.value}; }

    template <class T>
    static KEXP_INLINE void write(T* to, Partial all, int64_t width, int count) {
        store(to, divides ? all.value / float(width) : all.value, count);
    }
};

// The maximum if `sign` is 1, and the minimum if it is -1.
template <int sign>
struct Peak {
    static constexpr float NEUTRAL = -sign * INF;

    template <int n>
    static KEXP_INLINE Partial of(const vec (&values)[n], int64_t) {
        Partial peak{values[0]};
        KEXP_UNROLL for (int i = 1; i < n; i++) peak = merged(peak, {values[i]});
        return peak;
    }
    static KEXP_INLINE Partial merged(Partial a, Partial b) { return {Extreme<1, sign>::combine(a.value, b.value)}; }

    template <class T>
    static KEXP_INLINE void write(T* to, Partial all, int64_t, int count) { store(to, all.value, count); }
};

// The position of the first NaN, or else of the first extreme value. `extra` has its bits, so the width is under 2^31.
template <int sign>
struct Position {
    static constexpr float NEUTRAL = -sign * INF;

    template <int n>
    static KEXP_INLINE Partial of(const vec (&values)[n], int64_t first) {
        const vec peak = Peak<sign>::of(values, first).value;
        ivec place = ivec{} + (n - 1);
        KEXP_UNROLL for (int i = n - 2; i >= 0; i--) {
            place = values[i] == peak ? ivec{} + i : place;
            place = values[i] != values[i] ? ivec{} + i : place;
        }
        return {peak, (vec)(place + int32_t(first))};
    }

    static KEXP_INLINE Partial merged(Partial a, Partial b) {
        const vec peak = Peak<sign>::merged(a, b).value;
        auto place = [&](Partial one) KEXP_LAMBDA {
            const uvec own = (uvec)one.extra;
            return one.value == peak ? own : one.value != one.value ? own : ~uvec{};
        };
        return {peak, (vec)(place(a) < place(b) ? place(a) : place(b))};
    }

    static KEXP_INLINE void write(int64_t* to, Partial all, int64_t, int count) {
        for (int lane = 0; lane < count; lane++) to[lane] = ((ivec)all.extra)[lane];
    }
};

// `extra` is the sum of exp(x - value). The value stays finite, so that no infinity cancels against it.
struct LogSumExp {
    static constexpr float NEUTRAL = -INF;

    template <int n>
    static KEXP_INLINE Partial of(const vec (&values)[n], int64_t) {
        vec peak = splat(-__FLT_MAX__), sum = {};
        KEXP_UNROLL for (int i = 0; i < n; i++) peak = at_least(peak, values[i]);
        peak = at_most(peak, splat(__FLT_MAX__));
        KEXP_UNROLL for (int i = 0; i < n; i++) sum += weight(values[i] - peak);
        return {peak, sum};
    }

    static KEXP_INLINE Partial merged(Partial a, Partial b) {
        const vec peak = at_least(a.value, b.value);
        return {peak, a.extra * weight(a.value - peak) + b.extra * weight(b.value - peak)};
    }

    // A term that is nothing beside the peak's own is dropped, since an underflow takes the CPU a hundred cycles.
    static KEXP_INLINE vec weight(vec below_peak) {
        return below_peak < -60 ? vec{} : exp(at_least(below_peak, splat(-60)));
    }

    template <class T>
    static KEXP_INLINE void write(T* to, Partial all, int64_t, int count) {
        store(to, all.value + log(all.extra), count);
    }
};

constexpr int BLOCK_ROWS = 8;     // that are reduced in registers
constexpr int LEAF_ROWS = 256;    // more are reduced as two halves, so that a sum's error hardly grows with its length
constexpr int TILE_COLUMNS = 512;
constexpr int TILE_SLOTS = TILE_COLUMNS / LANES;

// Reduces rows `first` to `last` of `count` columns. There is at least one row.
template <class Kind, class T>
KEXP_INLINE Partial reduce_slot(const T* x, int64_t stride, int64_t first, int64_t last, int count) {
    auto block_at = [&](auto& values, int64_t row) KEXP_LAMBDA {
        constexpr int n = sizeof values / sizeof(vec);
        KEXP_UNROLL for (int i = 0; i < n; i++) values[i] = load(x + (row + i) * stride, count);
        return Kind::of(values, row);
    };
    vec block[BLOCK_ROWS], one[1];
    const bool has_block = last - first >= BLOCK_ROWS;
    Partial found = has_block ? block_at(block, first) : block_at(one, first);
    int64_t row = first + (has_block ? BLOCK_ROWS : 1);
    for (; row + BLOCK_ROWS <= last; row += BLOCK_ROWS) found = Kind::merged(found, block_at(block, row));
    for (; row < last; row++) found = Kind::merged(found, block_at(one, row));
    return found;
}

// The same for up to a tile of columns. Wide rows are taken a block at a time, so that memory is read in order.
template <class Kind, class T>
void reduce_rows(Partial* found, const T* x, int64_t stride, int64_t first, int64_t last, int columns) {
    if (last - first > LEAF_ROWS) {
        Partial later[TILE_SLOTS];
        const int64_t middle = first + round_up((last - first) / 2, BLOCK_ROWS);
        reduce_rows<Kind>(found, x, stride, first, middle, columns);
        reduce_rows<Kind>(later, x, stride, middle, last, columns);
        for (int slot = 0; slot * LANES < columns; slot++) found[slot] = Kind::merged(found[slot], later[slot]);
        return;
    }
    const int64_t step = columns <= LANES ? LEAF_ROWS : BLOCK_ROWS;
    for (int64_t row = first; row < last; row += step) {
        auto take = [&](int slot, int count) KEXP_LAMBDA {
            const Partial more = reduce_slot<Kind>(x + slot * LANES, stride, row, least(last, row + step), count);
            found[slot] = row == first ? more : Kind::merged(found[slot], more);
        };
        for (int slot = 0; slot < columns / LANES; slot++) take(slot, LANES);
        if (columns % LANES) take(columns / LANES, columns % LANES);
    }
}

template <class Kind, int distance = LANES / 2>
KEXP_INLINE Partial merged_lanes(Partial lanes) {
    lanes = Kind::merged(lanes, {swap_lanes<distance>(lanes.value), swap_lanes<distance>(lanes.extra)});
    if constexpr (distance > 1) return merged_lanes<Kind, distance / 2>(lanes);
    return lanes;
}

// Finishes a contiguous row, whose whole vectors, if any, were reduced to `lanes` as if each were a row of a matrix.
template <class Kind, class T>
KEXP_INLINE Partial finished_row(Partial lanes, const T* row, int64_t width) {
    if (const int count = width % LANES) {
        const vec rest[] = {first_lanes(load(row + width - count, count), count, Kind::NEUTRAL)};
        lanes = width < LANES ? Kind::of(rest, 0) : Kind::merged(lanes, Kind::of(rest, width / LANES));
    }
    if constexpr (same<Kind, Position<1>> || same<Kind, Position<-1>>)
        lanes.extra = (vec)((ivec)lanes.extra * LANES + lane_index());
    return merged_lanes<Kind>(lanes);
}

template <class Kind, class T, class Out>
void reduce_short_rows(const T* x, Out* out, int64_t rows, int64_t width, int64_t threads) {
    parallel(least(threads, rows), [=](int thread, int team) {
        for (int64_t row = rows * thread / team, last = rows * (thread + 1) / team; row < last; row++) {
            const T* const from = x + row * width;
            const Partial lanes = width < LANES ? Partial(vec{}) : reduce_slot<Kind>(from, LANES, 0, width / LANES, LANES);
            Kind::write(out + row, finished_row<Kind>(lanes, from, width), width, 1);
        }
    });
}

// A task is a tile of columns. Where tasks are few, each is cut into parts along the width, which are merged in order.
// False if there is no memory for those.
template <class Kind, class T, class Out>
bool reduce(const T* x, Out* out, int64_t outer, int64_t width, int64_t inner, int64_t available) {
    const int64_t threads = useful_threads(available, outer * width * inner);
    const int64_t rows = inner == 1 ? width / LANES : width, stride = inner == 1 ? LANES : inner;
    if (inner == 1 && rows <= LEAF_ROWS) return reduce_short_rows<Kind>(x, out, outer, width, threads), true;
    const int64_t tiles = pieces(inner, TILE_COLUMNS), tasks = outer * tiles;
    const bool is_uneven = tasks < 4 * threads && tasks % threads && rows > BLOCK_ROWS;
    const int64_t length = is_uneven ? round_up(pieces(rows, pieces(4 * threads, tasks)), BLOCK_ROWS) : rows;
    const int64_t parts = is_uneven ? pieces(rows, length) : 1;

    struct Tile { const T* x; Out* out; int columns; };
    auto tile_of = [=](int64_t task) KEXP_LAMBDA {
        const int64_t slab = task / tiles, start = task % tiles * TILE_COLUMNS;
        return Tile{x + slab * width * inner + start, out + slab * inner + start, int(least(TILE_COLUMNS, stride - start))};
    };
    auto finish = [=](Tile tile, const Partial* found) {
        if (inner == 1) return Kind::write(tile.out, finished_row<Kind>(*found, tile.x, width), width, 1);
        for (int column = 0; column < tile.columns; column += LANES)
            Kind::write(tile.out + column, found[column / LANES], width, least(LANES, tile.columns - column));
    };

    Partial* kept = nullptr;
    if (parts > 1 && !(kept = (Partial*)aligned_alloc(64, tasks * parts * TILE_SLOTS * sizeof(Partial)))) return false;
    parallel(least(threads, tasks * parts), [&](int thread, int team) {
        Partial found[TILE_SLOTS];
        for (int64_t index = tasks * parts * thread / team; index < tasks * parts * (thread + 1) / team; index++) {
            const Tile tile = tile_of(index / parts);
            const int64_t first = index % parts * length, last = least(rows, first + length);
            reduce_rows<Kind>(kept ? kept + index * TILE_SLOTS : found, tile.x, stride, first, last, tile.columns);
            if (!kept) finish(tile, found);
        }
    });
    for (int64_t task = 0; kept && task < tasks; task++) {
        const Tile tile = tile_of(task);
        Partial* const found = kept + task * parts * TILE_SLOTS;
        for (int64_t part = 1; part < parts; part++)
            for (int slot = 0; slot * LANES < tile.columns; slot++)
                found[slot] = Kind::merged(found[slot], found[part * TILE_SLOTS + slot]);
        finish(tile, found);
    }
    free(kept);
    return true;
}

}  // namespace
}  // namespace kexp
