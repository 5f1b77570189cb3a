// Attention for many rows, as in prefill and replay: bound by arithmetic. FlashAttention's online softmax
// with one row to a lane. A task takes a band of one group's rows through the visible keys, a block at a
// time. For the mass it keeps the band's scores until their lse is known, so memory is linear in the keys.
#pragma once

#include "attention_problem.h"

namespace uq {
namespace {

class ManyRows {
 public:
  explicit ManyRows(const Problem& problem) : p(problem) {}

  void run() {
    const int64_t count = list_tasks();
    if (!lines) return parallel_for(count, threads, [&](int64_t i, int64_t thread) { attend(tasks[0][i], thread); });
    // Tasks are dealt out in a fixed way to private sums, which are added in order: the same bits each time.
    deal(count);
    parallel_for(hands, threads, [&](int64_t hand, int64_t thread) {
      fill(used[hand], lines, false);
      for (int64_t i = 0; i < count; ++i) {
        if (tasks[0][i].hand == hand) attend(tasks[0][i], thread);
      }
    });
    parallel_for(lines, threads, [&](int64_t line, int64_t) {
      const Span& span = w.spans[line / p.mass_heads];
      const int64_t keys = span.segment->cached;
      float* total = nullptr;
      for (int64_t hand = 0; hand < hands; ++hand) {
        if (!used[hand][line]) continue;
        float* part = sums[hand * lines + line];
        for (int64_t j = 0; total && j < keys; ++j) total[j] += part[j];
        if (!total) total = part;
      }
      if (total) p.add_mass(span, line % p.mass_heads, {0, keys}, total);
    });
  }

 private:
  static constexpr int64_t kBlock = 64, kBand = 192, kTile = 3 * kLanes;

  const Problem& p;
  const Attention& a = p.a;
  const Workload& w = p.many;
  const int64_t lines = w.span_count * p.mass_heads;
  // A group's heads share the lanes, lane r being row r / fold of head r % fold. Summing lanes sums the
  // heads, so for a mass per head each head is a group of its own.
  const int64_t fold = lines && p.per_head ? 1 : p.group, groups = w.count * p.heads / fold;
  const int64_t width = round_up(p.size, kLaneRows);
  const int64_t threads = threads_for(2 * w.scores * p.heads * width, a.threads);

  int64_t vectors_of(const Segment& s) const { return ceil_div(fold * s.rows, kLanes); }
  int64_t bands_of(const Segment& s) const {
    return parts_for(groups, threads, ceil_div(fold * s.rows, kBand), vectors_of(s) / 2);
  }

  struct Extent {
    int64_t tasks = 0, bands = 0, band_rows = 0;
  };
  const Extent most = [&] {
    Extent e;
    for (const Segment* s = w.segments; s < w.segments + w.count; ++s) {
      const int64_t bands = bands_of(*s);
      e.tasks += bands * p.heads / fold, e.bands = greatest(e.bands, bands);
      e.band_rows = greatest(e.band_rows, ceil_div(vectors_of(*s), bands) * kLanes);
    }
    return e;
  }();
  const int64_t band_rows = most.band_rows, hands = lines ? least(threads, most.tasks) : 0;
  const int64_t kept_keys = lines && !p.mass_only ? round_up(w.most_keys, kBlock) : 0;
  // An odd number of cache lines, so that a column of the stage spreads over all the cache's sets.
  const int64_t stage_pitch = round_up(width, 16) | 16;

  struct Task {
    const Segment* segment;
    int64_t head;
    Range vectors;
    int64_t hand;
  };
  Buffer<Task> tasks{1, most.tasks};
  // These are cut into tiles of up to three vectors of rows, each [width or keys][its rows].
  Buffer<float> queries{threads, width * band_rows}, output{threads, width * band_rows};
  Buffer<float> kept{threads, kept_keys * band_rows};
  Buffer<float> key_stage{threads, kBlock * stage_pitch}, value_stage{threads, kBlock * stage_pitch};
  // A hand clears a line of sums when it first uses it. With a line for each row, most are never touched.
  Buffer<float> sums{hands * lines, round_up(w.most_keys, 4)};
  Buffer<bool> used{hands, lines};

