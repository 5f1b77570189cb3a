// What the binding and the kernels share. Plain data only: an inline function here would be compiled once
// per instruction set, and the linker could hand the AVX-512 copy to every caller.
#pragma once

#include <cstdint>

namespace uq {

// The 8-bit ones are for a KV cache only.
enum Dtype : int64_t { kFloat32, kBFloat16, kFloat16, kFloat8E4M3, kFloat8E5M2 };

// A tensor of up to four dimensions, strides in elements. `data` is null for None.
struct View {
  void* data;
  int64_t shape[4];
  int64_t stride[4];
};

// Shapes and dtypes were checked before; the values inside the tensors were not. The structs here are
// those that the binding fills by itself. Any other kernel's struct stands in its own header.

// The three attention ops. `out` lies in memory as [B, Q, H, D].
// - With `v` and `out` null this is attention_mass, and `lse` is an input.
// - With `row_starts` it is packed_attention. Then `k` and `v` are the cache, `kv_len` is prefix_len, and `q`,
//   `out`, `lse` and `positions` have one axis of rows in place of [B, Q].
struct Attention {
  View q, k, v, out, lse, key_mask, kv_len, mass, row_weight, positions, sinks, block_table;
  View own_k, own_v, row_starts, sequence, row_mask, mass_rows;  // for packed_attention only
  double scale, softcap;                                         // a softcap of 0 is none
  int64_t causal, window;                                        // a window of 0 is none
  int64_t dtype, cache_dtype, threads;                           // `cache_dtype` is that of `k` and `v`
};

struct TokenStats {
  View logits, targets, entropy, logprob, logsumexp;
  int64_t dtype, threads;
};

enum Activation : int64_t { kIdentity, kRelu, kSilu, kGelu, kGeluTanh, kQuickGelu };

// Up to three weights that multiply the same rows. Their results lie side by side in `out`, whose last stride is 1.
// If `gated` there are two, and the first one's activated result multiplies the second one's.
// A weight is [N, K], or is packed as a contiguous [2 * ceil(N / 32), K, 16] of a 16-bit dtype.
struct Linear {
  View x, out, residual, norm_weight, norm_bias, weight[3], bias[3];
  double eps;
  int64_t centre, activation, gated, outputs[3];  // `centre` makes the norm LayerNorm, and `outputs` has each N
  int64_t weight_dtype, dtype, threads;
};

// All are float32, with a last stride of 1. `projected` is [B * T, (H + 2 * Hkv) * D], and is used up. `cos` and
// `sin` are [B or 1, T, D], and `q` is [B, H, T, D]. `k` and `v` are [B, Hkv, N, D], and their last T slots are written.
struct SplitHeads {
  View projected, cos, sin, q_norm, k_norm, q, k, v;
  double eps;
  int64_t threads;
};

// One decoder layer, in float32. The products have their weights, and the pass gives them their rows.
struct Layer {
  Linear project, mix, expand, contract;
  View q_norm, k_norm;
  double head_eps, scale;
};

// What differs between the layers' attention in one pass. `k` and `v` are [slots, 1, Hkv, D].
struct Pages {
  View k, v, mass;
  int64_t window;
};

// T rows through `count` layers. `x` [T, hidden] is changed in place. The next two are room for the products, and
// `attention` reads its queries and own keys from `projected`. Its `out` is [T, H * D]. `cos` and `sin` are [T, D].
struct Pass {
  View x, projected, expanded, cos, sin, slots;
  Attention attention;
  const Layer* layers;
  const Pages* pages;
  int64_t count;
};

struct TopkMask {
  View scores, eligible, mask;
  double ratio;
  int64_t dtype, threads;
};

struct BeamRerank {
  View confidence, span_ids, valid, index, accepted, beam_confidence;
  double threshold;
  int64_t mean, dtype, threads;
};

// A kernel takes one struct: `views` views, then `reals` doubles, and then int64_t up to `bytes`.
struct Kernel {
  const char* name;
  void (*run)(const void* arguments);
  int64_t views, reals, bytes;
};

using Kernels = Kernel[];  // ends with a null name

// Each is kernels.cpp, compiled with that set's flags.
extern const Kernels avx512, avx2, neon, portable;

}  // namespace uq
