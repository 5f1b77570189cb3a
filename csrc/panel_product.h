// The product of a linear layer with tens or hundreds of rows. BLAS repacks the weight at every call, which so
// few rows do not repay. Here the rows are transposed into the lanes, and the weight is broadcast from where
// it lies.
#pragma once

#include "products.h"

namespace uq {
namespace {

// In vectors. With the sums below, a tile fills the registers.
constexpr int kWidestTile = kRegisters == 32 ? 4 : 3;

// Calls body(Count<n>), for 1 <= n <= Most.
template <int Most, class Body>
UQ_INLINE void with_count(int64_t n, Body body) {
  if constexpr (Most > 1) {
    if (n < Most) return with_count<Most - 1>(n, body);
  }
  body(Count<Most>{});
}

// to[j][i] = from[i][j], for i < rows and j < columns.
UQ_NOINLINE void transpose(const float* from, int64_t from_pitch, int64_t rows, int64_t columns, float* to,
                           int64_t to_pitch) {
  const int64_t whole_rows = rows / 4 * 4, whole_columns = columns / 4 * 4;
  for (int64_t i = 0; i < whole_rows; i += 4) {
    for (int64_t j = 0; j < whole_columns; j += 4) {
      Quad x[4];
      UQ_UNROLL for (int k = 0; k < 4; ++k) x[k] = read_as<Quad>(from + (i + k) * from_pitch + j);
      const Quad even[2] = {pick<0, 4, 1, 5>(x[0], x[2]), pick<2, 6, 3, 7>(x[0], x[2])};
      const Quad odd[2] = {pick<0, 4, 1, 5>(x[1], x[3]), pick<2, 6, 3, 7>(x[1], x[3])};
      UQ_UNROLL for (int k = 0; k < 2; ++k) {
        store(to + (j + 2 * k) * to_pitch + i, pick<0, 4, 1, 5>(even[k], odd[k]));
        store(to + (j + 2 * k + 1) * to_pitch + i, pick<2, 6, 3, 7>(even[k], odd[k]));
      }
    }
  }
  for (int64_t i = 0; i < rows; ++i) {
    for (int64_t j = i < whole_rows ? whole_columns : 0; j < columns; ++j) {
      to[j * to_pitch + i] = from[i * from_pitch + j];
    }
  }
}

// c[m] = sum over k < depth of a[m * a_pitch + k] * b[k], plus c[m] if `add`, for m < rows, a multiple of 24.
// Rows of b and c are V vectors long. Meanwhile the rows `soon` of `next` go to the second-level cache: at a
// pitch of 4 KiB they would evict each other from the first.
template <int V>
UQ_NOINLINE void panel_product(const float* a, int64_t a_pitch, int64_t rows, const float* b, int64_t depth, float* c,
                               bool add, const Rows& next, Range soon) {
  constexpr int M = least(12, kRegisters * 3 / 4 / V);
  constexpr int64_t kLine = kCacheLine / sizeof(float);
  const int64_t bytes = size_of(next.dtype), pitch = next.pitch;
  for (int64_t first = 0; first < rows; first += M, a += M * a_pitch, c += M * V * kLanes) {
    const Range ahead = share_of(soon, rows, first, M);
    const char* wanted = next.base + ahead.begin * pitch;
    Vec sum[M][V] = {};
    for (int64_t line = 0; line < depth; line += kLine) {
      for (int64_t i = 0; i < ahead.size(); ++i) __builtin_prefetch(wanted + i * pitch + line * bytes, 0, 2);
#pragma GCC unroll 2
      for (int64_t k = line, end = least(line + kLine, depth); k < end; ++k) {
        Vec lanes[V];
        UQ_UNROLL for (int i = 0; i < V; ++i) lanes[i] = load(b + (k * V + i) * kLanes);
        UQ_UNROLL for (int m = 0; m < M; ++m) {
          const Vec x = splat(a[m * a_pitch + k]);
          UQ_UNROLL for (int i = 0; i < V; ++i) sum[m][i] = fma(x, lanes[i], sum[m][i]);
        }
      }
    }
    UQ_UNROLL for (int m = 0; m < M; ++m) {
      UQ_UNROLL for (int i = 0; i < V; ++i) {
        float* to = c + (m * V + i) * kLanes;
        store(to, add ? load(to) + sum[m][i] : sum[m][i]);
      }
    }
  }
}

}  // namespace
}  // namespace uq