  // Late bands see the most keys, so they go first. Segments follow each other within a head, so that a prefix
  // that they share stays in the processor's cache.
  int64_t list_tasks() {
    Task* next = tasks[0];
    for (int64_t from_last = 0; from_last < most.bands; ++from_last) {
      const Task* first = next;
      for (const Segment* s = w.segments; s < w.segments + w.count; ++s) {
        const int64_t bands = bands_of(*s);
        if (from_last < bands) *next++ = {s, 0, part_of(vectors_of(*s), bands, bands - 1 - from_last), 0};
      }
      const Task* last = next;
      for (int64_t head = fold; head < p.heads; head += fold) {
        for (const Task* task = first; task < last; ++task) *next++ = {task->segment, head, task->vectors, 0};
      }
    }
    return next - tasks[0];
  }

  // Gives each task in turn to the hand with the least work so far.
  void deal(int64_t count) {
    Buffer<int64_t> work(1, hands);
    fill<int64_t>(work[0], hands, 0);
    for (Task* task = tasks[0]; task < tasks[0] + count; ++task) {
      for (int64_t hand = 1; hand < hands; ++hand) {
        if (work[0][hand] < work[0][task->hand]) task->hand = hand;
      }
      const int64_t last_row = least(task->vectors.end * kLanes / fold, task->segment->rows - 1);
      work[0][task->hand] += task->vectors.size() * (1 + p.sight(*task->segment, last_row).end);
    }
  }

  struct Band {
    const Segment* segment;
    int64_t head, first_lane, thread, hand;
    Listed keys, values;
    alignas(kCacheLine) int32_t row[kBand], end[kBand], oldest[kBand];
    alignas(kCacheLine) float top[kBand], sum[kBand], lse[kBand], weight[kBand];
    alignas(kCacheLine) float scratch[kBlock * kTile];
  };

  // The extremes, over a tile's rows, of what they see.
  struct Tile {
    int32_t nearest_end = INT32_MAX, furthest_end = 0, oldest = INT32_MAX, newest = INT32_MIN;
    bool weighted = false;
  };

  struct Block {
    int64_t begin, end;
    int32_t oldest = INT32_MAX, newest = INT32_MIN;
  };

  UQ_NOINLINE static Block block_at(const Segment& segment, int64_t begin, int64_t end) {
    Block block{begin, least(begin + kBlock, end)};
    for (int64_t j = block.begin; j < block.end; ++j) {
      block.oldest = least(block.oldest, segment.position[j]);
      block.newest = greatest(block.newest, segment.position[j]);
    }
    return block;
  }

  // How many of a block's keys a tile has to go through.
  static int64_t reach(const Tile& tile, const Block& block) {
    if (block.newest < tile.oldest) return 0;
    return greatest<int64_t>(0, least<int64_t>(block.end, tile.furthest_end) - block.begin);
  }

  UQ_NOINLINE void attend(const Task& task, int64_t thread) {
    const Segment& segment = *task.segment;
    const int64_t vectors = task.vectors.size();
    Band band;
    band.segment = &segment, band.head = task.head, band.first_lane = task.vectors.begin * kLanes;
    band.thread = thread, band.hand = task.hand;

    Tile tiles[kBand / kLanes];
    auto each_tile = [&](auto body) {
      in_threes(vectors, [&](int64_t vector, auto count) { body(tiles[vector], vector * kLanes, count); });
    };
    int64_t end = 0;
    each_tile([&](Tile& tile, int64_t lane, auto count) {
      tile = start(band, lane, count.value * kLanes);
      end = greatest<int64_t>(end, tile.furthest_end);
    });

    band.keys = p.keys(segment, band.head);
    band.values = p.values(segment, band.head);
    for (int64_t begin = 0; begin < end; begin += kBlock) {
      const Block block = block_at(segment, begin, end);
      const int64_t n = block.end - begin;
      bool staged = false;
      each_tile([&](Tile& tile, int64_t lane, auto count) {
        if (!reach(tile, block)) return;
        if (!staged) {
          stage(band.keys, block, key_stage[thread]);
          fill(key_stage[thread] + n * stage_pitch, (round_up(n, kLaneRows) - n) * stage_pitch, 0.0f);
          if (!p.mass_only) stage(band.values, block, value_stage[thread]);
        }
        // Each tile prefetches its share of the next block.
        const Range soon = share_of({block.end, block.end + kBlock}, vectors, lane / kLanes, count.value);
        step<count.value>(band, tile, lane, block, soon);
        staged = true;
      });
    }
    if (p.mass_only) return;

    each_tile([&](Tile& tile, int64_t lane, auto count) {
      finish(band, lane, count.value * kLanes);
      for (int64_t begin = 0; tile.weighted && begin < least(end, segment.cached); begin += kBlock) {
        const int64_t n = reach(tile, block_at(segment, begin, end));
        add_mass<count.value>(band, lane, kept_scores(band, lane, count.value, begin), begin, n);
      }
    });
  }

