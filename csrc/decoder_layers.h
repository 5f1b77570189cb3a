// A run of decoder layers in one call, so that a decode step does not return to Python between its kernels. Each
// layer is four products, the rotation of its heads, and attention over the paged cache.
#pragma once

#include "linear.h"
#include "split_heads.h"

namespace uq {
namespace {

// Rotates each row's queries and keys where they lie, and copies its keys and values to their slot, if it has one.
inline void finish_heads(const Pass& p, const Layer& layer, const Pages& pages) {
  const int64_t size = p.cos.shape[1], kv_heads = pages.k.shape[2], rows = p.projected.shape[0];
  const int64_t heads = p.projected.shape[1] / size - 2 * kv_heads;
  parallel_for(rows, threads_for(rows * p.projected.shape[1], p.attention.threads), [&](int64_t row, int64_t) {
    const float *cos = &at<const float>(p.cos, row), *sin = &at<const float>(p.sin, row);
    float *q = &at<float>(p.projected, row), *k = q + heads * size, *v = k + kv_heads * size;
    for (int64_t h = 0; h < heads; ++h) rotate_head(q + h * size, size, layer.q_norm, layer.head_eps, cos, sin);
    for (int64_t h = 0; h < kv_heads; ++h) rotate_head(k + h * size, size, layer.k_norm, layer.head_eps, cos, sin);
    const int64_t slot = at<const int32_t>(p.slots, row);
    for (int64_t h = 0; slot >= 0 && slot < pages.k.shape[0] && h < kv_heads; ++h) {
      widen(k + h * size, 1, size, &at<float>(pages.k, slot, 0, h));
      widen(v + h * size, 1, size, &at<float>(pages.v, slot, 0, h));
    }
  });
}

template <class Attend>
void decoder_layers(const Pass& p, Attend attend) {
  auto multiply = [&](Linear product, const View& x, const View& out, const View& residual) {
    product.x = x, product.out = out, product.residual = residual, product.threads = p.attention.threads;
    FusedLinear(product).run();
  };
  for (int64_t i = 0; i < p.count; ++i) {
    const Layer& layer = p.layers[i];
    multiply(layer.project, p.x, p.projected, {});
    finish_heads(p, layer, p.pages[i]);
    Attention attention = p.attention;
    attention.k = p.pages[i].k, attention.v = p.pages[i].v, attention.mass = p.pages[i].mass;
    attention.scale = layer.scale, attention.window = p.pages[i].window;
    attend(attention);
    multiply(layer.mix, attention.out, p.x, p.x);
    multiply(layer.expand, p.x, p.expanded, {});
    multiply(layer.contract, p.expanded, p.x, p.x);
  }
}

}  // namespace
}  // namespace uq
