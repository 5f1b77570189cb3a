// Attention for a few rows, as in decoding: bound by memory, so each visible key is read once, in place,
// for all the heads of its group. Keys are split between threads and merged by log-sum-exp. The
// probabilities, a few per key, are kept until the merge and then summed into the mass.
#pragma once

#include "attention_problem.h"

namespace uq {
namespace {

class FewRows {
 public:
  explicit FewRows(const Problem& problem) : p(problem) {}

  void run() {
    parallel_for(groups * splits, threads, [&](int64_t task, int64_t thread) {
      attend(task, thread);
      if (splits == 1) merge(task);
    });
    if (splits > 1) {
      parallel_for(groups, threads_for(groups * splits * most_rows * width * 4, threads),
                   [&](int64_t group, int64_t) { merge(group); });
    }
    if (!w.span_count) return;
    parallel_for(w.span_count * p.mass_heads * splits, threads_for(w.scores * p.heads, threads),
                 [&](int64_t task, int64_t thread) {
                   const int64_t line = task / splits;
                   sum_mass(w.spans[line / p.mass_heads], line % p.mass_heads, task % splits, thread);
                 });
  }

 private:
  const Problem& p;
  const Attention& a = p.a;
  const Workload& w = p.few;
  // A group is the query heads of one segment that share a head of keys, and a task is one split of a group's
  // keys. In a segment of Q rows, the task's row r is row r % Q of the group's head r / Q.
  const int64_t most_rows = p.group * w.most_rows, kv_heads = p.heads / p.group, groups = w.count * kv_heads;
  const int64_t width = round_up(p.size, kLanes);
  const int64_t threads = threads_for(2 * (w.scores * p.group + 2 * w.all_keys) * kv_heads * width, a.threads);
  const int64_t splits = parts_for(groups, threads, 1, w.most_keys / 64);
  // `dot_rows` may write three scores too many, and a segment's own keys start at any column.
  const int64_t longest = round_up(ceil_div(w.most_keys, splits) + (p.packed ? 3 : 0), kLanes);
  // Packed segments often share a prefix. Taking them head by head keeps that head's keys in the processor's cache.
  const int64_t segment_step = p.packed ? 1 : kv_heads, head_step = p.packed ? w.count : 1;

  const Segment& segment_of(int64_t group) const { return w.segments[group / segment_step % w.count]; }
  int64_t first_head_of(int64_t group) const { return group / head_step % kv_heads * p.group; }

  struct alignas(16) Partial {
    float top, sum;
    float factor;  // from the split's stored exponentials to mass
  };
  Buffer<Partial> partial{groups * splits, most_rows};
  Buffer<float> output{groups * splits, most_rows * width};
  Buffer<float> scores{(w.span_count ? groups * splits : threads) * most_rows, longest};
  Buffer<float> queries{threads, most_rows * width}, stage{threads, kMixBlock * width};
  Buffer<float> sums{threads, w.span_count ? longest : 0};

  void attend(int64_t task, int64_t thread) {
    const Segment& segment = segment_of(task / splits);
    const int64_t head = first_head_of(task / splits), n = segment.rows, rows = p.group * n;
    const Range share = part_of(segment.count, splits, task % splits);
    const int64_t padded = round_up(share.size(), kLanes);
    const Listed keys = p.keys(segment, head), values = p.values(segment, head);
    keys.cached.prefetch({share.begin, share.begin + 8});
    fill(queries[thread], rows * width, 0.0f);
    for (int64_t r = 0; r < rows; ++r) p.read_query(segment, head + r / n, r % n, queries[thread] + r * width);
    float* all_scores = scores[(w.span_count ? task : thread) * most_rows];
    keys.each(share, [&](const Rows& from, Range range, int64_t column) {
      dot_rows(queries[thread], rows, from, range, all_scores + column, scores.pitch, stage[thread]);
    });
    if (!p.mass_only) values.cached.prefetch({share.begin, share.begin + 8});

    for (int64_t r = 0; r < rows; ++r) {
      float* s = all_scores + r * scores.pitch;
      for (int64_t j = 0; a.softcap && j < padded; j += kLanes) store(s + j, soft_cap(load(s + j), a.softcap));
      fill(s + share.size(), padded - share.size(), -kInf);
      if (n > 1 && a.causal) hide(segment, r % n, share, s);
      if (p.mass_only) {
        const Vec lse = splat(p.lse(segment, head + r / n, r % n));
        for (int64_t j = 0; j < padded; j += kLanes) store(s + j, probability(load(s + j), lse));
      } else {
        partial[task][r] = exponentiate(s, padded);
      }
    }
    if (p.mass_only) return;
    fill(output[task], rows * width, 0.0f);
    values.each(share, [&](const Rows& from, Range range, int64_t column) {
      mix_rows(all_scores + column, scores.pitch, rows, from, range, output[task], stage[thread]);
    });
  }

