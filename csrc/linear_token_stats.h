// token_stats of hidden @ weight.T. Threads share out the vocabulary, so the weight is read once; the
// logits of a block of it are made for all rows, folded into each row's softmax, and forgotten.
#pragma once

#include "products.h"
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
      fill(parts[split], rows, Softmax{});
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
  // A tile of kDepth packed columns of `hidden` stays in the first-level cache for a block of tokens.
  static constexpr int64_t kBlock = 64, kDepth = 2048 / kLanes, kStagePitch = kDepth + 16;

  const LinearTokenStats& a;
  const int64_t rows = a.hidden.shape[0], width = a.hidden.shape[1], vocabulary = a.weight.shape[0];
  const bool few = rows <= kFewRows;
  const int64_t vectors = ceil_div(rows, kLanes), padded = round_up(width, kLanes);
  const int64_t threads = threads_for(rows * width * vocabulary, a.threads);
  const int64_t blocks = ceil_div(vocabulary, kBlock), splits = least(blocks, threads == 1 ? 1 : 8 * threads);

  // Few rows lie one after another. Many are cut into tiles of up to three vectors, each [width][its rows].
  Buffer<float> hidden{1, (few ? rows : vectors * kLanes) * padded};
  Buffer<float> stage{threads, greatest(4 * padded, kBlock* kStagePitch)};
  Buffer<float> lanes{threads, few ? 0 : kBlock*vectors*kLanes}, logits{threads, rows*kBlock};
  Buffer<float> target_logit{1, rows};
  Buffer<Softmax> parts{splits, rows};

  void pack_hidden() {
    fill(hidden[0], hidden.pitch, 0.0f);
    auto pack = [&](int64_t row, float* to, int64_t step) {
      widen(address(a.hidden, a.dtype, row), a.dtype, a.hidden.stride[1], width, stage[0]);
      for (int64_t d = 0; d < width; ++d) to[d * step] = stage[0][d];
    };
    for (int64_t row = 0; few && row < rows; ++row) pack(row, hidden[0] + row * padded, 1);
    if (few) return;
    in_threes(vectors, [&](int64_t vector, auto count) {
      const int64_t first = vector * kLanes, size = count.value * kLanes;
      for (int64_t i = 0; i < least(size, rows - first); ++i) pack(first + i, hidden[0] + first * width + i, size);
    });
  }

  // `n` columns of the weight, from `first`.
  Rows columns(int64_t first, int64_t n) const {
    const int64_t pitch = a.weight.stride[0] * size_of(a.dtype);
    return {address(a.weight, a.dtype, 0, first), nullptr, pitch, a.dtype, a.weight.stride[1], vocabulary, n};
  }

  void multiply_few(Range tokens, int64_t thread) {
    dot_rows(hidden[0], rows, columns(0, width), tokens, logits[thread], kBlock, stage[thread]);
  }

  void multiply_many(Range tokens, int64_t thread) {
    const int64_t n = tokens.size();
    const Vec ones[3] = {splat(1), splat(1), splat(1)};
    for (int64_t d = 0; d < width; d += kDepth) {
      const int64_t depth = least(kDepth, width - d);
      columns(d, depth).stage(tokens.begin, n, stage[thread], kStagePitch, depth);
      fill(stage[thread] + n * kStagePitch, (round_up(n, kLaneRows) - n) * kStagePitch, 0.0f);
      const int64_t next_column = d + depth < width ? d + depth : 0,
                    next_token = next_column ? tokens.begin : tokens.end;
      const Rows next = columns(next_column, least(kDepth, width - next_column));
      in_threes(vectors, [&](int64_t vector, auto count) {
        const float* b = hidden[0] + (vector * width + d * count.value) * kLanes;
        float* c = lanes[thread] + vector * kLanes * kBlock;
        const Range soon = share_of({next_token, next_token + kBlock}, vectors, vector, count.value);
        lane_product<count.value>(stage[thread], kStagePitch, 1, n, b, depth, c, d ? ones : nullptr, next, soon);
      });
    }
    in_threes(vectors, [&](int64_t vector, auto count) {
      const int64_t first = vector * kLanes, size = count.value * kLanes;
      const float* from = lanes[thread] + first * kBlock;
      for (int64_t i = 0; i < least(size, rows - first); ++i) {
        for (int64_t j = 0; j < n; ++j) logits[thread][(first + i) * kBlock + j] = from[j * size + i];
      }
    });
  }

  void fold(Range tokens, float* x, Softmax* softmax) {
    const int64_t n = tokens.size();
    float bias[kBlock];
    if (a.bias.data) widen(address(a.bias, a.dtype, tokens.begin), a.dtype, a.bias.stride[0], n, bias);
    for (int64_t row = 0; row < rows; ++row, x += kBlock) {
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