  void stage(const Listed& listed, const Block& block, float* to) const {
    listed.each({block.begin, block.end}, [&](const Rows& from, Range range, int64_t row) {
      from.stage(range.begin, range.size(), to + row * stage_pitch, stage_pitch, width);
    });
  }

  // Which of a tile's `lanes`, counted from its first, hold the span's rows. The range may be empty or reversed.
  Range lanes_of(const Span& span, const Band& band, int64_t first_lane, int64_t lanes) const {
    const int64_t first = band.first_lane + first_lane;
    return {greatest<int64_t>(span.rows.begin * fold - first, 0), least(span.rows.end * fold - first, lanes)};
  }

  float* kept_scores(const Band& band, int64_t lane, int64_t count, int64_t key) const {
    return kept[band.thread] + lane * kept_keys + key * count * kLanes;
  }

  // Transposes a tile's queries into the lanes and finds what its rows see.
  UQ_NOINLINE Tile start(Band& band, int64_t first_lane, int64_t lanes) {
    float *q = queries[band.thread] + first_lane * width, *one = key_stage[band.thread];
    fill(q, lanes * width, 0.0f);
    fill(output[band.thread] + first_lane * width, lanes * width, 0.0f);
    const Segment& segment = *band.segment;
    const int64_t rows = fold * segment.rows;
    Tile tile;
    Problem::Sight sight = {};
    for (int64_t i = 0, lane = first_lane; i < lanes; ++i, ++lane) {
      const int64_t r = band.first_lane + lane, head = band.head + r % fold, row = r / fold;
      band.row[lane] = row;
      band.top[lane] = kLowest;
      band.sum[lane] = band.lse[lane] = band.weight[lane] = 0;
      // The lanes past the last row are zeros that see what it sees.
      if (r < rows && (i == 0 || r % fold == 0)) sight = p.sight(segment, row);
      band.end[lane] = sight.end, band.oldest[lane] = sight.oldest;
      if (r >= rows) continue;
      band.weight[lane] = p.weight(segment, head, row);
      if (p.mass_only) band.lse[lane] = p.lse(segment, head, row);
      p.read_query(segment, head, row, one);
      for (int64_t d = 0; d < p.size; ++d) q[d * lanes + i] = one[d];
      tile.nearest_end = least(tile.nearest_end, sight.end);
      tile.furthest_end = greatest(tile.furthest_end, sight.end);
      tile.oldest = least(tile.oldest, sight.oldest);
      tile.newest = greatest(tile.newest, sight.oldest);
      tile.weighted |= band.weight[lane] != 0;
    }
    bool spanned = false;
    for (int64_t i = 0; !spanned && i < segment.span_count; ++i) {
      spanned = lanes_of(segment.spans[i], band, first_lane, lanes).size() > 0;
    }
    tile.weighted &= spanned;
    return p.mass_only && !tile.weighted ? Tile{} : tile;
  }

  template <int V>
  UQ_NOINLINE void step(Band& band, const Tile& tile, int64_t lane, const Block& block, Range soon) {
    const int64_t n = reach(tile, block);
    float* s = tile.weighted && !p.mass_only ? kept_scores(band, lane, V, block.begin) : band.scratch;
    // The next block is prefetched from wherever it starts.
    const bool own = band.keys.own.count && block.end >= band.keys.cached.count;
    if (own) soon = {soon.begin - band.keys.cached.count, soon.end - band.keys.cached.count};
    lane_product<V>(key_stage[band.thread], stage_pitch, 1, n, queries[band.thread] + lane * width, p.size, s, nullptr,
                    own ? band.keys.own : band.keys.cached, soon);
    for (int64_t i = 0; a.softcap && i < n * V * kLanes; i += kLanes) store(s + i, soft_cap(load(s + i), a.softcap));
    if (block.begin + n > tile.nearest_end || block.oldest < tile.newest) hide<V>(band, lane, s, block.begin, n);
    if (p.mass_only) return add_mass<V>(band, lane, s, block.begin, n);

    Vec top[V], sum[V] = {}, decay[V];
    UQ_UNROLL for (int i = 0; i < V; ++i) top[i] = load(band.top + lane + i * kLanes);
    for (int64_t j = 0; j < n; ++j) {
      UQ_UNROLL for (int i = 0; i < V; ++i) top[i] = max(load(s + (j * V + i) * kLanes), top[i]);
    }
    for (int64_t j = 0; j < n; ++j) {
      UQ_UNROLL for (int i = 0; i < V; ++i) {
        const Vec e = exp(load(s + (j * V + i) * kLanes) - top[i]);
        store(band.scratch + (j * V + i) * kLanes, e);
        sum[i] += e;
      }
    }
    UQ_UNROLL for (int i = 0; i < V; ++i) {
      const int64_t first = lane + i * kLanes;
      decay[i] = exp(load(band.top + first) - top[i]);
      store(band.top + first, top[i]);
      store(band.sum + first, fma(load(band.sum + first), decay[i], sum[i]));
    }
    lane_product<V>(value_stage[band.thread], 1, stage_pitch, width, band.scratch, n,
                    output[band.thread] + lane * width, decay, own ? band.values.own : band.values.cached, soon);
  }

