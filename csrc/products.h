// The register-tiled matrix products behind attention and the linear layers.
//
// A few rows are multiplied with the big operand where it lies, vectorised along its rows (`dot_rows`,
// `mix_rows`). Many rows lie one to a lane, and the big operand is broadcast to them (`lane_product`): it
// never needs transposing, and a softmax over the result needs no horizontal step.
#pragma once

#include "runtime.h"

namespace uq {
namespace {

// `count` rows of `width` elements, anywhere in memory: the visible keys of a head, or rows of a weight.
struct Rows {
  const char* base;
  const int64_t* offsets;  // of each row from `base`, in bytes; if null, rows are `pitch` bytes apart
  int64_t pitch, dtype, step, count, width;

  const char* operator[](int64_t row) const { return base + (offsets ? offsets[row] : row * pitch); }

  // Rows [begin, begin + n) as floats, each padded with zeros up to `padded`.
  UQ_NOINLINE void stage(int64_t begin, int64_t n, float* to, int64_t to_pitch, int64_t padded) const {
    with_cache_type(dtype, [&, rows = *this](auto x) {
      for (int64_t i = 0; i < n; ++i) {
        widen(reinterpret_cast<const decltype(x)*>(rows[begin + i]), rows.step, rows.width, to + i * to_pitch);
      }
    });
    for (int64_t i = 0; padded > width && i < n; ++i) fill(to + i * to_pitch + width, padded - width, 0.0f);
  }

  int64_t row_bytes() const { return width * size_of(dtype); }

  UQ_INLINE void prefetch(Range span) const {
    for (int64_t row = span.begin; step == 1 && row < least(span.end, count); ++row) {
      for (int64_t byte = 0; byte < row_bytes(); byte += kCacheLine) __builtin_prefetch((*this)[row] + byte);
    }
  }
};

// Walks through rows from inside a product's innermost loop, so that memory and arithmetic overlap. The
// hardware cannot guess the next visible key or page, and its own prefetching stops at every 4 KiB.
class Prefetcher {
 public:
  // Covers a row in `ticks` ticks.
  Prefetcher(const Rows& rows, int64_t ticks)
      : rows_(rows), bytes_(rows.row_bytes()), step_(ceil_div(bytes_, greatest<int64_t>(ticks, 1))) {}

  UQ_INLINE void seek(int64_t row) {
    row_ = row;
    at_ = rows_[least(row, rows_.count - 1)];
    end_ = at_ + bytes_;
  }

  // `Lines` is the most cache lines that a tick may have to cover.
  template <int Lines>
  UQ_INLINE void tick() {
    UQ_UNROLL for (int i = 0; i < Lines; ++i) __builtin_prefetch(at_ + i * kCacheLine);
    at_ += step_;
    if (__builtin_expect(at_ >= end_, 0)) seek(row_ + 1);
  }

