// What both attention kernels start from. A call is cut into segments: runs of rows that share one list of
// visible keys. In `attention` each sequence is a segment. In `packed_attention` the caller cuts them, and each
// list goes on from the cached keys to the segment's own. A list is made once for all heads, and the kernels
// read only listed keys, so a hidden key costs nothing and what it holds cannot matter.
#pragma once

#include "products.h"

namespace uq {
namespace {

struct Span;

struct Segment {
  int64_t index, sequence;     // its place among the call's segments, and the cached sequence that it reads
  int64_t first_row, rows;     // counted over the whole output
  int64_t length, first_slot;  // how many cached slots it may see, and the slot of its first row
  int64_t cached, count;       // listed keys: the first `cached` of the `count` lie in the cache
  int64_t *k_offset, *v_offset;
  int32_t *slot, *position;  // of each listed key. A packed segment's own keys take the slots from `length` on
  Span* spans;
  int64_t span_count;
};

// Rows of one segment whose probabilities are added to one line of the mass.
struct Span {
  const Segment* segment;
  int64_t line;
  Range rows;
};

// The segments that go to one kernel, with their spans.
struct Workload {
  const Segment* segments;
  const Span* spans;
  int64_t count = 0, span_count = 0, most_rows = 0, most_keys = 0, all_keys = 0;
  int64_t scores = 0;  // rows times keys, for one head
};

// One head's listed keys, or values.
struct Listed {
  Rows cached, own;

  // Calls body(rows, range of those rows, offset into `span`) for each of the two that `span` reaches.
  template <class Body>
  UQ_INLINE void each(Range span, Body body) const {
    const int64_t edge = least(greatest(cached.count, span.begin), span.end);
    if (span.begin < edge) body(cached, Range{span.begin, edge}, int64_t(0));
    if (edge < span.end) body(own, Range{edge - cached.count, span.end - cached.count}, edge - span.begin);
  }
};

class Problem {
 public:
  const Attention& a;
  const bool paged = a.block_table.data, packed = a.row_starts.data, mass_only = !a.out.data;
  const bool per_head = a.mass.data && a.mass.shape[2];
  const int64_t heads = a.q.shape[1], size = a.q.shape[packed ? 2 : 3];
  const int64_t group = heads / a.k.shape[paged ? 2 : 1], mass_heads = per_head ? heads : 1;
  Workload few, many;

  explicit Problem(const Attention& arguments) : a(arguments) {
    for (int64_t i = 0, first = 0; i < few.count + many.count; ++i) {
      Segment& s = segments_[0][i];
      s.k_offset = offsets_[0] + first, s.v_offset = offsets_[1] + first;
      s.slot = places_[0] + first, s.position = a.positions.data ? places_[1] + first : s.slot;
      first += capacity(s);
    }
    parallel_for(few.count + many.count, threads_for(8 * capacity_, a.threads),
                 [&](int64_t i, int64_t) { list_keys(segments_[0][i]); });
    if (a.mass.data) sort_spans();
    measure(few, segments_[0], spans_[0]);
    measure(many, segments_[0] + few.count, spans_[0] + few.span_count);
  }

  Listed keys(const Segment& s, int64_t head) const { return listed(a.k, a.own_k, s.k_offset, s, head); }
  Listed values(const Segment& s, int64_t head) const { return listed(a.v, a.own_v, s.v_offset, s, head); }

  // A row sees listed key j when j < end and position[j] >= oldest.
  struct Sight {
    int32_t end, oldest;
  };

  UQ_NOINLINE Sight sight(const Segment& s, int64_t row) const {
    if (!a.causal) return {int32_t(s.count), INT32_MIN};
    const int64_t own = s.first_slot + row;
    int64_t end = 0;
    for (int64_t above = s.count; end < above;) {
      const int64_t middle = (end + above) / 2;
      s.slot[middle] <= own ? end = middle + 1 : above = middle;
    }
    return {int32_t(end), a.window && own >= 0 ? oldest_seen_from(s, own) : INT32_MIN};
  }

