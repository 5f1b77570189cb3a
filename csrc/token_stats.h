// Entropy from one read of the logits. A chunk that fits the first-level cache is scanned for its maximum
// and then exponentiated, while the next one is prefetched; chunks, and threads' shares of a row, merge
// as in an online softmax.
#pragma once

#include "runtime.h"

namespace uq {
namespace {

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
    Vec tops[4] = {splat(top), splat(top), splat(top), splat(top)};
    for (int64_t j = 0; j < n; j += kStep) {
      UQ_UNROLL for (int i = 0; i < 4; ++i) tops[i] = max(load(x + j + i * kLanes), tops[i]);
    }
    raise_to(lane_max(max(max(tops[0], tops[1]), max(tops[2], tops[3]))));
    const Vec shift = splat(top);
    Vec sums[2] = {}, moments[2] = {};
    for (int64_t j = 0; j < n; j += kStep) {
      UQ_UNROLL for (int i = 0; i < kStep; i += kCacheLine / sizeof(T)) __builtin_prefetch(next + j + i);
      UQ_UNROLL for (int i = 0; i < 4; ++i) {
        // The floor also keeps a logit of -inf from making 0 * -inf.
        const Vec shifted = max(splat(kExpFloor), load(x + j + i * kLanes) - shift), e = exp_in_range(shifted);
        sums[i % 2] += e;
        moments[i % 2] = fma(e, shifted, moments[i % 2]);
      }
    }
    sum += lane_sum(sums[0] + sums[1]), moment += lane_sum(moments[0] + moments[1]);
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
  constexpr int64_t kChunk = 1024;
  Softmax softmax;
  int64_t j = 0;
  for (; step == 1 && j + kChunk <= n; j += kChunk) softmax.add(x + j, kChunk, x + j + kChunk);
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
