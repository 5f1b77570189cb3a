// Vectors as wide as the instruction set being compiled for. Arithmetic and selection are the compiler's
// vector extensions; only what they express badly is written per set.
#pragma once

#include <cstdint>
#include <cstring>

#if defined(UQ_AVX512) || defined(UQ_AVX2)
// GCC 12 warns about the deliberately undefined vectors in its own header.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#elif defined(UQ_NEON)
#include <arm_neon.h>
#endif

#define UQ_ALWAYS __attribute__((always_inline))
#define UQ_INLINE inline UQ_ALWAYS
#define UQ_NOINLINE __attribute__((noinline))
#define UQ_UNROLL _Pragma("GCC unroll 16")

namespace uq {
namespace {

#if defined(UQ_AVX512)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(UQ_AVX2)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(UQ_NEON)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));
using Shorts = uint16_t __attribute__((vector_size(2 * kLanes)));
using Bytes = uint8_t __attribute__((vector_size(kLanes)));
using Quad = float __attribute__((vector_size(16)));

struct BFloat16 {
  uint16_t bits;
};
struct Float16 {
  uint16_t bits;
};

struct Float8E4M3 {
  uint8_t bits;
};
struct Float8E5M2 {
  uint8_t bits;
};

constexpr float kInf = __builtin_inff(), kNaN = __builtin_nanf("");
// Running maxima start here and not at -inf, so that `x - maximum` is never inf - inf.
constexpr float kLowest = -3.402823466e38f;

template <class To>
UQ_INLINE To read_as(const void* p) {
  To x;
  memcpy(&x, p, sizeof x);
  return x;
}

template <class V>
UQ_INLINE void store(void* p, V x) {
  memcpy(p, &x, sizeof x);
}

UQ_INLINE Vec splat(float x) { return x - Vec{}; }
UQ_INLINE Vec load(const float* p) { return read_as<Vec>(p); }
UQ_INLINE Ints load(const int32_t* p) { return read_as<Ints>(p); }

// Per set: `fma`; `max`, which keeps a NaN in its second argument; loads that widen 16-bit floats; and
// `sum4`, the horizontal sums of four vectors.
#if defined(UQ_AVX512) || defined(UQ_AVX2)

UQ_INLINE Quad sum4(__m256 a, __m256 b, __m256 c, __m256 d) {
  __m256 ab = _mm256_add_ps(_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b));
  __m256 cd = _mm256_add_ps(_mm256_unpacklo_ps(c, d), _mm256_unpackhi_ps(c, d));
  __m256 all = _mm256_add_ps(_mm256_shuffle_ps(ab, cd, 0x44), _mm256_shuffle_ps(ab, cd, 0xee));
  return _mm_add_ps(_mm256_castps256_ps128(all), _mm256_extractf128_ps(all, 1));
}

#endif
#if defined(UQ_AVX512)

UQ_INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
UQ_INLINE Vec max(Vec a, Vec b) { return _mm512_max_ps(a, b); }
UQ_INLINE Vec load(const BFloat16* p) { return (Vec)((Bits)_mm512_cvtepu16_epi32(read_as<__m256i>(p)) << 16); }
UQ_INLINE Vec load(const Float16* p) { return _mm512_cvtph_ps(read_as<__m256i>(p)); }
UQ_INLINE __m256 fold(Vec x) {
  return _mm256_add_ps(_mm512_castps512_ps256(x), _mm256_castpd_ps(_mm512_extractf64x4_pd((__m512d)x, 1)));
}
UQ_INLINE Quad sum4(Vec a, Vec b, Vec c, Vec d) { return sum4(fold(a), fold(b), fold(c), fold(d)); }

#elif defined(UQ_AVX2)

UQ_INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
UQ_INLINE Vec max(Vec a, Vec b) { return _mm256_max_ps(a, b); }
// The load itself copies the values to both halves, so widening them takes one shuffle in place of two operations.
UQ_INLINE Vec load(const BFloat16* p) {
  const __m256i order = _mm256_setr_epi16(-1, 0x100, -1, 0x302, -1, 0x504, -1, 0x706, -1, 0x908, -1, 0xb0a, -1, 0xd0c,
                                          -1, 0xf0e);
  return (Vec)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(read_as<__m128i>(p)), order);
}
UQ_INLINE Vec load(const Float16* p) { return _mm256_cvtph_ps(read_as<__m128i>(p)); }

