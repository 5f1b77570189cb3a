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
      parallel_for(groups, threads_for(groups * splits * rows * width * 4, threads),
                   [&](int64_t group, int64_t) { merge(group); });
    }
    if (a.mass.data) {
      parallel_for(p.mass_lines * splits, threads_for(p.all_keys * p.heads * p.rows, threads),
                   [&](int64_t task, int64_t thread) { sum_mass(task / splits, task % splits, thread); });
    }
  }

 private:
  const Problem& p;
  const Attention& a = p.a;
  // A task is one split of one group's keys. Its row r is row r % Q of the group's head r / Q.
  const int64_t rows = p.group * p.rows, kv_heads = p.heads / p.group, groups = p.batch * kv_heads;
  const int64_t width = round_up(p.size, kLanes);
  const int64_t threads = threads_for(2 * p.all_keys * kv_heads * (rows + 2) * width, a.threads);
  const int64_t splits = parts_for(groups, threads, 1, p.most_keys / 64);
  const int64_t longest = round_up(ceil_div(p.most_keys, splits), kLanes);

  struct alignas(16) Partial {
    float top, sum;
    float factor;  // from the split's stored exponentials to mass
  };
  Buffer<Partial> partial{groups * splits, rows};
  Buffer<float> output{groups * splits, rows* width};
  Buffer<float> scores{(a.mass.data ? groups * splits : threads) * rows, longest};
  Buffer<float> queries{threads, rows*width}, stage{threads, kMixBlock*width};
  Buffer<float> sums{threads, a.mass.data ? longest : 0};

  void attend(int64_t task, int64_t thread) {
    const int64_t b = task / splits / kv_heads, head = task / splits % kv_heads * p.group;
    const Range span = part_of(p.count(b), splits, task % splits);
    const int64_t padded = round_up(span.size(), kLanes);
    const Rows keys = p.keys(b, head);
    keys.prefetch({span.begin, span.begin + 8});
    fill(queries[thread], rows * width, 0.0f);
    for (int64_t r = 0; r < rows; ++r) p.read_query(b, head + r / p.rows, r % p.rows, queries[thread] + r * width);
    float* all_scores = scores[(a.mass.data ? task : thread) * rows];
    dot_rows(queries[thread], rows, keys, span, all_scores, scores.pitch, stage[thread]);
    if (!p.mass_only) p.values(b, head).prefetch({span.begin, span.begin + 8});

    for (int64_t r = 0; r < rows; ++r) {
      float* s = all_scores + r * scores.pitch;
      for (int64_t j = 0; a.softcap && j < padded; j += kLanes) store(s + j, soft_cap(load(s + j), a.softcap));
      fill(s + span.size(), padded - span.size(), -kInf);
      if (p.rows > 1 && a.causal) hide(b, r % p.rows, span, s);
      if (p.mass_only) {
        const Vec lse = splat(p.lse(b, head + r / p.rows, r % p.rows));
        for (int64_t j = 0; j < padded; j += kLanes) store(s + j, probability(load(s + j), lse));
      } else {
        partial[task][r] = exponentiate(s, padded);
      }
    }
    if (p.mass_only) return;
    fill(output[task], rows * width, 0.0f);
    mix_rows(all_scores, scores.pitch, rows, p.values(b, head), span, output[task], stage[thread]);
  }

  void hide(int64_t b, int64_t row, Range span, float* s) const {
    const auto [end, oldest] = p.sight(b, row);
    for (int64_t j = a.window ? span.begin : greatest<int64_t>(end, span.begin); j < span.end; ++j) {
      if (j >= end || p.position(b)[j] < oldest) s[j - span.begin] = -kInf;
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
    const int64_t b = group / kv_heads, first = group * splits, last = first + splits;
    for (int64_t r = 0; r < rows; ++r) {
      const int64_t head = group % kv_heads * p.group + r / p.rows, row = r % p.rows;
      const float weight = p.weight(b, head, row);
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
      const float factor = p.finish_row(b, head, row, top, sum);
      p.write_output(b, head, row, total, 1, factor);
      for (int64_t task = first; task < last; ++task) {
        partial[task][r].factor = weight == 0 ? 0 : partial[task][r].factor * factor * weight;
      }
    }
  }

  void sum_mass(int64_t line, int64_t split, int64_t thread) {
    const int64_t b = p.per_head ? line / p.heads : line;
    const Range heads = p.per_head ? Range{line % p.heads, line % p.heads + 1} : Range{0, p.heads};
    const Range span = part_of(p.count(b), splits, split);
    float* total = sums[thread];
    fill(total, longest, 0.0f);
    for (int64_t i = heads.begin * p.rows; i < heads.end * p.rows; ++i) {
      const int64_t task = (b * kv_heads + i / rows) * splits + split;
      const float factor = partial[task][i % rows].factor, *e = scores[task * rows + i % rows];
      for (int64_t j = 0; factor != 0 && j < span.size(); j += kLanes) {
        store(total + j, fma(load(e + j), splat(factor), load(total + j)));
      }
    }
    p.add_mass(line, span, total);
  }
};

}  // namespace
}  // namespace uq
