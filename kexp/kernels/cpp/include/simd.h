// Vectors of float32 for AVX-512, AVX2 and NEON, on the compiler's vector extensions.
// Define KEXP_LANES (4, 8 or 16) first to ask for vectors narrower than the CPU's widest.
// The few instructions that the extensions cannot name are inline assembly: immintrin.h would double the build time.
#pragma once
#include <stdint.h>

#if defined(__AVX512F__) && defined(__AVX512BW__) && defined(__AVX512VL__) && defined(__AVX512DQ__)
#define KEXP_AVX512 1
#endif
#if defined(__AVX2__) && defined(__F16C__)
#define KEXP_AVX2 1
#endif
#ifndef KEXP_LANES
#define KEXP_LANES 16
#endif
#define KEXP_INLINE inline __attribute__((always_inline))
#define KEXP_UNROLL _Pragma("GCC unroll 16")

namespace kexp {
namespace {

#if KEXP_AVX512
constexpr int LANES = KEXP_LANES, REGISTERS = 32;
#elif KEXP_AVX2
constexpr int LANES = KEXP_LANES < 8 ? KEXP_LANES : 8, REGISTERS = 16;
#elif __aarch64__
constexpr int LANES = 4, REGISTERS = 32;
#else
constexpr int LANES = 4, REGISTERS = 16;
#endif

template <class T, int lanes> struct Vector { typedef T type __attribute__((vector_size(lanes * sizeof(T)))); };
using vec = Vector<float, LANES>::type;
using ivec = Vector<int32_t, LANES>::type;  // also what a comparison gives: -1 where it holds, else 0
using uvec = Vector<uint32_t, LANES>::type;
using hvec = Vector<uint16_t, LANES>::type;

struct bfloat16 { uint16_t bits; };
struct float16 { uint16_t bits; };

constexpr float INF = __builtin_inff(), NOT_A_NUMBER = __builtin_nanf("");
constexpr float ROUNDER = 0x1.8p23f;  // adding it rounds to a whole number, which then stands in the low bits

constexpr int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
constexpr int64_t most(int64_t a, int64_t b) { return a > b ? a : b; }
constexpr int64_t pieces(int64_t total, int64_t size) { return (total + size - 1) / size; }
constexpr int64_t round_up(int64_t total, int64_t size) { return pieces(total, size) * size; }

KEXP_INLINE vec splat(float value) { return value - vec{}; }

KEXP_INLINE ivec lane_index() {
    static constexpr int32_t indices[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    ivec result;
    __builtin_memcpy(&result, indices, sizeof result);
    return result;
}

KEXP_INLINE vec column_index(int64_t column) { return __builtin_convertvector(lane_index() + int32_t(column), vec); }

// The first `count` lanes of `value`, and `rest` in the others.
KEXP_INLINE vec first_lanes(vec value, int count, float rest) {
    return count >= LANES ? value : lane_index() < count ? value : splat(rest);
}

// Keeps a product from being fused into an addition. Otherwise x * s - max(x * s) is not 0 at the maximum.
KEXP_INLINE vec rounded(vec product) {
#if __aarch64__
    asm("" : "+w"(product));
#elif __x86_64__
    asm("" : "+v"(product));
#else
    asm("" : "+m"(product));
#endif
    return product;
}

// Conversions. Narrowing rounds to nearest, ties to even, and keeps denormals and NaN.

KEXP_INLINE uvec zero_extend(hvec bits) {
#if KEXP_AVX2
    uvec result;
    asm("vpmovzxwd %1, %0" : "=v"(result) : "v"(bits));
    return result;
#else
    return __builtin_convertvector(bits, uvec);
#endif
}

KEXP_INLINE uvec round_bfloat16_bits(vec value) {
    uvec bits = (uvec)value;
    return value == value ? bits + 0x7fff + ((bits >> 16) & 1) : uvec{} + 0x7fc00000;
}

KEXP_INLINE vec widen(hvec bits, bfloat16) { return (vec)(zero_extend(bits) << 16); }

KEXP_INLINE hvec narrow(vec value, bfloat16) {
#if KEXP_AVX512 && __AVX512BF16__
    uint16_t denormals;  // which the conversion would take for zeros
    asm("vfpclassps $32, %1, %0" : "=k"(denormals) : "v"(value));
    if (__builtin_expect(!denormals, true)) {
        hvec result;
        asm("vcvtneps2bf16 %1, %0" : "=v"(result) : "v"(value));
        return result;
    }
#endif
    return __builtin_convertvector(round_bfloat16_bits(value) >> 16, hvec);
}

KEXP_INLINE vec widen(hvec bits, float16) {
    vec result;
#if KEXP_AVX2
    asm("vcvtph2ps %1, %0" : "=v"(result) : "v"(bits));
#elif __aarch64__
    asm("fcvtl %0.4s, %1.4h" : "=w"(result) : "w"(bits));
#else
    uvec wide = zero_extend(bits), size = (wide & 0x7fff) << 13;
    size = size >= 0x0f800000 ? size | 0x7f800000 : (uvec)((vec)size * 0x1p112f);
    result = (vec)(size | (wide & 0x8000) << 16);
#endif
    return result;
}

KEXP_INLINE hvec narrow(vec value, float16) {
    hvec result;
#if KEXP_AVX2
    asm("vcvtps2ph $0, %1, %0" : "=v"(result) : "v"(value));
#elif __aarch64__
    asm("fcvtn %0.4h, %1.4s" : "=w"(result) : "w"(value));
#else
    uvec size = (uvec)value & 0x7fffffff;
    uvec normal = (size - 0x38000000 + 0xfff + ((size >> 13) & 1)) >> 13;
    uvec denormal = (uvec)((vec)size + 0.5f) - 0x3f000000;  // the addition does the rounding
    uvec special = size > 0x7f800000 ? uvec{} + 0x7e00 : uvec{} + 0x7c00;
    size = size >= 0x47800000 ? special : size < 0x38800000 ? denormal : normal;
    result = __builtin_convertvector(size | ((uvec)value >> 16 & 0x8000), hvec);
#endif
    return result;
}

// The nearest value that T holds.
template <class T> KEXP_INLINE vec round_to(vec value) { return widen(narrow(value, T{}), T{}); }
template <> KEXP_INLINE vec round_to<bfloat16>(vec value) { return (vec)(round_bfloat16_bits(value) & 0xffff0000); }
template <> KEXP_INLINE vec round_to<float>(vec value) { return value; }

// Loads and stores of `count` elements, at any alignment. They touch no other memory, and unread lanes hold zero.

template <class V>
KEXP_INLINE V read_bytes(const void* from, unsigned bytes) {
    V result = {};
    if (bytes >= sizeof(V)) {
        __builtin_memcpy(&result, from, sizeof(V));
        return result;
    }
#if KEXP_AVX512
    if constexpr (sizeof(V) <= 64) {
        uint64_t mask = (uint64_t{1} << bytes) - 1;
        asm("vmovdqu8 %1, %0%{%2%}%{z%}" : "=v"(result) : "m"(*(const char(*)[sizeof(V)])from), "Yk"(mask));
        return result;
    }
#elif KEXP_AVX2
    if constexpr (sizeof(V) == sizeof(vec)) {
        ivec mask = lane_index() < int(bytes / 4);
        asm("vmaskmovps %1, %2, %0" : "=x"(result) : "m"(*(const char(*)[sizeof(V)])from), "x"(mask));
        return result;
    }
#endif
    V staged = {};  // apart from `result`, which can then stay in a register
    __builtin_memcpy(&staged, from, bytes);
    return staged;
}

template <class V>
KEXP_INLINE void write_bytes(void* to, V value, unsigned bytes) {
    if (bytes >= sizeof(V)) {
        __builtin_memcpy(to, &value, sizeof(V));
        return;
    }
#if KEXP_AVX512
    uint64_t mask = (uint64_t{1} << bytes) - 1;
    asm("vmovdqu8 %1, %0%{%2%}" : "+m"(*(char(*)[sizeof(V)])to) : "v"(value), "Yk"(mask));
#else
    V staged = value;
    __builtin_memcpy(to, &staged, bytes);
#endif
}

KEXP_INLINE vec load(const float* from, int count = LANES) { return read_bytes<vec>(from, 4 * count); }
KEXP_INLINE vec load(const bfloat16* from, int count = LANES) {
    return widen(read_bytes<hvec>(from, 2 * count), bfloat16{});
}
KEXP_INLINE vec load(const float16* from, int count = LANES) {
    return widen(read_bytes<hvec>(from, 2 * count), float16{});
}

template <class Integer>
KEXP_INLINE vec load(const Integer* from, int count = LANES) {
    using Integers = typename Vector<Integer, LANES>::type;
    Integers values = {};
    __builtin_memcpy(&values, from, sizeof(Integer) * (count < LANES ? count : LANES));
    return __builtin_convertvector(values, vec);
}

// One element, in every lane.
template <class T> KEXP_INLINE vec broadcast(const T* from) { return splat(*from); }
KEXP_INLINE vec broadcast(const bfloat16* from) { return (vec)(uvec{} + (uint32_t{from->bits} << 16)); }
KEXP_INLINE vec broadcast(const float16* from) { return widen(hvec{} + from->bits, float16{}); }

KEXP_INLINE void store(float* to, vec value, int count = LANES) { write_bytes(to, value, 4 * count); }
template <class Half>
KEXP_INLINE void store(Half* to, vec value, int count = LANES) { write_bytes(to, narrow(value, Half{}), 2 * count); }

// A store that bypasses the cache. `to` must be a multiple of the bytes stored; call stream_fence() after the last.
template <class T>
KEXP_INLINE void stream(T* to, vec value) {
#if KEXP_AVX2
    if constexpr (sizeof(T) == 4) {
        asm("vmovntps %1, %0" : "=m"(*(char(*)[sizeof(vec)])to) : "v"(value));
        return;
    } else if constexpr (sizeof(T) * LANES >= 16) {
        asm("vmovntps %1, %0" : "=m"(*(char(*)[sizeof(hvec)])to) : "v"(narrow(value, T{})));
        return;
    }
#endif
    store(to, value);
}

KEXP_INLINE void stream_fence() {
#if KEXP_AVX2
    asm volatile("sfence" ::: "memory");
#endif
}

// Comparisons and reductions

// The larger and the smaller of a value and a bound that is not NaN. A NaN value stays NaN.
KEXP_INLINE vec at_least(vec value, vec bound) {
#if KEXP_AVX2
    vec result;
    asm("vmaxps %2, %1, %0" : "=v"(result) : "v"(bound), "v"(value));
    return result;
#else
    return bound > value ? bound : value;
#endif
}

KEXP_INLINE vec at_most(vec value, vec bound) {
#if KEXP_AVX2
    vec result;
    asm("vminps %2, %1, %0" : "=v"(result) : "v"(bound), "v"(value));
    return result;
#else
    return bound < value ? bound : value;
#endif
}

// NaN if either is, as in PyTorch. Pass a running result first: the test of `b` is then off the critical path.
KEXP_INLINE vec maximum(vec a, vec b) { return b == b ? at_least(a, b) : b; }
KEXP_INLINE vec minimum(vec a, vec b) { return b == b ? at_most(a, b) : b; }

// Lane i takes the value of lane i ^ distance.
template <int distance>
KEXP_INLINE vec swap_lanes(vec value) {
#if __clang__
    vec result;
    KEXP_UNROLL for (int lane = 0; lane < LANES; lane++) result[lane] = value[lane ^ distance];
    return result;
#else
    return __builtin_shuffle(value, lane_index() ^ distance);
#endif
}

// Every lane takes the combination of all lanes.
template <int distance = LANES / 2, class Combine>
KEXP_INLINE vec across_lanes(vec value, Combine combine) {
    value = combine(value, swap_lanes<distance>(value));
    if constexpr (distance > 1) return across_lanes<distance / 2>(value, combine);
    return value;
}

KEXP_INLINE float reduce_sum(vec value) { return across_lanes(value, [](vec a, vec b) { return a + b; })[0]; }
KEXP_INLINE float reduce_max(vec value) { return across_lanes(value, [](vec a, vec b) { return maximum(a, b); })[0]; }

}  // namespace
}  // namespace kexp
