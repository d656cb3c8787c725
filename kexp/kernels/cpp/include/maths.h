// Elementary functions of vectors. They follow IEEE 754 at zero, infinity and NaN, and keep denormals.
// Each polynomial is a weighted minimax fit, its coefficients rounded to float32 one at a time. Errors are relative
// unless they say otherwise, in units of eps = 2^-23.
#pragma once
#include "simd.h"

namespace kexp {
namespace {

// c0 + c1 x + c2 x^2 + ...
template <class... Rest>
KEXP_INLINE vec polynomial(vec x, float c0, Rest... rest) {
    if constexpr (sizeof...(rest) == 0) return splat(c0);
    else return polynomial(x, rest...) * x + c0;
}

KEXP_INLINE vec abs(vec x) { return (vec)((uvec)x & 0x7fffffff); }
KEXP_INLINE vec with_sign(vec size, vec sign) { return (vec)((uvec)size | ((uvec)sign & 0x80000000)); }

KEXP_INLINE vec sqrt(vec x) {
#if KEXP_AVX2
    asm("vsqrtps %1, %0" : "=v"(x) : "v"(x));
#elif __aarch64__
    asm("fsqrt %0.4s, %1.4s" : "=w"(x) : "w"(x));
#else
    for (int lane = 0; lane < LANES; lane++) x[lane] = __builtin_sqrtf(x[lane]);
#endif
    return x;
}

constexpr float LOG2_E = 1.44269504f, LN2_HIGH = 0.693359375f, LN2_LOW = -2.12194440e-4f;

// x 2^n, for a whole n within 250 of zero.
KEXP_INLINE vec times_power_of_two(vec x, vec n) {
#if KEXP_AVX512
    vec result;
    asm("vscalefps %2, %1, %0" : "=v"(result) : "v"(x), "v"(n));
    return result;
#else
    ivec whole = (ivec)(n + ROUNDER) - (ivec)splat(ROUNDER), half = whole >> 1;
    return x * (vec)((uvec)(half + 127) << 23) * (vec)((uvec)(whole - half + 127) << 23);
#endif
}

// Within 2 eps.
KEXP_INLINE vec exp(vec x) {
    x = at_most(at_least(x, splat(-110)), splat(90));
    vec n = (x * LOG2_E + ROUNDER) - ROUNDER;
    vec r = x - n * LN2_HIGH - n * LN2_LOW;
    return times_power_of_two(polynomial(r, 1, 0.9999997f, 0.49999148f, 0.16667654f, 0.04189819f, 0.0082891425f), n);
}

// Within 2 eps.
KEXP_INLINE vec exp2(vec x) {
#if KEXP_AVX512
    vec fraction, whole = x;  // the scaling rounds it down, and copes with any size
    asm("vreduceps $9, %1, %0" : "=v"(fraction) : "v"(x));
    vec power = polynomial(fraction, 1, 0.6931513f, 0.24016458f, 0.05579959f, 0.009017364f, 0.0018670103f);
#else
    x = at_most(at_least(x, splat(-160)), splat(130));
    vec whole = (x + ROUNDER) - ROUNDER;
    vec power = polynomial(x - whole, 1, 0.693147f, 0.24022247f, 0.055507116f, 0.009671301f, 0.0013269284f);
#endif
    return times_power_of_two(power, whole);
}

// exp(x) - 1, within 2 eps.
KEXP_INLINE vec expm1(vec x) {
    x = at_most(at_least(x, splat(-20)), splat(90));
    vec n = (x * LOG2_E + ROUNDER) - ROUNDER;
    vec r = x - n * LN2_HIGH - n * LN2_LOW;
    vec rest = r + r * r * polynomial(r, 0.49999997f, 0.16666546f, 0.04166743f, 0.0083662635f, 0.001387106f);
    return times_power_of_two(rest + (1.0f - times_power_of_two(splat(1), -n)), n);
}

// Within 1 eps.
KEXP_INLINE vec log(vec x) {
    ivec denormal = x < 0x1p-126f;
    ivec bits = (ivec)(denormal ? x * 0x1p23f : x);
    ivec exponent = (ivec)((uvec)bits - 0x3f3504f3) >> 23;  // leaves a factor between sqrt(1/2) and sqrt(2)
    vec f = (vec)((uvec)bits - ((uvec)exponent << 23)) - 1.0f;
    vec n = __builtin_convertvector(exponent - (denormal & 23), vec);
    vec rest = polynomial(f, -0.49999988f, 0.33333325f, -0.25001603f, 0.20002009f, -0.16608661f, 0.14180863f,
                          -0.13245302f, 0.12911727f, -0.07625626f);
    vec result = n * LN2_HIGH + (f + (f * f * rest + n * LN2_LOW));
    result = x < INF ? result : x;
    return x == 0 ? splat(-INF) : x < 0 ? splat(NOT_A_NUMBER) : result;
}

// log(1 + x), within 2 eps.
KEXP_INLINE vec log1p(vec x) {
    vec sum = 1.0f + x;
    vec lost = (x - (sum - 1.0f)) / sum;
    return log(sum) + (lost == lost ? lost : vec{});
}

// Within 2 eps.
KEXP_INLINE vec tanh(vec x) {
    vec grown = expm1(at_most(2.0f * abs(x), splat(40)));
    return with_sign(grown / (grown + 2.0f), x);
}

// The standard normal's mass above t >= 0. Its logarithm is smooth, and the fit keeps falling past its range.
KEXP_INLINE vec normal_tail(vec t) {
    return exp2(polynomial(t, -1, -1.1511064f, -0.45919397f, -0.05255273f, 0.0071652676f, -0.00023093302f,
                           -0.0001403708f, 2.8232229e-05f, -1.7745512e-06f));
}

#if KEXP_AVX512 && KEXP_LANES == 16
// The same from 16 short polynomials, whose coefficients each lane picks from a register. That needs a third of the
// multiplications, but is accurate in absolute terms only, and zero from 5.21 on.
KEXP_INLINE vec rough_normal_tail(vec t) {
    constexpr float SPACING = 23.0f / 64;
    static constexpr vec COEFFICIENTS[5] = {
        {0.5f, 0.3596573f, 0.2361475f, 0.140489f, 0.07528798f, 0.036177732f, 0.015532073f, 0.0059410757f, 0.0020201376f,
         0.0006095468f, 0.00016297665f, 3.856875e-05f, 8.071026e-06f, 1.4923405e-06f, 2.436538e-07f, 0.0f},
        {-0.39894158f, -0.37399244f, -0.30812815f, -0.22310597f, -0.14197165f, -0.07939639f, -0.03902173f,
         -0.016854515f, -0.0063977432f, -0.0021341972f, -0.0006256556f, -0.00016118491f, -3.64919e-05f, -7.260151e-06f,
         -1.2693033e-06f, 0.0f},
        {-3.840853e-05f, 0.06720039f, 0.11073104f, 0.12026544f, 0.10204129f, 0.07133254f, 0.042070843f, 0.021200508f,
         0.00919727f, 0.0034516999f, 0.0011243691f, 0.00031864882f, 7.87043e-05f, 1.6964541e-05f, 3.1943719e-06f, 0.0f},
        {0.0671398f, 0.054002233f, 0.024810228f, -0.005842754f, -0.024989173f, -0.029333554f, -0.023690837f,
         -0.014996523f, -0.007794406f, -0.0034015158f, -0.0012622797f, -0.0004014925f, -0.00011004068f, -2.6086906e-05f,
         -5.3640492e-06f, 0.0f},
        {-0.0043274383f, -0.01594017f, -0.022745581f, -0.018319221f, -0.007965759f, 0.0012867585f, 0.0057189763f,
         0.0058530336f, 0.0040371167f, 0.0021570649f, 0.0009384273f, 0.00034054596f, 0.00010452037f, 2.7367047e-05f,
         6.150036e-06f, 0.0f},
    };
    t = at_most(t, splat(15 * SPACING));
    vec piece = t * (1 / SPACING) + ROUNDER, offset = t - (piece - ROUNDER) * SPACING;
    auto term = [&](int power) {
        vec picked;
        asm("vpermps %2, %1, %0" : "=v"(picked) : "v"(piece), "v"(COEFFICIENTS[power]));
        return picked;
    };
    return (((term(4) * offset + term(3)) * offset + term(2)) * offset + term(1)) * offset + term(0);
}
#else
KEXP_INLINE vec rough_normal_tail(vec t) { return normal_tail(t); }
#endif

// (1 + erf(x / sqrt(2))) / 2, within 1.5 eps in absolute terms.
KEXP_INLINE vec normal_cdf(vec x) {
    vec tail = rough_normal_tail(abs(x));
    return x > 0 ? 1.0f - tail : tail;
}

// Within 2 eps.
KEXP_INLINE vec erf(vec x) {
    vec near = x + x * polynomial(x * x, 0.12837917f, -0.37612626f, 0.11283579f, -0.026853347f, 0.005187162f,
                                  -0.0007997853f, 7.806903e-05f);
    return abs(x) < 1 ? near : with_sign(1.0f - 2.0f * normal_tail(abs(x) * 1.41421356f), x);
}

}  // namespace
}  // namespace kexp