  // The query, scaled, as floats.
  UQ_NOINLINE void read_query(const Segment& s, int64_t head, int64_t row, float* to) const {
    const char* from =
        packed ? address(a.q, a.dtype, s.first_row + row, head) : address(a.q, a.dtype, s.index, head, row);
    widen(from, a.dtype, a.q.stride[packed ? 2 : 3], size, to);
    const float scale = a.scale;
    for (int64_t d = 0; d < size; ++d) to[d] *= scale;
  }

  UQ_NOINLINE void write_output(const Segment& s, int64_t head, int64_t row, const float* from, int64_t step,
                                float factor) const {
    char* to = static_cast<char*>(a.out.data) + ((s.first_row + row) * heads + head) * size * size_of(a.dtype);
    if (factor == 0) return void(memset(to, 0, size * size_of(a.dtype)));
    with_type(a.dtype, [=, n = size](auto x) {
      for (int64_t d = 0; d < n; ++d) assign(reinterpret_cast<decltype(x)*>(to)[d], from[d * step] * factor);
    });
  }

  // Writes the lse of a row whose exp(score - top) add up to `sum`; returns what makes them probabilities.
  UQ_NOINLINE float finish_row(const Segment& s, int64_t head, int64_t row, float top, float sum) const {
    float factor = 1;
    if (a.sinks.data) {
      const float sink = at<const float>(a.sinks, head), highest = greatest(top, sink);
      factor = __builtin_expf(top - highest);
      sum = sum * factor + __builtin_expf(sink - highest);
      top = highest;
    }
    lse(s, head, row) = top + __builtin_logf(sum);
    return sum == 0 ? 0 : factor / sum;
  }

  // Packed rows before the first segment or after the last see no key.
  void finish_stray_rows() const {
    const Segment whole = {};
    const Range strays[] = {{0, covered_.begin}, {covered_.end, a.q.shape[0]}};
    for (const Range& rows : strays) {
      for (int64_t i = rows.begin * heads; packed && i < rows.end * heads; ++i) {
        finish_row(whole, i % heads, i / heads, kLowest, 0);
        write_output(whole, i % heads, i / heads, nullptr, 0, 0);
      }
    }
  }

  float& lse(const Segment& s, int64_t head, int64_t row) const {
    return packed ? at<float>(a.lse, s.first_row + row, head) : at<float>(a.lse, s.index, head, row);
  }

  // A row's weight in the mass: 0 when it adds nothing.
  float weight(const Segment& s, int64_t head, int64_t row) const {
    if (!s.span_count || (mass_only && __builtin_isinf(lse(s, head, row)))) return 0;
    return a.row_weight.data ? at<const float>(a.row_weight, s.index, row) : 1;
  }

  // Adds `sums`, one for each of the listed `keys`, to the span's line. `head` counts up to `mass_heads`.
  void add_mass(const Span& span, int64_t head, Range keys, const float* sums) const {
    const int64_t step = a.mass.stride[per_head ? 2 : 1];
    const int32_t* slot = span.segment->slot + keys.begin;
    float* mass = &at<float>(a.mass, span.line, head);
    for (int64_t j = 0; j < keys.size(); ++j) mass[slot[j] * step] += sums[j];
  }

 private:
  const int64_t slots_ = paged ? a.block_table.shape[1] * a.k.shape[1] : a.k.shape[2];
  const int64_t given_ = packed ? a.sequence.shape[0] : a.q.shape[0];
  Range covered_ = {};  // the rows that are in some segment
  Buffer<Segment> segments_{1, given_};
  const int64_t capacity_ = cut_segments();
  Buffer<int64_t> offsets_{2, capacity_};
  Buffer<int32_t> places_{a.positions.data ? 2 : 1, capacity_};
  Buffer<Span> spans_{1, a.mass.shape[0]};