 private:
  const Rows& rows_;
  const int64_t bytes_, step_;
  int64_t row_;
  const char *at_, *end_;
};

// About what arrives from memory during one wait for it.
constexpr int64_t kBytesAhead = 4096;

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

// Calls body(T{}, Count<lines>, stage) for `rows` rows that are about to read y. They read it in place as
// T, and `stage` is null, unless it must be gathered, is 8-bit, or is 16-bit and needed by several tiles. A step
// of a tile reads four vectors, and has `lines` cache lines to prefetch.
template <class Body>
UQ_INLINE void reading(const Rows& y, int64_t rows, float* stage, Body body) {
  const bool loadable = y.step == 1 && y.width % kLanes == 0 && size_of(y.dtype) > 1;
  if (!loadable || rows > 3) {
    return body(float{}, Count<ceil_div(2 * sizeof(Vec), kCacheLine)>{},
                loadable && y.dtype == kFloat32 ? nullptr : stage);
  }
  with_type(y.dtype, [&](auto x) { body(x, Count<ceil_div(4 * kLanes * sizeof x, kCacheLine)>{}, nullptr); });
}

// Row `first + i` of y, which is row i of the stage if there is one.
template <class T>
UQ_INLINE const T* row_of(const Rows& y, int64_t first, int64_t i, const float* stage, int64_t width) {
  return stage ? reinterpret_cast<const T*>(stage + i * width) : reinterpret_cast<const T*>(y[first + i]);
}

// out[r][j] = x[r] . y[j] for R rows of x and four of y.
template <int R, int Lines, class T>
UQ_INLINE void dot_tile(const float* x, const T* const* y, int64_t width, float* out, int64_t out_pitch,
                        Prefetcher& prefetcher) {
  Vec sum[R][4] = {};
  for (int64_t d = 0; d < width; d += kLanes) {
    prefetcher.tick<Lines>();
    Vec row[R];
    UQ_UNROLL for (int r = 0; r < R; ++r) row[r] = load(x + r * width + d);
    UQ_UNROLL for (int j = 0; j < 4; ++j) {
      const Vec other = in_register(load(y[j] + d));
      UQ_UNROLL for (int r = 0; r < R; ++r) sum[r][j] = fma(row[r], other, sum[r][j]);
    }
  }
  UQ_UNROLL for (int r = 0; r < R; ++r) {
    store(out + r * out_pitch, sum4(sum[r][0], sum[r][1], sum[r][2], sum[r][3]));
  }
}

template <class T, int Lines>
UQ_NOINLINE void dot_rows_of(const float* x, int64_t rows, const Rows& y, Range span, float* out, int64_t out_pitch,
                             float* stage) {
  const int64_t width = round_up(y.width, kLanes), ahead = round_up(ceil_div(kBytesAhead, y.row_bytes()), 4);
  Prefetcher prefetcher(y, ceil_div(rows, 3) * width / kLanes / 4);
  for (int64_t j = span.begin; j < span.end; j += 4, out += 4) {
    const int64_t n = least<int64_t>(4, span.end - j);
    if (stage) y.stage(j, n, stage, width, width);
    const T* four[4];
    UQ_UNROLL for (int64_t i = 0; i < 4; ++i) four[i] = row_of<T>(y, j, least(i, n - 1), stage, width);
    prefetcher.seek(j + ahead);
    in_threes(rows, [&](int64_t r, auto tile) UQ_ALWAYS {
      dot_tile<tile.value, Lines>(x + r * width, four, width, out + r * out_pitch, out_pitch, prefetcher);
    });
  }
}

// out[r][j] = x[r] . y[span.begin + j], with up to three more columns of junk. The rows of x are padded
// with zeros to whole vectors, and `stage` holds four of them.
inline void dot_rows(const float* x, int64_t rows, const Rows& y, Range span, float* out, int64_t out_pitch,
                     float* stage) {
  reading(y, rows, stage, [&](auto t, auto lines, float* staged) {
    dot_rows_of<decltype(t), lines.value>(x, rows, y, span, out, out_pitch, staged);
  });
}

// out[r][d...] += sum over j < n of p[r][j] * y[j][d...], for R rows and V vectors.
template <int R, int V, int Lines, class T>
UQ_INLINE void mix_tile(const float* p, int64_t p_pitch, const T* const* y, int64_t n, int64_t d, float* out,
                        int64_t width, Prefetcher& prefetcher) {
  Vec sum[R][V] = {};
  for (int64_t j = 0; j < n; ++j) {
    prefetcher.tick<Lines>();
    Vec weight[R];
    UQ_UNROLL for (int r = 0; r < R; ++r) weight[r] = splat(p[r * p_pitch + j]);
    UQ_UNROLL for (int i = 0; i < V; ++i) {
      const Vec value = in_register(load(y[j] + d + i * kLanes));
      UQ_UNROLL for (int r = 0; r < R; ++r) sum[r][i] = fma(weight[r], value, sum[r][i]);
    }
  }
  UQ_UNROLL for (int r = 0; r < R; ++r) {
    UQ_UNROLL for (int i = 0; i < V; ++i) {
      float* to = out + r * width + d + i * kLanes;
      store(to, load(to) + sum[r][i]);
    }
  }
}

constexpr int64_t kMixBlock = 16;

template <class T, int Lines>
UQ_NOINLINE void mix_rows_of(const float* p, int64_t p_pitch, int64_t rows, const Rows& y, Range span, float* out,
                             float* stage) {
  const int64_t width = round_up(y.width, kLanes), vectors = width / kLanes;
  Prefetcher prefetcher(y, ceil_div(rows, 3) * (vectors / 4 + vectors % 4));
  for (int64_t j = span.begin; j < span.end; j += kMixBlock, p += kMixBlock) {
    const int64_t n = least(kMixBlock, span.end - j);
    if (stage) y.stage(j, n, stage, width, width);
    const T* block[kMixBlock];
    for (int64_t i = 0; i < n; ++i) block[i] = row_of<T>(y, j, i, stage, width);
    prefetcher.seek(j + kMixBlock);
    in_threes(rows, [&](int64_t r, auto tile) UQ_ALWAYS {
      auto mix = [&](auto count, int64_t d) UQ_ALWAYS {
        mix_tile<tile.value, count.value, Lines>(p + r * p_pitch, p_pitch, block, n, d, out + r * width, width,
                                                 prefetcher);
      };
      int64_t d = 0;
      for (; d + 4 * kLanes <= width; d += 4 * kLanes) mix(Count<4>{}, d);
      for (; d < width; d += kLanes) mix(Count<1>{}, d);
    });
  }
}

// out[r] += sum over j of p[r][j] * y[span.begin + j]. The rows of `out` are padded to whole vectors, and
// `stage` holds kMixBlock of them.
inline void mix_rows(const float* p, int64_t p_pitch, int64_t rows, const Rows& y, Range span, float* out,
                     float* stage) {
  reading(y, rows, stage, [&](auto t, auto lines, float* staged) {
    mix_rows_of<decltype(t), lines.value>(p, p_pitch, rows, y, span, out, staged);
  });
}

// The one register tile of the many-row products: finish(m, i, sum over k < depth of a[m * a_pitch + k * a_step] *
// b(k, i)), for M rows of a and V vectors of b. tick(k) is called every `Every` steps, to prefetch.
template <int M, int V, int Every, class B, class Tick, class Finish>
UQ_INLINE void tile_product(const float* a, int64_t a_pitch, int64_t a_step, int64_t depth, B b, Tick tick,
                            Finish finish) {
  Vec sum[M][V] = {};
  auto multiply = [&](int64_t k) UQ_ALWAYS {
    // The operand with fewer vectors waits in registers while the other passes by.
    if constexpr (M < V) {
      Vec x[M];
      UQ_UNROLL for (int m = 0; m < M; ++m) x[m] = splat(a[m * a_pitch + k * a_step]);
      UQ_UNROLL for (int i = 0; i < V; ++i) {
        const Vec lanes = in_register(b(k, i));
        UQ_UNROLL for (int m = 0; m < M; ++m) sum[m][i] = fma(x[m], lanes, sum[m][i]);
      }
    } else {
      Vec lanes[V];
      UQ_UNROLL for (int i = 0; i < V; ++i) lanes[i] = b(k, i);
      UQ_UNROLL for (int m = 0; m < M; ++m) {
        const Vec x = splat(a[m * a_pitch + k * a_step]);
        UQ_UNROLL for (int i = 0; i < V; ++i) sum[m][i] = fma(x, lanes[i], sum[m][i]);
      }
    }
  };
  int64_t k = 0;
  for (; k + Every <= depth; k += Every) {
    tick(k);
    UQ_UNROLL for (int step = 0; step < Every; ++step) multiply(k + step);
  }
  for (; k < depth; ++k) multiply(k);
  UQ_UNROLL for (int m = 0; m < M; ++m) {
    UQ_UNROLL for (int i = 0; i < V; ++i) finish(m, i, sum[m][i]);
  }
}

// The broadcast operand of `lane_product` must have a multiple of this many rows.
constexpr int64_t kLaneRows = 8;

// c[m] = c[m] * keep + sum over k < depth of a[m * a_pitch + k * a_step] * b[k], for m < rows. Rows of b and
// c are V vectors long, as is `keep`; if it is null, c is overwritten. Meanwhile `soon` of `next` is
// prefetched.
template <int V>
UQ_NOINLINE void lane_product(const float* a, int64_t a_pitch, int64_t a_step, int64_t rows, const float* b,
                              int64_t depth, float* c, const Vec* keep, const Rows& next, Range soon) {
  constexpr int M = kRegisters == 32 || V == 1 ? 8 : 4;
  // Ticking slows the arithmetic by a sixth, which pays only when there is much to fetch.
  const int64_t tiles = ceil_div(rows, M), share = ceil_div(soon.size(), tiles);
  const bool ticking = soon.size() >= 24;
  Prefetcher prefetcher(next, tiles * (depth / 2) / greatest<int64_t>(soon.size(), 1));
  prefetcher.seek(soon.begin);
  for (int64_t first = 0; first < rows; first += M, a += M * a_pitch, c += M * V * kLanes) {
    auto multiply = [&](auto tick) UQ_ALWAYS {
      tile_product<M, V, 2>(
          a, a_pitch, a_step, depth, [&](int64_t k, int i) UQ_ALWAYS { return load(b + (k * V + i) * kLanes); }, tick,
          [&](int m, int i, Vec sum) UQ_ALWAYS {
            float* to = c + (m * V + i) * kLanes;
            store(to, keep ? fma(load(to), keep[i], sum) : sum);
          });
    };
    if (ticking) {
      multiply([&](int64_t) UQ_ALWAYS { prefetcher.tick<1>(); });
    } else {
      next.prefetch({soon.begin, least(soon.begin + share, soon.end)});
      soon.begin += share;
      multiply([](int64_t) {});
    }
  }
}

}  // namespace
}  // namespace uq
