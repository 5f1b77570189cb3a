// Rows times a weight: the product behind `linear` and `linear_token_stats`.
//
// The weight's outputs lie in the vector lanes and the rows are broadcast to them, so a result needs no
// transposing and an epilogue can work on it in the cache. That takes a weight cut into panels of 16 outputs, each
// [K][16]. A packed weight already has that form, and is streamed from memory and widened in registers. A plain
// [N][K] weight is transposed into panels a piece at a time, unless the rows are too few to repay that.
#pragma once

#include "products.h"

namespace uq {
namespace {

// Threads share out the outputs in units of two panels, and take them a block at a time.
constexpr int64_t kPanel = 16, kUnit = 2 * kPanel, kBlockOutputs = 2 * kUnit;

// Calls body(Count<n>), for 1 <= n <= Most.
template <int Most, class Body>
UQ_INLINE void with_count(int64_t n, Body body) {
  if constexpr (Most > 1) {
    if (n < Most) return with_count<Most - 1>(n, body);
  }
  body(Count<Most>{});
}

// to[k][i] = from[i][k], for i < kPanel and k < depth.
UQ_NOINLINE void transpose_panel(const float* from, int64_t pitch, int64_t depth, float* to) {
  const int64_t whole = depth / 4 * 4;
  for (int64_t i = 0; i < kPanel; i += 4) {
    for (int64_t k = 0; k < whole; k += 4) {
      Quad x[4];
      UQ_UNROLL for (int j = 0; j < 4; ++j) x[j] = read_as<Quad>(from + (i + j) * pitch + k);
      const Quad even[2] = {pick<0, 4, 1, 5>(x[0], x[2]), pick<2, 6, 3, 7>(x[0], x[2])};
      const Quad odd[2] = {pick<0, 4, 1, 5>(x[1], x[3]), pick<2, 6, 3, 7>(x[1], x[3])};
      UQ_UNROLL for (int j = 0; j < 2; ++j) {
        store(to + (k + 2 * j) * kPanel + i, pick<0, 4, 1, 5>(even[j], odd[j]));
        store(to + (k + 2 * j + 1) * kPanel + i, pick<2, 6, 3, 7>(even[j], odd[j]));
      }
    }
  }
  for (int64_t k = whole; k < depth; ++k) {
    for (int64_t i = 0; i < kPanel; ++i) to[k * kPanel + i] = from[i * pitch + k];
  }
}

// Brings the next piece of a weight, `runs` runs of `bytes` each, into the second-level cache while the
// arithmetic works on this piece.
struct Lookahead {
  const char* run = nullptr;
  int64_t bytes = 0, pitch = 0, runs = 0;
  int64_t lines_per_tick = 0, offset = 0;

  void spread_over(int64_t ticks) { lines_per_tick = ceil_div(runs * ceil_div(bytes, kCacheLine), ticks); }

  UQ_INLINE void tick() {
    for (int64_t i = 0; runs && i < lines_per_tick; ++i) {
      __builtin_prefetch(run + offset, 0, 2);
      offset += kCacheLine;
      if (offset >= bytes) run += pitch, offset = 0, --runs;
    }
  }
};

// The most rows in a tile, and how many steps of depth lie between two ticks.
constexpr int kTallestTile = kLanes == 16 ? 8 : 6, kTickEvery = 8;
constexpr int64_t kStreamAhead = 1024;  // bytes

// How many vectors wide a tile of M rows is: as many as leave a quarter of the registers for the operands.
constexpr int tile_vectors(int M) {
  int vectors = kUnit / kLanes;
  while (M * vectors > kRegisters * 3 / 4) vectors /= 2;
  return vectors;
}

// c[m][j] = x[m] . (output j of the panels), plus c[m][j] if `add`, for M rows and `outputs` outputs. With
// `Streaming` no other rows will use these panels, so they are prefetched a little ahead of their use.
template <int M, bool Streaming, class T>
UQ_NOINLINE void strip_product(const float* x, int64_t x_pitch, const T* panels, int64_t panel_pitch, int64_t outputs,
                               int64_t depth, float* c, bool add, Lookahead& next) {
  constexpr int V = tile_vectors(M);
  Lookahead ahead = next;
  for (int64_t j = 0; j < outputs; j += V * kLanes) {
    const T* first = panels + j / kPanel * panel_pitch + j % kPanel;
    auto at = [&](int64_t k, int i) UQ_ALWAYS {
      return first + i * kLanes / kPanel * panel_pitch + k * kPanel + i * kLanes % kPanel;
    };
    tile_product<M, V, kTickEvery>(
        x, x_pitch, 1, depth, [&](int64_t k, int i) UQ_ALWAYS { return load(at(k, i)); },
        [&](int64_t k) UQ_ALWAYS {
          if constexpr (!Streaming) return ahead.tick();
          // Near the end of these panels, each stream goes on in the same panel of the next unit.
          constexpr int64_t kStepsAhead = kStreamAhead / (kPanel * sizeof(T));
          const int64_t jump = k + kStepsAhead < depth ? 0 : (kUnit / kPanel - 1) * panel_pitch;
          UQ_UNROLL for (int i = 0; i < V; i += kPanel / kLanes) {
            UQ_UNROLL for (int line = 0; line < int(kTickEvery * kPanel * sizeof(T)); line += kCacheLine) {
              __builtin_prefetch(reinterpret_cast<const char*>(at(k, i) + jump) + kStreamAhead + line);
            }
          }
        },
        [&](int m, int i, Vec sum) UQ_ALWAYS {
          float* to = c + m * kBlockOutputs + j + i * kLanes;
          store(to, add ? load(to) + sum : sum);
        });
  }
  next = ahead;
}

// Up to kBlockOutputs outputs of one weight, which is [N, K], or packed as [panels, K, 16].
struct Block {
  const View* weight;
  Range outputs;
};

// A run of rows and a run of units, which one thread takes on.
struct Share {
  Range rows, units;
  int64_t split, thread;
};

class WeightProduct {
 public:
  const int64_t rows, width, threads;
  const int64_t splits;  // into how many shares the units are cut

