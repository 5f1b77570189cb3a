// What both attention kernels start from: each sequence's visible keys, listed once for all its heads.
// The kernels read only listed keys, so a hidden one costs nothing and what it holds cannot matter.
#pragma once

#include "products.h"

namespace uq {
namespace {

class Problem {
 public:
  const Attention& a;
  const bool paged = a.block_table.data, mass_only = !a.v.data;
  const bool per_head = a.mass.data && a.mass.shape[2];
  const int64_t batch = a.q.shape[0], heads = a.q.shape[1], rows = a.q.shape[2], size = a.q.shape[3];
  const int64_t group = heads / a.k.shape[paged ? 2 : 1];
  const int64_t slots = paged ? a.block_table.shape[1] * a.k.shape[1] : a.k.shape[2];
  int64_t most_keys = 0, all_keys = 0;

  explicit Problem(const Attention& arguments) : a(arguments) {
    parallel_for(batch, threads_for(8 * batch * slots, a.threads), [&](int64_t b, int64_t) { list_keys(b); });
    for (int64_t b = 0; b < batch; ++b) {
      most_keys = greatest(most_keys, count(b));
      all_keys += count(b);
    }
  }

  // Keys are numbered from 0 to count(b) in the list; `slot` leads back to the cache's logical order.
  int64_t count(int64_t b) const { return *count_[b]; }
  const int32_t* slot(int64_t b) const { return slot_[b]; }
  const int32_t* position(int64_t b) const { return a.positions.data ? position_[b] : slot_[b]; }
  Rows keys(int64_t b, int64_t head) const { return listed(a.k, k_offset_[b], b, head); }
  Rows values(int64_t b, int64_t head) const { return listed(a.v, v_offset_[b], b, head); }

  // A row sees key j when j < end and position[j] >= oldest.
  struct Sight {
    int32_t end, oldest;
  };

  UQ_NOINLINE Sight sight(int64_t b, int64_t row) const {
    if (!a.causal) return {int32_t(count(b)), INT32_MIN};
    const int64_t own = length(b) - rows + row;
    int64_t end = 0;
    for (int64_t above = count(b); end < above;) {
      const int64_t middle = (end + above) / 2;
      slot_[b][middle] <= own ? end = middle + 1 : above = middle;
    }
    return {int32_t(end), a.window && own >= 0 ? oldest_seen_from(b, own) : INT32_MIN};
  }

  // The query, scaled, as floats.
  UQ_NOINLINE void read_query(int64_t b, int64_t head, int64_t row, float* to) const {
    widen(address(a.q, a.dtype, b, head, row), a.dtype, a.q.stride[3], size, to);
    const float scale = a.scale;
    for (int64_t d = 0; d < size; ++d) to[d] *= scale;
  }

  UQ_NOINLINE void write_output(int64_t b, int64_t head, int64_t row, const float* from, int64_t step,
                                float factor) const {
    char* to = static_cast<char*>(a.out.data) + ((b * rows + row) * heads + head) * size * size_of(a.dtype);
    if (factor == 0) return void(memset(to, 0, size * size_of(a.dtype)));
    with_type(a.dtype, [=, n = size](auto x) {
      for (int64_t d = 0; d < n; ++d) assign(reinterpret_cast<decltype(x)*>(to)[d], from[d * step] * factor);
    });
  }

  // Writes the lse of a row whose exp(score - top) add up to `sum`; returns what makes them probabilities.
  UQ_NOINLINE float finish_row(int64_t b, int64_t head, int64_t row, float top, float sum) const {
    float factor = 1;
    if (a.sinks.data) {
      const float sink = at<const float>(a.sinks, head), highest = greatest(top, sink);
      factor = __builtin_expf(top - highest);
      sum = sum * factor + __builtin_expf(sink - highest);
      top = highest;
    }
    lse(b, head, row) = top + __builtin_logf(sum);
    return sum == 0 ? 0 : factor / sum;
  }

  float& lse(int64_t b, int64_t head, int64_t row) const { return at<float>(a.lse, b, head, row); }

