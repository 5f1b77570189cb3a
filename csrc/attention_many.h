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
    const int64_t tasks = groups * bands;
    if (!a.mass.data) {
      return parallel_for(tasks, threads, [&](int64_t task, int64_t thread) { attend(task, thread, 0); });
    }
    // Tasks are dealt out in a fixed way to private sums, which are added in order: the same bits each time.
    parallel_for(hands, threads, [&](int64_t hand, int64_t thread) {
      fill(sums[hand * p.mass_lines], p.mass_lines * sums.pitch, 0.0f);
      for (int64_t task = hand; task < tasks; task += hands) attend(task, thread, hand);
    });
    parallel_for(p.mass_lines, threads, [&](int64_t line, int64_t) {
      const int64_t count = p.count(p.per_head ? line / p.heads : line);
      for (int64_t hand = 1; hand < hands; ++hand) {
        for (int64_t j = 0; j < count; ++j) sums[line][j] += sums[hand * p.mass_lines + line][j];
      }
      p.add_mass(line, {0, count}, sums[line]);
    });
  }

 private:
  static constexpr int64_t kBlock = 64, kBand = 192, kTile = 3 * kLanes;

  const Problem& p;
  const Attention& a = p.a;
  // A group's heads share the lanes, row r being row r / fold of head r % fold. Summing lanes sums the
  // heads, so for a mass per head each head is a group of its own.
  const int64_t fold = p.per_head ? 1 : p.group, rows = fold * p.rows, groups = p.batch * p.heads / fold;
  const int64_t vectors = ceil_div(rows, kLanes), width = round_up(p.size, kLaneRows);
  const int64_t threads = threads_for(2 * p.all_keys * p.heads * p.rows * width, a.threads);
  const int64_t bands = parts_for(groups, threads, ceil_div(rows, kBand), vectors / 2);
  const int64_t band_rows = ceil_div(vectors, bands) * kLanes, hands = least(threads, groups*bands);
  const int64_t kept_keys = a.mass.data && !p.mass_only ? round_up(p.most_keys, kBlock) : 0;
  // An odd number of cache lines, so that a column of the stage spreads over all the cache's sets.
  const int64_t stage_pitch = round_up(width, 16) | 16;

  // These are cut into tiles of up to three vectors of rows, each [width or keys][its rows].
  Buffer<float> queries{threads, width*band_rows}, output{threads, width*band_rows};
  Buffer<float> kept{threads, kept_keys* band_rows};
  Buffer<float> key_stage{threads, kBlock*stage_pitch}, value_stage{threads, kBlock*stage_pitch};
  Buffer<float> sums{a.mass.data ? hands * p.mass_lines : 0, round_up(p.most_keys, 4)};

  struct Band {
    int64_t b, head, first_row, thread;
    Rows keys, values;
    float* mass;
    alignas(kCacheLine) int32_t end[kBand], oldest[kBand];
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

  UQ_NOINLINE Block block_at(int64_t b, int64_t begin, int64_t end) const {
    Block block{begin, least(begin + kBlock, end)};
    for (int64_t j = block.begin; j < block.end; ++j) {
      block.oldest = least(block.oldest, p.position(b)[j]);
      block.newest = greatest(block.newest, p.position(b)[j]);
    }
    return block;
  }

  // How many of a block's keys a tile has to go through.
  static int64_t reach(const Tile& tile, const Block& block) {
    if (block.newest < tile.oldest) return 0;
    return greatest<int64_t>(0, least<int64_t>(block.end, tile.furthest_end) - block.begin);
  }

  UQ_NOINLINE void attend(int64_t task, int64_t thread, int64_t hand) {
    // Late bands see the most keys, so they go first.
    const Range span = part_of(vectors, bands, bands - 1 - task / groups);
    Band band;
    band.b = task % groups * fold / p.heads, band.head = task % groups * fold % p.heads;
    band.first_row = span.begin * kLanes, band.thread = thread;
    band.mass = a.mass.data ? sums[hand * p.mass_lines + (p.per_head ? task % groups : band.b)] : nullptr;

    Tile tiles[kBand / kLanes];
    auto each_tile = [&](auto body) {
      in_threes(span.size(), [&](int64_t vector, auto count) { body(tiles[vector], vector * kLanes, count); });
    };
    int64_t end = 0;
    each_tile([&](Tile& tile, int64_t lane, auto count) {
      tile = start(band, lane, count.value * kLanes);
      end = greatest<int64_t>(end, tile.furthest_end);
    });

    band.keys = p.keys(band.b, band.head);
    if (!p.mass_only) band.values = p.values(band.b, band.head);
    for (int64_t begin = 0; begin < end; begin += kBlock) {
      const Block block = block_at(band.b, begin, end);
      const int64_t n = block.end - begin;
      bool staged = false;
      each_tile([&](Tile& tile, int64_t lane, auto count) {
        if (!reach(tile, block)) return;
        if (!staged) {
          band.keys.stage(begin, n, key_stage[thread], stage_pitch, width);
          fill(key_stage[thread] + n * stage_pitch, (round_up(n, kLaneRows) - n) * stage_pitch, 0.0f);
          if (!p.mass_only) band.values.stage(begin, n, value_stage[thread], stage_pitch, width);
        }
        // Each tile prefetches its share of the next block.
        const Range soon = share_of({block.end, block.end + kBlock}, span.size(), lane / kLanes, count.value);
        step<count.value>(band, tile, lane, block, soon);
        staged = true;
      });
    }
    if (p.mass_only) return;

    each_tile([&](Tile& tile, int64_t lane, auto count) {
      finish(band, lane, count.value * kLanes);
      for (int64_t begin = 0; tile.weighted && begin < end; begin += kBlock) {
        const int64_t n = reach(tile, block_at(band.b, begin, end));
        add_mass<count.value>(band, lane, kept_scores(band, lane, count.value, begin), begin, n);
      }
    });
  }

  float* kept_scores(const Band& band, int64_t lane, int64_t count, int64_t key) const {
    return kept[band.thread] + lane * kept_keys + key * count * kLanes;
  }

  // Transposes a tile's queries into the lanes and finds what its rows see.
  UQ_NOINLINE Tile start(Band& band, int64_t first_lane, int64_t lanes) {
    float *q = queries[band.thread] + first_lane * width, *one = key_stage[band.thread];
    fill(q, lanes * width, 0.0f);
    fill(output[band.thread] + first_lane * width, lanes * width, 0.0f);
    Tile tile;
    Problem::Sight sight = {};
    for (int64_t i = 0, lane = first_lane; i < lanes; ++i, ++lane) {
      const int64_t r = band.first_row + lane, head = band.head + r % fold, row = r / fold;
      band.top[lane] = kLowest;
      band.sum[lane] = band.lse[lane] = band.weight[lane] = 0;
      // The lanes past the last row are zeros that see what it sees.
      if (r < rows && (i == 0 || r % fold == 0)) sight = p.sight(band.b, row);
      band.end[lane] = sight.end, band.oldest[lane] = sight.oldest;
      if (r >= rows) continue;
      band.weight[lane] = p.weight(band.b, head, row);
      if (p.mass_only) band.lse[lane] = p.lse(band.b, head, row);
      p.read_query(band.b, head, row, one);
      for (int64_t d = 0; d < p.size; ++d) q[d * lanes + i] = one[d];
      tile.nearest_end = least(tile.nearest_end, sight.end);
      tile.furthest_end = greatest(tile.furthest_end, sight.end);
      tile.oldest = least(tile.oldest, sight.oldest);
      tile.newest = greatest(tile.newest, sight.oldest);
      tile.weighted |= band.weight[lane] != 0;
    }
    return p.mass_only && !tile.weighted ? Tile{} : tile;
  }

  template <int V>
  UQ_NOINLINE void step(Band& band, const Tile& tile, int64_t lane, const Block& block, Range soon) {
    const int64_t n = reach(tile, block);
    float* s = tile.weighted && !p.mass_only ? kept_scores(band, lane, V, block.begin) : band.scratch;
    lane_product<V>(key_stage[band.thread], stage_pitch, 1, n, queries[band.thread] + lane * width, p.size, s, nullptr,
                    band.keys, soon);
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
                    output[band.thread] + lane * width, decay, band.values, soon);
  }

  template <int V>
  void hide(const Band& band, int64_t lane, float* s, int64_t begin, int64_t n) const {
    const int32_t* position = p.position(band.b);
    for (int32_t j = begin; j < begin + n; ++j) {
      UQ_UNROLL for (int i = 0; i < V; ++i, s += kLanes) {
        const int64_t first = lane + i * kLanes;
        const Ints seen = (load(band.end + first) > j) & (load(band.oldest + first) <= position[j]);
        store(s, seen ? load(s) : splat(-kInf));
      }
    }
  }

  template <int V>
  UQ_NOINLINE void add_mass(const Band& band, int64_t lane, const float* s, int64_t begin, int64_t n) const {
    for (int64_t j = 0; j < n; j += 4) {
      Vec column[4] = {};
      UQ_UNROLL for (int i = 0; i < V; ++i) {
        const Vec lse = load(band.lse + lane + i * kLanes), weight = load(band.weight + lane + i * kLanes);
        UQ_UNROLL for (int c = 0; c < 4; ++c) {
          if (j + c >= n) break;
          const Vec added = fma(probability(load(s + ((j + c) * V + i) * kLanes), lse), weight, column[c]);
          column[c] = weight != 0 ? added : column[c];
        }
      }
      float* to = band.mass + begin + j;
      store(to, read_as<Quad>(to) + sum4(column[0], column[1], column[2], column[3]));
    }
  }

  UQ_NOINLINE void finish(Band& band, int64_t first_lane, int64_t lanes) {
    for (int64_t i = 0, lane = first_lane; i < lanes && band.first_row + lane < rows; ++i, ++lane) {
      const int64_t r = band.first_row + lane, head = band.head + r % fold, row = r / fold;
      const float factor = p.finish_row(band.b, head, row, band.top[lane], band.sum[lane]);
      p.write_output(band.b, head, row, output[band.thread] + first_lane * width + i, lanes, factor);
      band.lse[lane] = p.lse(band.b, head, row);
    }
  }
};

}  // namespace
}  // namespace uq
