// Copies a float32 weight into the 16-bit panels that weight_product.h streams, and finds out in the same pass
// whether that changed any value. Without the copying, the same pass tells whether a copy is still up to date.
#pragma once

#include "weight_product.h"

namespace uq {
namespace {

// `weight` is float32 [N, K], and `panels` is [at least N / 16, K, 16], contiguous and of a 16-bit `dtype`. `inexact` is
// one bool. If it gets set, the panels are left unfinished. With `compare` they are only read.
struct Narrow {
  View weight, panels, inexact;
  int64_t compare, dtype, threads;
};

template <class T>
void narrow(const Narrow& a) {
  const int64_t outputs = a.weight.shape[0], width = a.weight.shape[1], size = kPanel * width;
  const int64_t threads = threads_for(4 * outputs * width, a.threads);
  const Buffer<float> rows(threads, size), panels(threads, size);
  uint8_t* inexact = static_cast<uint8_t*>(a.inexact.data);
  parallel_for(a.panels.shape[0], threads, [&](int64_t index, int64_t thread) {
    if (__atomic_load_n(inexact, __ATOMIC_RELAXED)) return;
    const int64_t n = greatest<int64_t>(0, least(kPanel, outputs - index * kPanel));
    float* __restrict panel = panels[thread];
    T* __restrict to = &at<T>(a.panels, index);
    if (n == kPanel && a.weight.stride[1] == 1) {
      transpose_panel(&at<const float>(a.weight, index * kPanel), a.weight.stride[0], width, panel);
    } else {
      for (int64_t i = 0; i < n; ++i) {
        widen(&at<const float>(a.weight, index * kPanel + i), a.weight.stride[1], width, rows[thread] + i * width);
      }
      fill(rows[thread] + n * width, size - n * width, 0.0f);
      transpose_panel(rows[thread], width, width, panel);
    }
    if (!a.compare) {
      for (int64_t j = 0; j < size; ++j) assign(to[j], panel[j]);
    }
    Ints changed = {};
    for (int64_t j = 0; j < size; j += kLanes) changed |= load(to + j) != load(panel + j);
    for (int i = 0; i < kLanes; ++i) {
      if (changed[i]) __atomic_store_n(inexact, 1, __ATOMIC_RELAXED);
    }
  });
}

}  // namespace
}  // namespace uq