#elif defined(UQ_NEON)

UQ_INLINE Vec fma(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }
UQ_INLINE Vec max(Vec a, Vec b) { return vmaxq_f32(a, b); }
UQ_INLINE Vec load(const BFloat16* p) { return (Vec)vshll_n_u16(read_as<uint16x4_t>(p), 16); }
UQ_INLINE Vec load(const Float16* p) { return vcvt_f32_f16(read_as<float16x4_t>(p)); }
UQ_INLINE Quad sum4(Vec a, Vec b, Vec c, Vec d) { return vpaddq_f32(vpaddq_f32(a, b), vpaddq_f32(c, d)); }

#else

UQ_INLINE Vec fma(Vec a, Vec b, Vec c) { return a * b + c; }
UQ_INLINE Vec max(Vec a, Vec b) { return a > b ? a : b; }
UQ_INLINE Vec load(const BFloat16* p) { return (Vec)(__builtin_convertvector(read_as<Shorts>(p), Bits) << 16); }
UQ_INLINE Vec load(const Float16* p) {
  Ints half = __builtin_convertvector(read_as<Shorts>(p), Ints), size = half & 0x7fff;
  Ints subnormal = (Ints)(__builtin_convertvector(size, Vec) * 0x1p-24f);
  Ints normal = (size << 13) + (112 << 23), special = (size << 13) | 0x7f800000;
  return (Vec)((Bits)(size < 0x400 ? subnormal : size < 0x7c00 ? normal : special) | (Bits)(half & 0x8000) << 16);
}
UQ_INLINE Quad sum4(Vec a, Vec b, Vec c, Vec d) {
  auto lane = [&](int i) { return Quad{a[i], b[i], c[i], d[i]}; };
  return (lane(0) + lane(1)) + (lane(2) + lane(3));
}

#endif

// E5M2 is the high byte of a float16. E4M3 shifted into place is a float16 too, but 256 times too small. It has
// no infinity, and all ones are NaN.
UQ_INLINE Vec load(const Float8E5M2* p) {
  const Shorts half = __builtin_convertvector(read_as<Bytes>(p), Shorts) << 8;
  return load(reinterpret_cast<const Float16*>(&half));
}
UQ_INLINE Vec load(const Float8E4M3* p) {
  const Shorts byte = __builtin_convertvector(read_as<Bytes>(p), Shorts), size = byte & 0x7f;
  const Shorts half = (byte & 0x80) << 8 | size << 7 | ((Shorts)(size == 0x7f) & 0x7c00);
  return load(reinterpret_cast<const Float16*>(&half)) * 256.0f;
}

// Stops the compiler from folding a load into each of its uses, which would repeat it.
UQ_INLINE Vec in_register(Vec x) {
#ifdef __AVX2__
  asm("" : "+v"(x));
#endif
  return x;
}

// Four of the eight lanes of a and b.
template <int... Lanes>
UQ_INLINE Quad pick(Quad a, Quad b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Lanes...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){Lanes...});
#endif
}

UQ_INLINE float lane_sum(Vec x) {
  float total = 0;
  UQ_UNROLL for (int i = 0; i < kLanes; i += 4) total += (x[i] + x[i + 1]) + (x[i + 2] + x[i + 3]);
  return total;
}

UQ_INLINE float lane_max(Vec x) {
  float top = kLowest;
  UQ_UNROLL for (int i = 0; i < kLanes; ++i) top = x[i] > top ? x[i] : top;
  return top;
}

// The least argument of the functions below, at which exp is exactly 0.
constexpr float kExpFloor = -88.0f;

