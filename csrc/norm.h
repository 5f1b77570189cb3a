// RMSNorm and LayerNorm of one row of floats, in place.
#pragma once

#include "runtime.h"

namespace uq {
namespace {

// The sum of term(x[i]) over i < n.
template <class Term>
UQ_INLINE float sum_of(const float* x, int64_t n, Term term) {
  Vec sums[2] = {};
  int64_t i = 0;
  for (; i + 2 * kLanes <= n; i += 2 * kLanes) {
    sums[0] += term(load(x + i));
    sums[1] += term(load(x + i + kLanes));
  }
  float sum = lane_sum(sums[0] + sums[1]);
  for (; i < n; ++i) sum += term(x[i]);
  return sum;
}

// `centre` subtracts the mean first, which makes it LayerNorm. `bias` may be null.
UQ_NOINLINE void normalise(float* x, int64_t n, const float* weight, const float* bias, float eps, bool centre) {
  const float mean = centre ? sum_of(x, n, [](auto v) { return v; }) / n : 0;
  const float scale = 1 / __builtin_sqrtf(sum_of(x, n, [&](auto v) { return (v - mean) * (v - mean); }) / n + eps);
  for (int64_t i = 0; i < n; ++i) x[i] = (x[i] - mean) * scale * weight[i];
  for (int64_t i = 0; bias && i < n; ++i) x[i] += bias[i];
}

}  // namespace
}  // namespace uq
