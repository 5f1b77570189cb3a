// The register-tiled matrix products behind attention and linear_token_stats.
//
// A few rows are multiplied with the big operand where it lies, vectorised along its rows (`dot_rows`,
// `mix_rows`). Many rows lie one to a lane, and the big operand is broadcast to them (`lane_product`): it
// never needs transposing, and a softmax over the result needs no horizontal step.
#pragma once

#include "runtime.h"

namespace uq {
namespace {

// `count` rows of `width` elements, anywhere in memory: the visible keys of a head, or rows of a weight.
template <class T>
struct Rows {
  const T* base;
  const int64_t* offsets;  // of each row from `base`; if null, rows are `pitch` apart
  int64_t pitch, step, count, width;

  const T* operator[](int64_t row) const { return base + (offsets ? offsets[row] : row * pitch); }

  // Whether whole vectors can be loaded in place.
  bool loadable() const { return step == 1 && width % kLanes == 0; }

  // Rows [begin, begin + n) as floats, each padded with zeros up to `padded`.
  void stage(int64_t begin, int64_t n, float* to, int64_t to_pitch, int64_t padded) const {
    for (int64_t i = 0; i < n; ++i, to += to_pitch) {
      widen((*this)[begin + i], step, width, to);
      for (int64_t d = width; d < padded; ++d) to[d] = 0;
    }
  }

