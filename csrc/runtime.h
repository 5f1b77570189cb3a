// Scratch memory, threads and tensor access. No template of the standard library is used in the kernels,
// because its instances would be shared between instruction sets; see interface.h.
#pragma once

#include <new>

#ifdef _OPENMP
#include <omp.h>
#endif
#ifdef __SSE__
#include <xmmintrin.h>
#endif

#include "interface.h"
#include "simd.h"

namespace uq {
namespace {

constexpr int64_t kCacheLine = 64;

template <class T>
constexpr T least(T a, T b) {
  return b < a ? b : a;
}
template <class T>
constexpr T greatest(T a, T b) {
  return a < b ? b : a;
}
constexpr int64_t ceil_div(int64_t n, int64_t d) { return (n + d - 1) / d; }
constexpr int64_t round_up(int64_t n, int64_t d) { return ceil_div(n, d) * d; }

// The size of part `i` when `n` things are cut into `parts` nearly equal ones.
struct Range {
  int64_t begin, end;
  int64_t size() const { return end - begin; }
};
inline Range part_of(int64_t n, int64_t parts, int64_t i) { return {n * i / parts, n * (i + 1) / parts}; }

template <class T>
UQ_INLINE T& at(const View& x, int64_t i, int64_t j = 0, int64_t k = 0) {
  return static_cast<T*>(x.data)[i * x.stride[0] + j * x.stride[1] + k * x.stride[2]];
}

// Uninitialised rows of `length` elements, each on its own cache lines. Made outside parallel regions, so
// that std::bad_alloc reaches Python.
template <class T>
class Buffer {
 public:
  Buffer(int64_t rows, int64_t length)
      : pitch(round_up(length, kCacheLine / sizeof(T))),
        data_(static_cast<T*>(operator new(rows * pitch * sizeof(T), std::align_val_t(kCacheLine)))) {}
  ~Buffer() { operator delete(data_, std::align_val_t(kCacheLine)); }
  Buffer(const Buffer&) = delete;
  T* operator[](int64_t row) const { return data_ + row * pitch; }

  const int64_t pitch;

 private:
  T* const data_;
};

template <class T>
UQ_INLINE void fill(T* to, int64_t n, T value) {
  for (int64_t i = 0; i < n; ++i) to[i] = value;
}

// Tiny probabilities make subnormal products, each of which costs many x86 cores over a hundred cycles.
struct FlushSubnormals {
#ifdef __SSE__
  const unsigned saved = _mm_getcsr();
  FlushSubnormals() { _mm_setcsr(saved | 0x8000); }
  ~FlushSubnormals() { _mm_setcsr(saved); }
#endif
};

// All threads or one, never a few: libgomp ends the threads that a smaller team leaves out, and PyTorch,
// whose pool this is, would have to start them again. `work` counts multiply-adds, roughly.
inline int64_t threads_for([[maybe_unused]] int64_t work, [[maybe_unused]] int64_t threads) {
#ifdef _OPENMP
  if (work >= 1 << 16) return threads;
#endif
  return 1;
}

// Calls body(task, thread). No result may depend on which thread takes which task.
template <class Body>
void parallel_for(int64_t tasks, [[maybe_unused]] int64_t threads, Body body) {
#ifdef _OPENMP
  if (threads > 1 && tasks > 1) {
    const int64_t chunk = greatest<int64_t>(1, tasks / (16 * threads));
#pragma omp parallel num_threads(threads)
    {
      [[maybe_unused]] FlushSubnormals flush;
#pragma omp for schedule(dynamic, chunk) nowait
      for (int64_t task = 0; task < tasks; ++task) body(task, omp_get_thread_num());
    }
    return;
  }
#endif
  [[maybe_unused]] FlushSubnormals flush;
  for (int64_t task = 0; task < tasks; ++task) body(task, 0);
}

// Into how many parts, from `fewest` to `most`, to cut each of `jobs` so that the threads finish together.
inline int64_t parts_for(int64_t jobs, int64_t threads, int64_t fewest, int64_t most) {
  int64_t parts = fewest;
  while (parts < most && jobs * parts % threads && jobs * parts < 8 * threads) ++parts;
  return parts;
}

// Calls body(T{}) with the element type of `dtype`.
template <class Body>
UQ_INLINE void with_type(int64_t dtype, Body body) {
  if (dtype == kFloat32) return body(float{});
  if (dtype == kBFloat16) return body(BFloat16{});
  body(Float16{});
}

// `n` elements, `step` apart, as floats.
template <class T>
UQ_INLINE void widen(const T* from, int64_t step, int64_t n, float* to) {
  int64_t i = 0;
  if (step == 1) {
    for (; i + kLanes <= n; i += kLanes) store(to + i, load(from + i));
  }
  for (; i < n; ++i) to[i] = to_float(from[i * step]);
}

}  // namespace
}  // namespace uq
