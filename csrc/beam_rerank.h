// One walk along each beam, which stops only at the tokens inside spans.
#pragma once

#include "runtime.h"

namespace uq {
namespace {

template <class T>
float lowest_span(const BeamRerank& a, int64_t b, int64_t beam) {
  const int64_t length = a.confidence.shape[2];
  auto span_at = [&](int64_t t) { return at<const int32_t>(a.span_ids, b, beam, t); };
  float lowest = kInf;
  for (int64_t begin = 0, end; begin < length; begin = end) {
    end = begin + 1;
    if (span_at(begin) < 0) continue;
    // The least of the spans' minima is the least of their tokens: each can stand as a span of its own.
    while (a.mean && end < length && span_at(end) == span_at(begin)) ++end;
    float sum = 0;
    for (int64_t t = begin; t < end; ++t) sum += to_float(at<const T>(a.confidence, b, beam, t));
    if (sum != sum) return kNaN;
    lowest = least(lowest, sum / (end - begin));
  }
  return lowest;
}

template <class T>
void beam_rerank(const BeamRerank& a) {
  const int64_t batch = a.confidence.shape[0], beams = a.confidence.shape[1];
  parallel_for(batch, threads_for(16 * batch * beams * a.confidence.shape[2], a.threads), [&](int64_t b, int64_t) {
    int64_t chosen = -1;
    for (int64_t beam = 0; beam < beams; ++beam) {
      const float confidence = at<float>(a.beam_confidence, b, beam) = lowest_span<T>(a, b, beam);
      const bool valid = !a.valid.data || at<const uint8_t>(a.valid, b, beam);
      if (chosen < 0 && valid && confidence >= float(a.threshold)) chosen = beam;
    }
    at<int64_t>(a.index, b) = greatest<int64_t>(chosen, 0);
    at<uint8_t>(a.accepted, b) = chosen >= 0;
  });
}

}  // namespace
}  // namespace uq