  template <int V>
  void hide(const Band& band, int64_t lane, float* s, int64_t begin, int64_t n) const {
    const int32_t* position = band.segment->position;
    for (int32_t j = begin; j < begin + n; ++j) {
      UQ_UNROLL for (int i = 0; i < V; ++i, s += kLanes) {
        const int64_t first = lane + i * kLanes;
        const Ints seen = (load(band.end + first) > j) & (load(band.oldest + first) <= position[j]);
        store(s, seen ? load(s) : splat(-kInf));
      }
    }
  }

  // Turns the scores of `n` keys into weighted probabilities, in place, and adds them to each span's sums.
  template <int V>
  UQ_NOINLINE void add_mass(const Band& band, int64_t lane, float* s, int64_t begin, int64_t n) const {
    const Segment& segment = *band.segment;
    n = least(n, segment.cached - begin);
    UQ_UNROLL for (int i = 0; i < V; ++i) {
      const Vec lse = load(band.lse + lane + i * kLanes), weight = load(band.weight + lane + i * kLanes);
      for (float* x = s + i * kLanes; x < s + n * V * kLanes; x += V * kLanes) {
        const Vec weighted = probability(load(x), lse) * weight;
        store(x, weight != 0 ? weighted : Vec{});
      }
    }
    fill(s + n * V * kLanes, (round_up(n, 4) - n) * V * kLanes, 0.0f);
    for (const Span* span = segment.spans; span < segment.spans + segment.span_count; ++span) {
      const Range lanes = lanes_of(*span, band, lane, V * kLanes);
      if (lanes.size() <= 0) continue;
      float* to = sums_of(band, *span) + begin;
      const int32_t first_row = span->rows.begin, last_row = span->rows.end;
      for (int64_t j = 0; j < n; j += 4) {
        Vec column[4] = {};
        for (int64_t i = lanes.begin / kLanes * kLanes; i < lanes.end; i += kLanes) {
          const Ints row = load(band.row + lane + i), inside = (row >= first_row) & (row < last_row);
          UQ_UNROLL for (int c = 0; c < 4; ++c) {
            const Vec x = load(s + (j + c) * V * kLanes + i);
            column[c] += inside ? x : Vec{};
          }
        }
        store(to + j, read_as<Quad>(to + j) + sum4(column[0], column[1], column[2], column[3]));
      }
    }
  }

  float* sums_of(const Band& band, const Span& span) const {
    const int64_t line = (&span - w.spans) * p.mass_heads + (p.per_head ? band.head : 0);
    float* to = sums[band.hand * lines + line];
    if (!used[band.hand][line]) fill(to, round_up(span.segment->cached, 4), 0.0f);
    used[band.hand][line] = true;
    return to;
  }

  UQ_NOINLINE void finish(Band& band, int64_t first_lane, int64_t lanes) {
    const Segment& segment = *band.segment;
    for (int64_t i = 0, lane = first_lane; i < lanes && band.row[lane] < segment.rows; ++i, ++lane) {
      const int64_t r = band.first_lane + lane, head = band.head + r % fold, row = r / fold;
      const float factor = p.finish_row(segment, head, row, band.top[lane], band.sum[lane]);
      p.write_output(segment, head, row, output[band.thread] + first_lane * width + i, lanes, factor);
      band.lse[lane] = p.lse(segment, head, row);
    }
  }
};

}  // namespace
}  // namespace uq
