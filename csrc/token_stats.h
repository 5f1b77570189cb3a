// Entropy from one read of the logits. A chunk that fits the first-level cache is scanned for its maximum
// and then exponentiated, while the next one is prefetched; chunks, and threads' shares of a row, merge
// as in an online softmax.
#pragma once

#include "runtime.h"

namespace uq {
namespace {

// No logit is below `lowest` or above `highest`. If `known`, `highest` is finite and is one of them.
struct Bounds {
  float lowest, highest;
  bool known;
};

// Read as signed integers, the largest of some 16-bit floats is the highest that is not negative. Read as
// unsigned ones, it is the lowest that is.
template <class T>
UQ_INLINE Bounds bounds_of(const T* x, int64_t n) {
  constexpr int kWidth = kLanes >= 8 ? 16 : 8;
  using Signed = int16_t __attribute__((vector_size(2 * kWidth)));
  using Unsigned = uint16_t __attribute__((vector_size(2 * kWidth)));
  Signed highs[2] = {Signed{} - 1, Signed{} - 1};
  Unsigned lows[2] = {};
  for (int64_t j = 0; j < n; j += 2 * kWidth) {
    UQ_UNROLL for (int i = 0; i < 2; ++i) {
      const Signed bits = read_as<Signed>(x + j + i * kWidth);
      highs[i] = bits > highs[i] ? bits : highs[i];
      lows[i] = (Unsigned)bits > lows[i] ? (Unsigned)bits : lows[i];
    }
  }
  highs[0] = highs[1] > highs[0] ? highs[1] : highs[0];
  lows[0] = lows[1] > lows[0] ? lows[1] : lows[0];
  int16_t high = -1;
  uint16_t low = 0x8000;
  for (int i = 0; i < kWidth; ++i) high = greatest<int16_t>(high, highs[0][i]), low = greatest<uint16_t>(low, lows[0][i]);
  const float highest = high < 0 ? 0 : to_float(T{uint16_t(high)});
  return {to_float(T{low}), highest, high >= 0 && highest < kInf};
}

// With e = exp(x - top): sum of e, and moment, the sum of e * (x - top).
struct Softmax {
  double top = kLowest, sum = 0, moment = 0;

  void raise_to(double higher) {
    if (!(higher > top)) return;
    const double shift = greatest(top - higher, -1000.0), decay = __builtin_exp(shift);
    moment = decay * (moment + shift * sum);
    sum *= decay;
    top = higher;
  }

  void merge(Softmax other) {
    raise_to(other.top);
    other.raise_to(top);
    sum += other.sum, moment += other.moment;
  }

  static constexpr int64_t kStep = 4 * kLanes;

  // Adds n logits, a multiple of kStep, and prefetches as many from `next`.
  template <class T>
  UQ_NOINLINE void add(const T* x, int64_t n, const T* next) {
    if constexpr (sizeof(T) == 2) {
      // With half the bytes to read, arithmetic is the limit. So the bounds are found without widening, and if they
      // show that no logit is near the floor of exp, nothing is clamped.
      const Bounds bounds = bounds_of(x, n);
      if (bounds.known || (top >= 0 && bounds.highest == 0)) {
        raise_to(bounds.highest);
        if (bounds.lowest - top > kExpFloor + 1) return exponentiate<false>(x, n, next);
      }
    }
    Vec tops[4] = {splat(top), splat(top), splat(top), splat(top)};
    for (int64_t j = 0; j < n; j += kStep) {
      UQ_UNROLL for (int i = 0; i < 4; ++i) tops[i] = max(load(x + j + i * kLanes), tops[i]);
    }
    raise_to(lane_max(max(max(tops[0], tops[1]), max(tops[2], tops[3]))));
    exponentiate<true>(x, n, next);
  }

  template <bool Clamp, class T>
  UQ_INLINE void exponentiate(const T* x, int64_t n, const T* next) {
    const Vec shift = splat(top);
    Vec sums = {}, moments[2] = {};
    for (int64_t j = 0; j < n; j += kStep) {
      UQ_UNROLL for (int i = 0; i < kStep; i += kCacheLine / sizeof(T)) __builtin_prefetch(next + j + i);
      Vec shifted[4], e[4];
      UQ_UNROLL for (int i = 0; i < 4; ++i) {
        shifted[i] = load(x + j + i * kLanes) - shift;
        // The floor also keeps a logit of -inf from making 0 * -inf.
        if constexpr (Clamp) shifted[i] = max(splat(kExpFloor), shifted[i]);
      }
      exp_in_range(shifted, e);
      sums += (e[0] + e[1]) + (e[2] + e[3]);
      UQ_UNROLL for (int i = 0; i < 4; ++i) moments[i % 2] = fma(e[i], shifted[i], moments[i % 2]);
    }
    sum += lane_sum(sums), moment += lane_sum(moments[0] + moments[1]);
  }

  // The same for any n, where x has room to be padded.
  void add_padding(float* x, int64_t n) {
    fill(x + n, round_up(n, kStep) - n, -kInf);
    add(x, round_up(n, kStep), x);
  }

  template <class Arguments>
  void write(const Arguments& a, int64_t row, float target_logit) const {
    const double log_sum = __builtin_log(sum);
    at<float>(a.entropy, row) = log_sum - moment / sum;
    at<float>(a.logprob, row) = target_logit - top - log_sum;
    at<float>(a.logsumexp, row) = top == kInf ? top : top + log_sum;
  }
};

// -1 where there is none, or it is outside the vocabulary.
inline int64_t target_of(const View& targets, int64_t row, int64_t vocabulary) {
  const int64_t target = targets.data ? at<const int64_t>(targets, row) : -1;
  return target >= 0 && target < vocabulary ? target : -1;
}

template <class T>
Softmax softmax_of(const T* x, int64_t step, int64_t n) {
  constexpr int64_t kChunk = 4096;
  Softmax softmax;
  int64_t j = 0;
  for (int64_t size; step == 1 && (size = least(kChunk, (n - j) / Softmax::kStep * Softmax::kStep)); j += size) {
    softmax.add(x + j, size, x + j + size);
  }
  for (float stage[kChunk]; j < n; j += kChunk) {
    widen(x + j * step, step, least(kChunk, n - j), stage);
    softmax.add_padding(stage, least(kChunk, n - j));
  }
  return softmax;
}

template <class T>
void token_stats(const TokenStats& a) {
  const int64_t rows = a.logits.shape[0], vocabulary = a.logits.shape[1];
  const int64_t threads = threads_for(4 * rows * vocabulary, a.threads);
  const int64_t splits = parts_for(rows, threads, 1, vocabulary / 4096);
  Buffer<Softmax> parts(1, rows * splits);
  parallel_for(rows * splits, threads, [&](int64_t task, int64_t) {
    const Range span = part_of(vocabulary, splits, task % splits);
    parts[0][task] = softmax_of(&at<const T>(a.logits, task / splits, span.begin), a.logits.stride[1], span.size());
  });
  for (int64_t row = 0; row < rows; ++row) {
    Softmax whole = parts[0][row * splits];
    for (int64_t split = 1; split < splits; ++split) whole.merge(parts[0][row * splits + split]);
    const int64_t target = target_of(a.targets, row, vocabulary);
    whole.write(a, row, target < 0 ? kNaN : to_float(at<const T>(a.logits, row, target)));
  }
}

}  // namespace
}  // namespace uq