  void hide(const Segment& segment, int64_t row, Range share, float* s) const {
    const auto [end, oldest] = p.sight(segment, row);
    for (int64_t j = a.window ? share.begin : greatest<int64_t>(end, share.begin); j < share.end; ++j) {
      if (j >= end || segment.position[j] < oldest) s[j - share.begin] = -kInf;
    }
  }

  static Partial exponentiate(float* s, int64_t n) {
    Vec tops = splat(kLowest), sum = {};
    for (int64_t j = 0; j < n; j += kLanes) tops = max(load(s + j), tops);
    const float top = lane_max(tops);
    for (int64_t j = 0; j < n; j += kLanes) {
      const Vec e = exp(load(s + j) - top);
      store(s + j, e);
      sum += e;
    }
    return {top, lane_sum(sum), 1};
  }

  UQ_NOINLINE void merge(int64_t group) {
    const Segment& segment = segment_of(group);
    const int64_t first = group * splits, last = first + splits, first_head = first_head_of(group);
    for (int64_t r = 0; r < p.group * segment.rows; ++r) {
      const int64_t head = first_head + r / segment.rows, row = r % segment.rows;
      const float weight = p.weight(segment, head, row);
      if (p.mass_only) {
        for (int64_t task = first; task < last; ++task) partial[task][r].factor = weight;
        continue;
      }
      float top = kLowest, sum = 0, *total = output[first] + r * width;
      for (int64_t task = first; task < last; ++task) top = greatest(top, partial[task][r].top);
      for (int64_t task = first; task < last; ++task) {
        Partial& part = partial[task][r];
        if (part.top != top) part.factor = __builtin_expf(part.top - top);
        sum += part.sum * part.factor;
        const float* from = output[task] + r * width;
        for (int64_t d = 0; d < width; d += kLanes) {
          store(total + d, fma(load(from + d), splat(part.factor), task == first ? Vec{} : load(total + d)));
        }
      }
      const float factor = p.finish_row(segment, head, row, top, sum);
      p.write_output(segment, head, row, total, 1, factor);
      for (int64_t task = first; task < last; ++task) {
        partial[task][r].factor = weight == 0 ? 0 : partial[task][r].factor * factor * weight;
      }
    }
  }

  void sum_mass(const Span& span, int64_t mass_head, int64_t split, int64_t thread) {
    const Segment& segment = *span.segment;
    const Range heads = p.per_head ? Range{mass_head, mass_head + 1} : Range{0, p.heads};
    Range share = part_of(segment.count, splits, split);
    share.end = least(share.end, segment.cached);
    float* total = sums[thread];
    fill(total, longest, 0.0f);
    for (int64_t head = heads.begin; head < heads.end; ++head) {
      const int64_t task = ((&segment - w.segments) * segment_step + head / p.group * head_step) * splits + split;
      for (int64_t row = span.rows.begin; row < span.rows.end; ++row) {
        const int64_t r = head % p.group * segment.rows + row;
        const float factor = partial[task][r].factor, *e = scores[task * most_rows + r];
        for (int64_t j = 0; factor != 0 && j < share.size(); j += kLanes) {
          store(total + j, fma(load(e + j), splat(factor), load(total + j)));
        }
      }
    }
    p.add_mass(span, mass_head, share, total);
  }
};

}  // namespace
}  // namespace uq