  static int64_t clamped(int64_t x, int64_t low, int64_t high) { return least(greatest(x, low), high); }

  int64_t capacity(const Segment& s) const { return s.length + (packed ? s.rows : 0); }

  // Fills `segments_`, those of few rows first, and returns how many keys they could list in all. Empty
  // segments are left out. None starts before the last one's end, so each row has a single writer.
  int64_t cut_segments() {
    auto start = [&](int64_t i, int64_t earliest) {
      return packed ? clamped(at<const int32_t>(a.row_starts, i), earliest, a.q.shape[0]) : i * a.q.shape[2];
    };
    Segment* next = segments_[0];
    int64_t keys = 0;
    Workload* const workloads[] = {&few, &many};
    for (Workload* workload : workloads) {
      covered_.begin = covered_.end = start(0, 0);
      for (int64_t i = 0; i < given_; ++i) {
        Segment s = {};
        s.index = i, s.sequence = packed ? at<const int32_t>(a.sequence, i) : i;
        s.first_row = covered_.end, covered_.end = start(i + 1, s.first_row);
        s.rows = covered_.end - s.first_row;
        if (!s.rows || workload != (group * s.rows <= kFewRows ? &few : &many)) continue;
        s.length = a.kv_len.data ? clamped(at<const int32_t>(a.kv_len, i), 0, slots_) : slots_;
        s.first_slot = packed ? s.length : s.length - s.rows;
        keys += capacity(s);
        *next++ = s;
        ++workload->count;
      }
    }
    return keys;
  }

  // Fills `spans_` in the order of `segments_`, by a counting sort. Empty spans are left out.
  void sort_spans() {
    Segment *const first = segments_[0], *const last = first + few.count + many.count;
    if (!a.mass_rows.data) {
      for (Segment* s = first; s < last; ++s) {
        s->spans = spans_[0] + (s - first), s->span_count = 1;
        *s->spans = {s, s->index, {0, s->rows}};
      }
      return;
    }
    Buffer<Segment*> owner(1, covered_.end);
    for (Segment* s = first; s < last; ++s) fill(owner[0] + s->first_row, s->rows, s);
    auto each_span = [&](auto body) {
      for (int64_t line = 0; line < a.mass.shape[0]; ++line) {
        const int64_t begin = greatest(at<const int32_t>(a.mass_rows, line, 0), 0);
        const int64_t end = least<int64_t>(at<const int32_t>(a.mass_rows, line, 1), covered_.end);
        if (begin < covered_.begin || begin >= end) continue;
        Segment& s = *owner[0][begin];
        body(s, Span{&s, line, {begin - s.first_row, least(end - s.first_row, s.rows)}});
      }
    };
    each_span([](Segment& s, const Span&) { ++s.span_count; });
    Span* next = spans_[0];
    for (Segment* s = first; s < last; ++s) s->spans = next, next += s->span_count, s->span_count = 0;
    each_span([](Segment& s, const Span& span) { s.spans[s.span_count++] = span; });
  }

  static void measure(Workload& w, const Segment* segments, const Span* spans) {
    w.segments = segments, w.spans = spans;
    for (const Segment* s = segments; s < segments + w.count; ++s) {
      w.most_rows = greatest(w.most_rows, s->rows), w.most_keys = greatest(w.most_keys, s->count);
      w.span_count += s->span_count, w.all_keys += s->count, w.scores += s->rows * s->count;
    }
  }

  int32_t position_of(const Segment& s, int64_t slot) const {
    if (!a.positions.data || (packed && slot < s.length)) return slot;
    return packed ? at<const int32_t>(a.positions, s.first_row + slot - s.length)
                  : at<const int32_t>(a.positions, s.index, slot);
  }

  int32_t oldest_seen_from(const Segment& s, int64_t own) const {
    return greatest<int64_t>(INT32_MIN, position_of(s, own) - least(a.window - 1, int64_t(1) << 32));
  }

