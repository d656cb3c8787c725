// A vector of float32 as two of float64, for sums that must not round or overflow.
#pragma once
#include "simd.h"

namespace kexp {
namespace {

constexpr int HALF = LANES / 2;
using dvec = Vector<double, HALF>::type;

struct Doubles {
    dvec low, high;

    KEXP_INLINE Doubles() : Doubles(dvec{}, dvec{}) {}
    KEXP_INLINE Doubles(dvec low, dvec high) : low(low), high(high) {}
    KEXP_INLINE Doubles operator+(Doubles other) const { return {low + other.low, high + other.high}; }
    KEXP_INLINE Doubles squared() const { return {low * low, high * high}; }
    KEXP_INLINE double operator[](int lane) const { return lane < HALF ? low[lane] : high[lane - HALF]; }

    KEXP_INLINE double total() const {
        dvec both = low + high;
        double parts[HALF];
        KEXP_UNROLL for (int lane = 0; lane < HALF; lane++) parts[lane] = both[lane];
        KEXP_UNROLL for (int distance = HALF / 2; distance; distance /= 2)
            KEXP_UNROLL for (int lane = 0; lane < distance; lane++) parts[lane] += parts[lane + distance];
        return parts[0];
    }
};

KEXP_INLINE Doubles as_doubles(vec value) {
    const auto wide = __builtin_convertvector(value, Vector<double, LANES>::type);
    dvec halves[2];
    __builtin_memcpy(halves, &wide, sizeof wide);
    return {halves[0], halves[1]};
}

KEXP_INLINE vec as_floats(Doubles value) {
    Vector<double, LANES>::type wide;
    __builtin_memcpy(&wide, &value, sizeof wide);
    return __builtin_convertvector(wide, vec);
}

}  // namespace
}  // namespace kexp
