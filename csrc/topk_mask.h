// Selection without sorting. Scores become integers in the same order, and the lowest one to keep is found
// a bit at a time, each bit by one vectorised count.
#pragma once

#include "runtime.h"

namespace uq {
namespace {

constexpr int32_t kIneligible = INT32_MIN, kNotANumber = INT32_MIN + 1;

inline int32_t rank_key(float x) {
  const int32_t bits = read_as<int32_t>(&x), size = bits & INT32_MAX;
  return size > 0x7f800000 ? kNotANumber : bits < 0 ? -size : size;
}

inline int64_t count_above(const int32_t* keys, int64_t n, int32_t bound) {
  Ints lanes = {};
  for (int64_t j = 0; j < n; j += kLanes) lanes -= load(keys + j) > bound;
  int64_t count = 0;
  for (int i = 0; i < kLanes; ++i) count += lanes[i];
  return count;
}

template <class T>
void topk_mask(const TopkMask& a) {
  const int64_t rows = a.scores.shape[0], n = a.scores.shape[1];
  const int64_t threads = threads_for(64 * rows * n, a.threads);
  Buffer<int32_t> buffer(threads, n);
  parallel_for(rows, threads, [&](int64_t row, int64_t thread) {
    int32_t* keys = buffer[thread];
    fill(keys + n, buffer.pitch - n, kIneligible);
    for (int64_t j = 0; j < n; ++j) {
      keys[j] = at<const uint8_t>(a.eligible, row, j) ? rank_key(to_float(at<const T>(a.scores, row, j))) : kIneligible;
    }
    const int64_t eligible = count_above(keys, n, kIneligible);
    const int64_t wanted = eligible && a.ratio > 0 ? greatest<int64_t>(1, eligible * a.ratio) : 0;
    // The highest key that `wanted` keys reach.
    int64_t lowest = INT32_MIN;
    for (int64_t bit = int64_t(1) << 31; bit; bit /= 2) {
      if (count_above(keys, n, lowest + bit - 1) >= wanted) lowest += bit;
    }
    int64_t ties = wanted - count_above(keys, n, lowest);
    for (int64_t j = 0; j < n; ++j) {
      at<uint8_t>(a.mask, row, j) = (keys[j] > lowest) | (keys[j] == lowest && ties-- > 0);
    }
  });
}

}  // namespace
}  // namespace uq
