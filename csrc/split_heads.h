// What lies between a layer's projections and its attention, in one pass: each head is normalised, rotated by its
// position, and written where attention will read it. For keys and values that is the end of the cache.
#pragma once

#include "norm.h"

namespace uq {
namespace {

// Normalises one head if there is a `norm`, and rotates it, in place.
inline void rotate_head(float* x, int64_t size, const View& norm, float eps, const float* cos, const float* sin) {
  if (norm.data) normalise(x, size, static_cast<const float*>(norm.data), nullptr, eps, false);
  const int64_t half = size / 2;
  float *__restrict low = x, *__restrict high = x + half;
  for (int64_t d = 0; d < half; ++d) {
    const float a = low[d], b = high[d];
    low[d] = a * cos[d] - b * sin[d];
    high[d] = b * cos[half + d] + a * sin[half + d];
  }
}

inline void split_heads(const SplitHeads& a) {
  const int64_t heads = a.q.shape[1], length = a.q.shape[2], size = a.q.shape[3];
  const int64_t kv_heads = a.k.shape[1], first_slot = a.k.shape[2] - length, rows = a.projected.shape[0];
  parallel_for(rows, threads_for(rows * a.projected.shape[1], a.threads), [&](int64_t row, int64_t) {
    const int64_t b = row / length, t = row % length, turn = a.cos.shape[0] == 1 ? 0 : b;
    const float *cos = &at<const float>(a.cos, turn, t), *sin = &at<const float>(a.sin, turn, t);
    float* x = &at<float>(a.projected, row);
    auto rotate = [&](const View& norm, float* __restrict to) {
      rotate_head(x, size, norm, a.eps, cos, sin);
      widen(x, 1, size, to);
    };
    for (int64_t h = 0; h < heads; ++h, x += size) rotate(a.q_norm, &at<float>(a.q, b, h, t));
    for (int64_t h = 0; h < kv_heads; ++h, x += size) rotate(a.k_norm, &at<float>(a.k, b, h, first_slot + t));
    for (int64_t h = 0; h < kv_heads; ++h, x += size) widen(x, 1, size, &at<float>(a.v, b, h, first_slot + t));
  });
}

}  // namespace
}  // namespace uq
