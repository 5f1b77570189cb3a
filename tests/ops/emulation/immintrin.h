// Stands in for the compiler's header, so that the AVX-512 kernels run on any CPU through SIMDe.
#pragma once

#define SIMDE_NO_NATIVE
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#include <simde/x86/f16c.h>

// Two that SIMDe 0.7 lacks, each from its 256-bit half.
#ifndef _mm512_cvtph_ps
inline __m512 _mm512_cvtph_ps(__m256i x) {
  union {
    __m256 halves[2];
    __m512 whole;
  } y = {{_mm256_cvtph_ps(_mm256_castsi256_si128(x)), _mm256_cvtph_ps(_mm256_extracti128_si256(x, 1))}};
  return y.whole;
}
#endif
#ifndef _mm512_cvtepu16_epi32
inline __m512i _mm512_cvtepu16_epi32(__m256i x) {
  union {
    __m256i halves[2];
    __m512i whole;
  } y = {{_mm256_cvtepu16_epi32(_mm256_castsi256_si128(x)), _mm256_cvtepu16_epi32(_mm256_extracti128_si256(x, 1))}};
  return y.whole;
}
#endif