  // `x` is [rows, K]. `like` stands for the weights, which are all plain or all packed.
  WeightProduct(const View& x, int64_t dtype, const View& like, int64_t weight_dtype, int64_t units,
                int64_t most_threads, bool will_change_rows)
      : rows(x.shape[0]),
        width(x.shape[1]),
        threads(threads_for((rows + 2) * width * units * kUnit, most_threads)),
        // A share's first piece is not fetched ahead, so shares are not short.
        splits(least(units, threads * greatest<int64_t>(1, least<int64_t>(8, units / (24 * threads))))),
        x_(x),
        dtype_(dtype),
        weight_dtype_(weight_dtype),
        units_(units),
        packed_(like.shape[2]),
        copies_rows_(will_change_rows || dotted_ || dtype != kFloat32 || x.stride[1] != 1) {}

  // Turns the rows into floats if they need it, and calls change(row) on each copy. The copies are padded with zeros.
  template <class Change>
  void read_rows(Change change) {
    if (!copies_rows_) return;
    parallel_for(rows, rows < 16 ? 1 : threads, [&](int64_t row, int64_t) {
      float* to = copy_[0] + row * x_pitch_;
      widen(address(x_, dtype_, row), dtype_, x_.stride[1], width, to);
      fill(to + width, x_pitch_ - width, 0.0f);
      change(to);
    });
  }

  template <class Body>
  void each_share(Body body) const {
    parallel_for(groups_ * splits, threads, [&](int64_t task, int64_t thread) {
      body(Share{part_of(rows, groups_, task / splits), part_of(units_, splits, task % splits), task % splits, thread});
    });
  }

  int64_t most_rows() const { return ceil_div(rows, groups_); }

  // Fills `c`, [the share's rows][kBlockOutputs]. Columns past the block's hold junk. `next` may be empty.
  void multiply(const Share& share, Block block, Block next, float* c) const {
    const float* x = (copies_rows_ ? copy_[0] : static_cast<const float*>(x_.data)) + share.rows.begin * x_pitch_;
    if (dotted_) {
      const Rows weight = plain(*block.weight, {0, width});
      return dot_rows(x, rows, weight, block.outputs, c, kBlockOutputs, stage_[share.thread]);
    }
    const int64_t outputs = round_up(block.outputs.size(), kUnit);
    for (int64_t piece = 0; piece < pieces_; ++piece) {
      const Range k = depth_of(piece);
      const Lookahead ahead = piece + 1 < pieces_ ? lookahead(block, piece + 1) : lookahead(next, 0);
      auto run = [&](const auto* panels, int64_t panel_pitch) {
        multiply_piece(x + k.begin, share.rows.size(), panels, panel_pitch, outputs, k.size(), c, piece > 0, ahead);
      };
      if (!packed_) {
        run(transposed(block, k, share.thread), k.size() * kPanel);
        continue;
      }
      const char* panels = address(*block.weight, weight_dtype_, block.outputs.begin / kPanel, k.begin);
      with_type(weight_dtype_,
                [&](auto t) { run(reinterpret_cast<const decltype(t)*>(panels), block.weight->stride[0]); });
    }
  }