  // The hardware cannot guess the next visible key or page, and it stops at every 4 KiB.
  UQ_INLINE void prefetch(int64_t begin, int64_t end) const {
    if (step != 1) return;
    for (int64_t row = begin; row < least(end, count); ++row) {
      const char* p = reinterpret_cast<const char*>((*this)[row]);
      for (int64_t byte = 0; byte < width * int64_t(sizeof(T)); byte += kCacheLine) __builtin_prefetch(p + byte);
    }
  }
};

// Up to this many rows count as few.
constexpr int64_t kFewRows = kLanes == 16 ? 12 : 8;

template <int N>
struct Count {
  static constexpr int value = N;
};

// Cuts `n` into tiles of at most 3, none of 1 unless n is 1, and calls body(first, Count<size>).
template <class Body>
UQ_INLINE void in_threes(int64_t n, Body body) {
  if (n == 1) return body(0, Count<1>{});
  int64_t i = 0;
  for (; n - i > 4 || n - i == 3; i += 3) body(i, Count<3>{});
  for (; i < n; i += 2) body(i, Count<2>{});
}

// out[r][j] = x[r] . y[j] for R rows of x and four of y. Meanwhile the four rows `next` are prefetched.
template <int R, class T>
UQ_INLINE void dot_tile(const float* x, int64_t x_pitch, const T* const* y, int64_t width, float* out,
                        int64_t out_pitch) {
  Vec sum[R][4] = {};
  for (int64_t d = 0; d < width; d += kLanes) {
    Vec row[R];
    UQ_UNROLL for (int r = 0; r < R; ++r) row[r] = load(x + r * x_pitch + d);
    UQ_UNROLL for (int j = 0; j < 4; ++j) {
      Vec other = load(y[j] + d);
      UQ_UNROLL for (int r = 0; r < R; ++r) sum[r][j] = fma(row[r], other, sum[r][j]);
    }
  }
  UQ_UNROLL for (int r = 0; r < R; ++r) {
    store(out + r * out_pitch, sum4(sum[r][0], sum[r][1], sum[r][2], sum[r][3]));
  }
}

// out[r][j] = x[r] . y[span.begin + j], with up to three more columns of junk. The rows of x are padded
// with zeros to whole vectors, and `stage` holds four of them.
template <class T>
void dot_rows(const float* x, int64_t x_pitch, int64_t rows, const Rows<T>& y, Range span, float* out,
              int64_t out_pitch, float* stage) {
  const int64_t width = round_up(y.width, kLanes);
  const int64_t ahead = round_up(ceil_div(4096, width * sizeof(T)), 4);
  // 16-bit rows that several tiles read are widened once.
  const bool in_place = y.loadable() && (sizeof(T) == 4 || rows <= 3);
  for (int64_t j = span.begin; j < span.end; j += 4, out += 4) {
    const int64_t n = least<int64_t>(4, span.end - j);
    auto multiply = [&](auto* const* four) {
      in_threes(rows, [&](int64_t r, auto tile) {
        y.prefetch(j + ahead + 4 * r / rows, j + ahead + 4 * (r + tile.value) / rows);
        dot_tile<tile.value>(x + r * x_pitch, x_pitch, four, width, out + r * out_pitch, out_pitch);
      });
    };
    if (in_place) {
      const T* four[4];
      UQ_UNROLL for (int64_t i = 0; i < 4; ++i) four[i] = y[j + least(i, n - 1)];
      multiply(four);
    } else {
      y.stage(j, n, stage, width, width);
      const float* four[4];
      UQ_UNROLL for (int64_t i = 0; i < 4; ++i) four[i] = stage + least(i, n - 1) * width;
      multiply(four);
    }
  }
}

// out[r][d...] += sum over j < n of p[r][j] * y[j][d...], for R rows and V vectors.
template <int R, int V, class T>
UQ_INLINE void mix_tile(const float* p, int64_t p_pitch, const T* const* y, int64_t n, int64_t d, float* out,
                        int64_t out_pitch) {
  Vec sum[R][V] = {};
  for (int64_t j = 0; j < n; ++j) {
    Vec weight[R];
    UQ_UNROLL for (int r = 0; r < R; ++r) weight[r] = splat(p[r * p_pitch + j]);
    UQ_UNROLL for (int i = 0; i < V; ++i) {
      Vec value = load(y[j] + d + i * kLanes);
      UQ_UNROLL for (int r = 0; r < R; ++r) sum[r][i] = fma(weight[r], value, sum[r][i]);
    }
  }
  UQ_UNROLL for (int r = 0; r < R; ++r) {
    UQ_UNROLL for (int i = 0; i < V; ++i) {
      float* to = out + r * out_pitch + d + i * kLanes;
      store(to, load(to) + sum[r][i]);
    }
  }
}

constexpr int64_t kMixBlock = 16;

// out[r] += sum over j of p[r][j] * y[span.begin + j]. `stage` holds kMixBlock padded rows of y.
template <class T>
void mix_rows(const float* p, int64_t p_pitch, int64_t rows, const Rows<T>& y, Range span, float* out,
              int64_t out_pitch, float* stage) {
  const int64_t width = round_up(y.width, kLanes);
  const int64_t share = ceil_div(kMixBlock, ceil_div(rows, 3) * ceil_div(width, 4 * kLanes));
  const bool in_place = y.loadable() && (sizeof(T) == 4 || rows <= 3);
  for (int64_t j = span.begin; j < span.end; j += kMixBlock, p += kMixBlock) {
    const int64_t n = least(kMixBlock, span.end - j);
    int64_t fetched = j + kMixBlock;
    auto multiply = [&](auto* const* block) {
      in_threes(rows, [&](int64_t r, auto tile) {
        auto run = [&](auto vectors, int64_t d) {
          y.prefetch(fetched, least(fetched + share, j + 2 * kMixBlock));
          fetched += share;
          mix_tile<tile.value, vectors.value>(p + r * p_pitch, p_pitch, block, n, d, out + r * out_pitch, out_pitch);
        };
        int64_t d = 0;
        for (; d + 4 * kLanes <= width; d += 4 * kLanes) run(Count<4>{}, d);
        for (; d < width; d += kLanes) run(Count<1>{}, d);
      });
    };
    if (in_place) {
      const T* block[kMixBlock];
      for (int64_t i = 0; i < n; ++i) block[i] = y[j + i];
      multiply(block);
    } else {
      y.stage(j, n, stage, width, width);
      const float* block[kMixBlock];
      for (int64_t i = 0; i < n; ++i) block[i] = stage + i * width;
      multiply(block);
    }
  }
}

// The broadcast operand of `lane_product` must have a multiple of this many rows.
constexpr int64_t kLaneRows = 8;

// c[m] = init(c[m], i) + sum over k < depth of a[m * a_pitch + k * a_step] * b[k], for m < rows.
// Rows of b and c are V vectors long, and `init` gets each vector of c with its index i < V.
template <int V, class Init>
__attribute__((noinline)) void lane_product(const float* a, int64_t a_pitch, int64_t a_step, int64_t rows,
                                            const float* b, int64_t depth, float* c, Init init) {
  constexpr int M = kRegisters == 32 || V == 1 ? 8 : 4;
  for (int64_t first = 0; first < rows; first += M, a += M * a_pitch, c += M * V * kLanes) {
    Vec sum[M][V] = {};
#pragma GCC unroll 2
    for (int64_t k = 0; k < depth; ++k) {
      Vec lanes[V];
      UQ_UNROLL for (int i = 0; i < V; ++i) lanes[i] = load(b + (k * V + i) * kLanes);
      UQ_UNROLL for (int m = 0; m < M; ++m) {
        Vec x = splat(a[m * a_pitch + k * a_step]);
        UQ_UNROLL for (int i = 0; i < V; ++i) sum[m][i] = fma(x, lanes[i], sum[m][i]);
      }
    }
    UQ_UNROLL for (int m = 0; m < M; ++m) {
      UQ_UNROLL for (int i = 0; i < V; ++i) {
        float* to = c + (m * V + i) * kLanes;
        store(to, init(to, i, sum[m][i]));
      }
    }
  }
}

constexpr auto overwrite = [](const float*, int, Vec sum) { return sum; };
constexpr auto accumulate = [](const float* c, int, Vec sum) { return load(c) + sum; };

}  // namespace
}  // namespace uq