  Listed listed(const View& cache, const View& own, const int64_t* offsets, const Segment& s, int64_t head) const {
    const int64_t kv_head = head / group;
    const char* base = paged ? address(cache, a.cache_dtype, 0, 0, kv_head) : address(cache, a.cache_dtype, 0, kv_head);
    return {
        {base, offsets, 0, a.cache_dtype, cache.stride[3], s.cached, size},
        {address(own, a.dtype, 0, kv_head), offsets + s.cached, 0, a.dtype, own.stride[2], s.count - s.cached, size}};
  }

  void list_keys(Segment& s) const {
    // A row's own key is always in its window; an earlier one stays if the widest window reaches it.
    int32_t oldest = a.window ? INT32_MAX : INT32_MIN;
    for (int64_t own = greatest<int64_t>(0, s.first_slot); a.window && own < s.first_slot + s.rows; ++own) {
      oldest = least(oldest, oldest_seen_from(s, own));
    }
    const bool windowed = a.window;
    const uint8_t shown = 1;
    int64_t *k_offset = s.k_offset, *v_offset = s.v_offset, n = 0;
    int32_t* slot = s.slot;
    // Lists those of `slots` that are visible. Each is written always and kept sometimes, because a branch on
    // a random mask would be mispredicted half the time. Offsets and steps are in elements.
    auto append = [&](Range slots, const uint8_t* mask, int64_t mask_step, int64_t k_at, int64_t k_step, int64_t v_at,
                      int64_t v_step, int64_t bytes) UQ_ALWAYS {
      k_at *= bytes, k_step *= bytes, v_at *= bytes, v_step *= bytes;
      for (int64_t j = slots.begin; j < slots.end; ++j, mask += mask_step, k_at += k_step, v_at += v_step) {
        slot[n] = j, k_offset[n] = k_at, v_offset[n] = v_at;
        n += (*mask != 0) & (!windowed || position_of(s, j) >= oldest);
      }
    };
    // A plain cache has one page for each sequence.
    const int64_t page_size = paged ? a.k.shape[1] : slots_, axis = paged ? 1 : 2;
    const bool exists = s.sequence >= 0 && s.sequence < (paged ? a.block_table : a.k).shape[0];
    for (int64_t block = 0, first = 0; exists && first < s.length; ++block, first += page_size) {
      const int64_t page = paged ? at<const int32_t>(a.block_table, s.sequence, block) : s.sequence;
      if (page < 0 || page >= a.k.shape[0]) continue;
      const uint8_t* mask = a.key_mask.data ? &at<const uint8_t>(a.key_mask, s.index, first) : &shown;
      append({first, least(s.length, first + page_size)}, mask, a.key_mask.stride[1], page * a.k.stride[0],
             a.k.stride[axis], page * a.v.stride[0], a.v.stride[axis], size_of(a.cache_dtype));
    }
    s.cached = n;
    if (packed) {
      const uint8_t* mask = a.row_mask.data ? &at<const uint8_t>(a.row_mask, s.first_row) : &shown;
      const int64_t k_step = a.own_k.stride[0], v_step = a.own_v.stride[0];
      append({s.length, s.length + s.rows}, mask, a.row_mask.stride[0], s.first_row * k_step, k_step,
             s.first_row * v_step, v_step, size_of(a.dtype));
    }
    s.count = n;
    for (int64_t j = 0; a.positions.data && j < n; ++j) s.position[j] = position_of(s, slot[j]);
  }
};

// exp(score - lse), for an lse from anywhere: it may be too low, or NaN beside a hidden key.
UQ_INLINE Vec probability(Vec score, Vec lse) {
  Vec x = score - lse;
  return score == -kInf ? Vec{} : exp(x > 89.0f ? splat(89) : x);
}

}  // namespace
}  // namespace uq