 private:
  // A piece of a weight, one block by part of the depth, meets all the rows of a group while it is in the
  // second-level cache.
  static constexpr int64_t kPieceBytes = 128 << 10, kGroupRows = 384;

  const View& x_;
  const int64_t dtype_, weight_dtype_, units_;
  const bool packed_, dotted_ = !packed_ && rows <= kFewRows, copies_rows_;
  const int64_t padded_ = round_up(width, kLanes), x_pitch_ = copies_rows_ ? padded_ : x_.stride[0];
  const int64_t groups_ = ceil_div(rows, kGroupRows);
  const int64_t deepest_ = kPieceBytes / kBlockOutputs / (packed_ ? size_of(weight_dtype_) : 4);
  // One strip of rows reads each panel once, so it may as well read it to its end.
  const int64_t pieces_ = packed_ && rows <= kTallestTile ? 1 : ceil_div(width, deepest_);
  const int64_t piece_depth_ = round_up(ceil_div(width, pieces_), 16);
  Buffer<float> copy_{1, copies_rows_ ? rows * padded_ : 0};
  Buffer<float> stage_{threads, dotted_ ? 4 * padded_ : packed_ ? 0 : (kBlockOutputs + kPanel) * piece_depth_};

  Range depth_of(int64_t piece) const {
    return {least(piece * piece_depth_, width), least((piece + 1) * piece_depth_, width)};
  }

  Rows plain(const View& weight, Range k) const {
    const int64_t pitch = weight.stride[0] * size_of(weight_dtype_);
    return {address(weight, weight_dtype_, 0, k.begin), nullptr, pitch, weight_dtype_, weight.stride[1],
            weight.shape[0], k.size()};
  }

  Lookahead lookahead(Block block, int64_t piece) const {
    const int64_t n = block.outputs.size(), each = packed_ ? kPanel : 1, bytes = size_of(weight_dtype_);
    if (n <= 0 || block.weight->stride[1] != each) return {};
    const Range k = depth_of(piece);
    return {address(*block.weight, weight_dtype_, block.outputs.begin / each, k.begin), k.size() * each * bytes,
            block.weight->stride[0] * bytes, ceil_div(n, each)};
  }

  const float* transposed(Block block, Range k, int64_t thread) const {
    float *panels = stage_[thread], *widened = panels + kBlockOutputs * piece_depth_;
    const Rows weight = plain(*block.weight, k);
    for (int64_t j = 0; j < round_up(block.outputs.size(), kUnit); j += kPanel) {
      const int64_t first = block.outputs.begin + j, n = greatest<int64_t>(0, least(kPanel, block.outputs.end - first));
      if (n == kPanel && weight.dtype == kFloat32 && weight.step == 1) {
        const float* from = reinterpret_cast<const float*>(weight[first]);
        transpose_panel(from, block.weight->stride[0], k.size(), panels + j * k.size());
        continue;
      }
      weight.stage(first, n, widened, k.size(), k.size());
      fill(widened + n * k.size(), (kPanel - n) * k.size(), 0.0f);
      transpose_panel(widened, k.size(), k.size(), panels + j * k.size());
    }
    return panels;
  }

  template <class T>
  void multiply_piece(const float* x, int64_t count, const T* panels, int64_t panel_pitch, int64_t outputs,
                      int64_t depth, float* c, bool add, Lookahead ahead) const {
    const int64_t strips = ceil_div(count, kTallestTile);
    const int64_t tiles = strips * outputs / (tile_vectors(count / strips) * kLanes);
    ahead.spread_over(tiles * greatest<int64_t>(1, depth / kTickEvery));
    for (int64_t strip = 0; strip < strips; ++strip) {
      const Range own = part_of(count, strips, strip);
      with_count<kTallestTile>(own.size(), [&](auto M) {
        // Only 16-bit weights are packed, and plain ones with so few rows go to `dot_rows`.
        auto product = strip_product<M.value, false, T>;
        if constexpr (sizeof(T) == 2) product = strips == 1 ? strip_product<M.value, true, T> : product;
        product(x + own.begin * x_pitch_, x_pitch_, panels, panel_pitch, outputs, depth, c + own.begin * kBlockOutputs,
                add, ahead);
      });
    }
  }
};

}  // namespace
}  // namespace uq
