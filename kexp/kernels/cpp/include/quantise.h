// Turns a row of x, or of a weight, into 8-bit integers and one scale.
// Each step is one float32 operation in a fixed order, so every CPU and every vector width gives the same integers.
#pragma once
#include "simd.h"

namespace kexp {
namespace {

constexpr int GROUP = 64;  // terms that are rotated together; a row is padded with zeros to whole groups
constexpr int READ_AHEAD = 2048;  // bytes; the next row follows, and may be in another core's cache
constexpr float LARGEST_INTEGER = 127, LEAST_PEAK = 0x1p-100f;  // their quotient is finite

// The Hadamard transform of a group, without its factor of 1/8. It spreads an outlier over all the group's terms.
template <int distance = 1>
KEXP_INLINE void rotate(vec (&group)[GROUP / LANES]) {
    KEXP_UNROLL for (int v = 0; v < GROUP / LANES; v++) {
        if constexpr (distance < LANES) {
            const vec sign = (lane_index() & distance) != 0 ? splat(-1) : splat(1);
            group[v] = group[v] * sign + swap_lanes<distance>(group[v]);
        } else if (!(v & (distance / LANES))) {
            const vec low = group[v], high = group[v + distance / LANES];
            group[v] = low + high, group[v + distance / LANES] = low - high;
        }
    }
    if constexpr (2 * distance < GROUP) rotate<2 * distance>(group);
}

// Compilers narrow by four in one step only a lane at a time.
template <class Integer>
KEXP_INLINE void store_low_bits(Integer* to, uvec lanes) {
    typename Vector<Integer, LANES>::type low;
#if KEXP_AVX512
    if constexpr (sizeof(Integer) == 1) asm("vpmovdb %1, %0" : "=v"(low) : "v"(lanes));
    else
#endif
        low = __builtin_convertvector(__builtin_convertvector(lanes, hvec), decltype(low));
    write_bytes(to, low, sizeof low);
}

// Stores round(rotate(smooth(row)) / scale) + offset, and returns the scale: NaN if any value is not finite.
// `rotated` is working memory for the padded row.
template <int offset, class Integer, class T, class Smooth>
float quantise(Integer* to, const T* row, int64_t k, Smooth smooth, float* rotated) {
    ivec largest = {};  // as integers, magnitudes keep their order and NaN comes after infinity
    auto take = [&](int64_t first, auto read) {
        vec group[GROUP / LANES];
        KEXP_UNROLL for (unsigned byte = 0; byte < GROUP * sizeof(T); byte += 64)
            __builtin_prefetch(reinterpret_cast<const char*>(row + first) + READ_AHEAD + byte);
        KEXP_UNROLL for (int v = 0; v < GROUP / LANES; v++)
            group[v] = rounded(smooth(read(first + v * LANES), first + v * LANES));
        rotate(group);
        KEXP_UNROLL for (int v = 0; v < GROUP / LANES; v++) {
            store(rotated + first + v * LANES, group[v]);
            const ivec size = (ivec)group[v] & 0x7fffffff;
            largest = size > largest ? size : largest;
        }
    };
    const int64_t whole = k / GROUP * GROUP, padded = round_up(k, GROUP);
    for (int64_t first = 0; first < whole; first += GROUP) take(first, [&](int64_t i) { return load(row + i); });
    if (whole < k) take(whole, [&](int64_t i) { return i < k ? load(row + i, least(k - i, LANES)) : vec{}; });

    const vec found = across_lanes((vec)largest, [](vec a, vec b) { return (ivec)a > (ivec)b ? a : b; });
    const float peak = found[0] < LEAST_PEAK ? LEAST_PEAK : found[0], inverse = LARGEST_INTEGER / peak;
    for (int64_t i = 0; i < padded; i += LANES)
        store_low_bits(to + i, (uvec)(rounded(load(rotated + i) * inverse) + (ROUNDER + offset)));
    return peak < INF ? peak / LARGEST_INTEGER : NOT_A_NUMBER;
}

}  // namespace
}  // namespace kexp