  // A row's weight in the mass: 0 when it adds nothing.
  float weight(int64_t b, int64_t head, int64_t row) const {
    if (!a.mass.data || (mass_only && __builtin_isinf(lse(b, head, row)))) return 0;
    return a.row_weight.data ? at<const float>(a.row_weight, b, row) : 1;
  }

  // The mass has one line per sequence, or one per head.
  const int64_t mass_lines = per_head ? batch * heads : batch;

  void add_mass(int64_t line, Range span, const float* sums) const {
    const int64_t b = per_head ? line / heads : line, step = a.mass.stride[per_head ? 2 : 1];
    float* mass = &at<float>(a.mass, b, per_head ? line % heads : 0);
    for (int64_t j = 0; j < span.size(); ++j) mass[slot_[b][span.begin + j] * step] += sums[j];
  }

 private:
  Buffer<int64_t> count_{batch, 1}, k_offset_{batch, slots}, v_offset_{batch, slots};
  Buffer<int32_t> slot_{batch, slots}, position_{batch, a.positions.data ? slots : 0};

  int64_t length(int64_t b) const {
    return a.kv_len.data ? least<int64_t>(greatest(at<const int32_t>(a.kv_len, b), 0), slots) : slots;
  }

  int32_t position_of(int64_t b, int64_t slot) const {
    return a.positions.data ? at<const int32_t>(a.positions, b, slot) : slot;
  }

  int32_t oldest_seen_from(int64_t b, int64_t own) const {
    return greatest<int64_t>(INT32_MIN, position_of(b, own) - least(a.window - 1, int64_t(1) << 32));
  }

  Rows listed(const View& x, const int64_t* offsets, int64_t b, int64_t head) const {
    const int64_t kv_head = head / group;
    const char* base = paged ? address(x, a.dtype, 0, 0, kv_head) : address(x, a.dtype, b, kv_head);
    return {base, offsets, 0, a.dtype, x.stride[3], count(b), size};
  }

  void list_keys(int64_t b) {
    const int64_t end = length(b);
    // A row's own key is always in its window; an earlier one stays if the widest window reaches it.
    int32_t oldest = a.window ? INT32_MAX : INT32_MIN;
    for (int64_t own = greatest<int64_t>(0, end - rows); a.window && own < end; ++own) {
      oldest = least(oldest, oldest_seen_from(b, own));
    }
    // A plain cache is one page.
    const int64_t page_size = paged ? a.k.shape[1] : slots;
    const int64_t bytes = size_of(a.dtype);
    const int64_t k_step = a.k.stride[paged ? 1 : 2] * bytes, v_step = a.v.stride[paged ? 1 : 2] * bytes;
    const uint8_t shown = 1, *mask = a.key_mask.data ? &at<const uint8_t>(a.key_mask, b) : &shown;
    const int64_t mask_step = a.key_mask.stride[1];
    const bool windowed = a.window;
    int64_t *k_offset = k_offset_[b], *v_offset = v_offset_[b], n = 0;
    int32_t* slot = slot_[b];
    for (int64_t block = 0, first = 0; first < end; ++block, first += page_size) {
      const int64_t page = paged ? at<const int32_t>(a.block_table, b, block) : 0;
      if (page < 0 || page >= a.k.shape[0]) continue;
      int64_t k_at = page * a.k.stride[0] * bytes, v_at = page * a.v.stride[0] * bytes;
      // Written always and kept sometimes: a branch on a random mask would be mispredicted half the time.
      for (int64_t j = first, last = least(end, first + page_size); j < last; ++j) {
        slot[n] = j, k_offset[n] = k_at, v_offset[n] = v_at;
        k_at += k_step, v_at += v_step;
        n += (mask[j * mask_step] != 0) & (!windowed || position_of(b, j) >= oldest);
      }
    }
    for (int64_t j = 0; a.positions.data && j < n; ++j) position_[b][j] = position_of(b, slot[j]);
    *count_[b] = n;
  }
};

// exp(score - lse), for an lse from anywhere: it may be too low, or NaN beside a hidden key.
UQ_INLINE Vec probability(Vec score, Vec lse) {
  Vec x = score - lse;
  return score == -kInf ? Vec{} : exp(x > 89.0f ? splat(89) : x);
}

}  // namespace
}  // namespace uq