// e^x = power * 2^fraction, with |fraction| <= 1/2.
struct Reduced {
  Vec power, fraction;
};

UQ_INLINE Reduced reduce(Vec x) {
  // Adding 1.5 * 2^23 rounds to an integer, which lands in the low bits with the exponent's bias on it.
  const Vec log2e = splat(1.44269504f), rounder = splat(0x1.8p23f + 127);
  Vec rounded = fma(x, log2e, rounder);
  return {(Vec)((Bits)rounded << 23), fma(x, log2e, rounder - rounded)};
}

// For kExpFloor <= x <= 89, or NaN. A minimax fit, with a relative error of 9e-8 and exp(0) = 1.
// Several vectors go through each step together: one alone is a chain of 40 cycles that leaves most units idle.
template <int N>
UQ_INLINE void exp_in_range(const Vec (&x)[N], Vec (&e)[N]) {
  constexpr float kCoefficients[] = {0.00967151281f, 0.0555073374f, 0.240222421f, 0.693146978f, 1};
  Reduced reduced[N];
  UQ_UNROLL for (int i = 0; i < N; ++i) reduced[i] = reduce(x[i]), e[i] = splat(0.00132647272f);
  UQ_UNROLL for (const float coefficient : kCoefficients) {
    UQ_UNROLL for (int i = 0; i < N; ++i) e[i] = in_register(fma(e[i], reduced[i].fraction, splat(coefficient)));
  }
  UQ_UNROLL for (int i = 0; i < N; ++i) e[i] *= reduced[i].power;
}

// For x <= 89, or NaN.
UQ_INLINE Vec exp(Vec x) {
  Vec e[1];
  exp_in_range({max(splat(kExpFloor), x)}, e);
  return e[0];
}

// cap * tanh(x / cap). Through expm1, since 1 - exp would lose the small scores' low bits.
UQ_INLINE Vec soft_cap(Vec x, float cap) {
  Bits sign = (Bits)x & 0x80000000u;
  auto [power, f] = reduce(max(splat(kExpFloor), (Vec)((Bits)x ^ sign) * (-2 / cap)));
  Vec p = fma(f, splat(0.000154035127f), splat(0.00133907356f));
  p = fma(p, f, splat(0.00961823749f));
  p = fma(p, f, splat(0.0555035743f));
  p = fma(p, f, splat(0.240226498f));
  p = fma(p, f, splat(0.693147188f));
  Vec expm1 = fma(p * f, power, power - 1);
  return (Vec)((Bits)(expm1 * -cap / (expm1 + 2)) ^ sign);
}

UQ_INLINE float to_float(float x) { return x; }
UQ_INLINE float to_float(BFloat16 x) {
  uint32_t bits = uint32_t(x.bits) << 16;
  return read_as<float>(&bits);
}
template <class T>
UQ_INLINE float to_float(T x) {
  T lanes[kLanes] = {x};
  return load(lanes)[0];
}

// Conversions from float round to nearest even.
UQ_INLINE void assign(float& to, float x) { to = x; }
UQ_INLINE void assign(BFloat16& to, float x) {
  uint32_t bits = read_as<uint32_t>(&x);
  to.bits = x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
UQ_INLINE void assign(Float16& to, float x) {
  uint32_t bits = read_as<uint32_t>(&x), size = bits & 0x7fffffff;
  // Below 2^-14 the result is subnormal: adding 1/2 rounds it into the low bits.
  float shifted = __builtin_fabsf(x) + 0.5f;
  uint32_t subnormal = read_as<uint32_t>(&shifted) - 0x3f000000;
  uint32_t normal = (size - (112u << 23) + 0xfff + (size >> 13 & 1)) >> 13;
  uint32_t special = size > 0x7f800000 ? 0x7e00 : 0x7c00;
  to.bits = (bits >> 16 & 0x8000) | (size < 113u << 23 ? subnormal : size < 143u << 23 ? normal : special);
}

}  // namespace
}  // namespace uq
