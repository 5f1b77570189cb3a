// token_stats of hidden @ weight.T. Threads share out the vocabulary, so the weight is read once; the
// logits of a block of it are made for all rows, folded into each row's softmax, and forgotten.
#pragma once

#include "panel_product.h"
#include "token_stats.h"

namespace uq {
namespace {

class Linear {
 public:
  explicit Linear(const LinearTokenStats& arguments) : a(arguments) {}

  void run() {
    pack_hidden();
    fill(target_logit[0], rows, kNaN);
    parallel_for(splits, threads, [&](int64_t split, int64_t thread) {
      if (!a.product.data) fill(parts[split], rows, Softmax{});
      const Range span = part_of(blocks, splits, split);
      for (int64_t block = span.begin; block < span.end; ++block) {
        const Range tokens = {block * kBlock, least((block + 1) * kBlock, vocabulary)};
        few ? multiply_few(tokens, thread) : multiply_many(tokens, thread);
        fold(tokens, logits[thread], parts[split]);
      }
    });
    if (a.product.data) return;
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t split = 1; split < splits; ++split) parts[0][row].merge(parts[split][row]);
      parts[0][row].write(a, row, target_logit[0][row]);
    }
  }

 private:
  // A panel of the weight, kBlock tokens by up to kDepth columns, meets every tile of `hidden` while it is in
  // the second-level cache. The next panel is fetched meanwhile.
  static constexpr int64_t kBlock = 48, kDepth = 512, kStagePitch = kDepth + 16;
  static constexpr int64_t kPiece = 80;  // columns of `hidden` that are transposed at once
  static constexpr int64_t kLogitPitch = round_up(kBlock, Softmax::kStep);

  const LinearTokenStats& a;
  const int64_t rows = a.hidden.shape[0], width = a.hidden.shape[1], vocabulary = a.weight.shape[0];
  const bool few = rows <= kFewRows;
  const int64_t vectors = ceil_div(rows, kLanes), padded = round_up(width, kLanes);
  const int64_t tiles = ceil_div(vectors, kWidestTile);
  const int64_t panel_depth = round_up(ceil_div(width, ceil_div(width, kDepth)), 16);
  const int64_t threads = threads_for(rows * width * vocabulary, a.threads);
  const int64_t blocks = ceil_div(vocabulary, kBlock);
  // A split's first panel is not fetched ahead, so splits are not short.
  const int64_t splits = least(blocks, threads * greatest<int64_t>(1, least<int64_t>(8, blocks / (16 * threads))));

  // Few rows lie one after another. Many are cut into tiles, each [width][its rows].
  Buffer<float> hidden{1, (few ? rows : vectors * kLanes) * padded};
  Buffer<float> stage{threads, greatest(4 * padded, few ? 0 : kBlock * kStagePitch)};
  Buffer<float> lanes{threads, few ? 0 : kBlock*vectors*kLanes}, logits{threads, rows*kLogitPitch};
  Buffer<float> target_logit{1, rows};
  Buffer<Softmax> parts{splits, rows};

  Range rows_of(int64_t tile) const {
    const Range span = part_of(vectors, tiles, tile);
    return {span.begin * kLanes, span.end * kLanes};
  }

  void pack_hidden() {
    const int64_t pitch = a.hidden.stride[0] * size_of(a.dtype);
    if (few) {
      const Rows all = {address(a.hidden, a.dtype, 0), nullptr, pitch, a.dtype, a.hidden.stride[1], rows, width};
      return all.stage(0, rows, hidden[0], padded, padded);
    }
    const int64_t pieces = ceil_div(width, kPiece);
    parallel_for(tiles * pieces, threads, [&](int64_t task, int64_t thread) {
      const Range own = rows_of(task / pieces);
      const int64_t d = task % pieces * kPiece, n = least(kPiece, width - d), real = least(own.end, rows) - own.begin;
      const Rows piece = {address(a.hidden, a.dtype, 0, d), nullptr, pitch, a.dtype, a.hidden.stride[1], rows, n};
      piece.stage(own.begin, real, stage[thread], kPiece, n);
      fill(stage[thread] + real * kPiece, (own.size() - real) * kPiece, 0.0f);
      transpose(stage[thread], kPiece, own.size(), n, hidden[0] + own.begin * width + d * own.size(), own.size());
    });
  }

  // `n` columns of the weight, from `first`.
  Rows columns(int64_t first, int64_t n) const {
    const int64_t pitch = a.weight.stride[0] * size_of(a.dtype);
    return {address(a.weight, a.dtype, 0, first), nullptr, pitch, a.dtype, a.weight.stride[1], vocabulary, n};
  }

  void multiply_few(Range tokens, int64_t thread) {
    dot_rows(hidden[0], rows, columns(0, width), tokens, logits[thread], kLogitPitch, stage[thread]);
  }

  void multiply_many(Range tokens, int64_t thread) {
    const int64_t n = tokens.size();
    const bool in_place = a.dtype == kFloat32 && a.weight.stride[1] == 1 && n == kBlock;
    for (int64_t d = 0; d < width; d += panel_depth) {
      const int64_t depth = least(panel_depth, width - d);
      const float* panel = stage[thread];
      if (in_place) {
        panel = &at<const float>(a.weight, tokens.begin, d);
      } else {
        columns(d, depth).stage(tokens.begin, n, stage[thread], kStagePitch, depth);
        fill(stage[thread] + n * kStagePitch, (kBlock - n) * kStagePitch, 0.0f);
      }
      const int64_t next_column = d + depth < width ? d + depth : 0, next = next_column ? tokens.begin : tokens.end;
      const Range next_tokens = {next, least(next + kBlock, vocabulary)};
      for (int64_t tile = 0; tile < tiles; ++tile) {
        const Range own = rows_of(tile);
        with_count<kWidestTile>(own.size() / kLanes, [&](auto count) {
          panel_product<count.value>(panel, in_place ? a.weight.stride[0] : kStagePitch, kBlock,
                                     hidden[0] + own.begin * width + d * own.size(), depth,
                                     lanes[thread] + own.begin * kBlock, d > 0, columns(next_column, depth),
                                     share_of(next_tokens, tiles, tile, 1));
        });
      }
    }
    for (int64_t tile = 0; tile < tiles; ++tile) {
      const Range own = rows_of(tile);
      transpose(lanes[thread] + own.begin * kBlock, own.size(), n, least(own.end, rows) - own.begin,
                logits[thread] + own.begin * kLogitPitch, kLogitPitch);
    }
  }

  void fold(Range tokens, float* x, Softmax* softmax) {
    const int64_t n = tokens.size();
    float bias[kBlock];
    if (a.bias.data) widen(address(a.bias, a.dtype, tokens.begin), a.dtype, a.bias.stride[0], n, bias);
    for (int64_t row = 0; row < rows; ++row, x += kLogitPitch) {
      for (int64_t j = 0; a.bias.data && j < n; ++j) x[j] += bias[j];
      for (int64_t j = 0; a.softcap && j < n; j += kLanes) store(x + j, soft_cap(load(x + j), a.softcap));
      if (a.product.data) {
        __builtin_memcpy(&at<float>(a.product, row, tokens.begin), x, n * sizeof(float));
        continue;
      }
      const int64_t target = target_of(a.targets, row, vocabulary);
      if (target >= tokens.begin && target < tokens.end) target_logit[0][row] = x[target - tokens.begin];
      softmax[row].add_padding(x, n);
    }
  }
};

}  // namespace
}  // namespace uq
