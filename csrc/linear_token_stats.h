// token_stats of hidden @ weight.T. Threads share out the vocabulary. The logits of a block of it are made for
// many rows at once, folded into each row's softmax, and forgotten.
#pragma once

#include "token_stats.h"
#include "weight_product.h"

namespace uq {
namespace {

struct LinearTokenStats {
  View hidden, weight, targets, bias, entropy, logprob, logsumexp;
  double softcap;
  int64_t dtype, threads;
};

class LogitStats {
 public:
  explicit LogitStats(const LinearTokenStats& arguments) : a(arguments) {}

  void run() {
    product.read_rows([](float*) {});
    fill(target_logit[0], product.rows, kNaN);
    product.each_share([&](const Share& share) {
      fill(parts[share.split] + share.rows.begin, share.rows.size(), Softmax{});
      const int64_t end = least(share.units.end * kUnit, vocabulary);
      auto block_at = [&](int64_t token) { return Block{&a.weight, {token, least(token + kBlockOutputs, end)}}; };
      for (int64_t token = share.units.begin * kUnit; token < end; token += kBlockOutputs) {
        product.multiply(share, block_at(token), block_at(token + kBlockOutputs), logits[share.thread]);
        fold(share, block_at(token).outputs);
      }
    });
    for (int64_t row = 0; row < product.rows; ++row) {
      for (int64_t split = 1; split < product.splits; ++split) parts[0][row].merge(parts[split][row]);
      parts[0][row].write(a, row, target_logit[0][row]);
    }
  }

 private:
  static_assert(kBlockOutputs % Softmax::kStep == 0);

  const LinearTokenStats& a;
  const int64_t vocabulary = a.weight.shape[0];
  WeightProduct product{a.hidden, a.dtype, a.weight, a.dtype, ceil_div(vocabulary, kUnit), a.threads, false};
  Buffer<float> logits{product.threads, product.most_rows() * kBlockOutputs}, target_logit{1, product.rows};
  Buffer<Softmax> parts{product.splits, product.rows};

  void fold(const Share& share, Range tokens) {
    const int64_t n = tokens.size();
    float bias[kBlockOutputs], *x = logits[share.thread];
    if (a.bias.data) widen(address(a.bias, a.dtype, tokens.begin), a.dtype, a.bias.stride[0], n, bias);
    for (int64_t row = share.rows.begin; row < share.rows.end; ++row, x += kBlockOutputs) {
      for (int64_t j = 0; a.bias.data && j < n; ++j) x[j] += bias[j];
      for (int64_t j = 0; a.softcap && j < n; j += kLanes) store(x + j, soft_cap(load(x + j), a.softcap));
      const int64_t target = target_of(a.targets, row, vocabulary);
      if (target >= tokens.begin && target < tokens.end) target_logit[0][row] = x[target - tokens.begin];
      parts[share.split][row].add_padding(x, n);
    }
  }
};

}  // namespace
}  // namespace uq
