// Scratch memory, threads and tensor access. No template of the standard library is used in the kernels,
// because its instances would be shared between instruction sets; see interface.h.
#pragma once

#include <new>

#ifdef _OPENMP
#include <omp.h>
#else
#include <pthread.h>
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

struct Range {
  int64_t begin, end;
  int64_t size() const { return end - begin; }
};

// Part `i` of `n` things cut into `parts` nearly equal ones.
inline Range part_of(int64_t n, int64_t parts, int64_t i) { return {n * i / parts, n * (i + 1) / parts}; }

// `count` of the `parts` parts of `whole`, from part `first`.
inline Range share_of(Range whole, int64_t parts, int64_t first, int64_t count) {
  return {whole.begin + whole.size() * first / parts, whole.begin + whole.size() * (first + count) / parts};
}

template <class T>
UQ_INLINE T& at(const View& x, int64_t i, int64_t j = 0, int64_t k = 0) {
  return static_cast<T*>(x.data)[i * x.stride[0] + j * x.stride[1] + k * x.stride[2]];
}

// The calling thread's scratch memory. It is kept from call to call, since fresh pages fault when they are first
// touched. Blocks are given back in the reverse of the order in which they were taken, so a kernel that runs again
// finds each of its blocks in the same place.
class Workspace {
 public:
  static Workspace& own() {
    static thread_local Workspace workspace;
    return workspace;
  }

  void* take(size_t bytes) {
    if (taken_ < kSlots && bytes > slots_[taken_].bytes && kept_ - slots_[taken_].bytes + bytes <= kMostKept) {
      void* larger = operator new(bytes, kAlignment);
      operator delete(slots_[taken_].data, kAlignment);
      kept_ += bytes - slots_[taken_].bytes;
      slots_[taken_] = {larger, bytes};
    }
    const bool fits = taken_ < kSlots && slots_[taken_].data && bytes <= slots_[taken_].bytes;
    void* block = fits ? slots_[taken_].data : operator new(bytes, kAlignment);
    ++taken_;
    return block;
  }

  void give_back(void* block) {
    if (--taken_ >= kSlots || block != slots_[taken_].data) operator delete(block, kAlignment);
  }

  ~Workspace() {
    for (const Slot& slot : slots_) operator delete(slot.data, kAlignment);
  }

 private:
  static constexpr std::align_val_t kAlignment{kCacheLine};
  static constexpr size_t kSlots = 24;
#ifdef __SANITIZE_ADDRESS__
  static constexpr size_t kMostKept = 0;  // a block that is larger than was asked for would hide an overrun
#else
  static constexpr size_t kMostKept = 32 << 20;
#endif
  struct Slot {
    void* data;
    size_t bytes;
  } slots_[kSlots] = {};
  size_t taken_ = 0, kept_ = 0;
};

// Uninitialised rows of `length` elements, aligned to cache lines if T's size divides one. Made outside parallel
// regions, so that std::bad_alloc reaches Python.
template <class T>
class Buffer {
 public:
  Buffer(int64_t rows, int64_t length)
      : pitch(round_up(length, ceil_div(kCacheLine, sizeof(T)))),
        data_(static_cast<T*>(Workspace::own().take(rows * pitch * sizeof(T)))) {}
  ~Buffer() { Workspace::own().give_back(data_); }
  Buffer(const Buffer&) = delete;
  T* operator[](int64_t row) const { return data_ + row * pitch; }

  const int64_t pitch;

 private:
  T* const data_;
};

template <class T>
UQ_INLINE void fill(T* to, int64_t n, const T& value) {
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

#ifdef _OPENMP
constexpr int64_t kWorthThreads = 1 << 16;
#else
constexpr int64_t kWorthThreads = 1 << 22;  // they are started anew each time
#endif

// All threads or one, never a few: libgomp ends the threads that a smaller team leaves out, and PyTorch,
// whose pool this is, would have to start them again. `work` counts multiply-adds, roughly.
inline int64_t threads_for(int64_t work, int64_t threads) { return work >= kWorthThreads ? threads : 1; }

// Calls run(argument) on up to `threads` threads, this one among them.
inline void on_threads(int64_t threads, void* (*run)(void*), void* argument) {
  if (threads == 1) return void(run(argument));
#ifdef _OPENMP
#pragma omp parallel num_threads(threads)
  run(argument);
#else
  Buffer<pthread_t> others(1, threads);
  int64_t started = 0;
  while (started + 1 < threads && !pthread_create(others[0] + started, nullptr, run, argument)) ++started;
  run(argument);
  while (started) pthread_join(others[0][--started], nullptr);
#endif
}

// Calls body(task, thread). No result may depend on which thread takes which task.
template <class Body>
void parallel_for(int64_t tasks, int64_t threads, Body body) {
  struct Queue {
    Body body;
    const int64_t tasks, chunk;
    int64_t next_task = 0, next_thread = 0;
  } queue{body, tasks, greatest<int64_t>(1, tasks / (32 * threads))};
  auto work = [](void* argument) -> void* {
    [[maybe_unused]] FlushSubnormals flush;
    Queue& q = *static_cast<Queue*>(argument);
    const int64_t thread = __atomic_fetch_add(&q.next_thread, 1, __ATOMIC_RELAXED);
    for (int64_t first; (first = __atomic_fetch_add(&q.next_task, q.chunk, __ATOMIC_RELAXED)) < q.tasks;) {
      for (int64_t task = first; task < least(first + q.chunk, q.tasks); ++task) q.body(task, thread);
    }
    return nullptr;
  };
  on_threads(tasks > 1 ? threads : 1, work, &queue);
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

// The same for a KV cache, which may also be 8-bit.
template <class Body>
UQ_INLINE void with_cache_type(int64_t dtype, Body body) {
  if (dtype == kFloat8E4M3) return body(Float8E4M3{});
  if (dtype == kFloat8E5M2) return body(Float8E5M2{});
  with_type(dtype, body);
}

inline int64_t size_of(int64_t dtype) { return dtype == kFloat32 ? 4 : dtype < kFloat8E4M3 ? 2 : 1; }

// The address of an element of a floating-point tensor.
inline char* address(const View& x, int64_t dtype, int64_t i, int64_t j = 0, int64_t k = 0) {
  return static_cast<char*>(x.data) + (i * x.stride[0] + j * x.stride[1] + k * x.stride[2]) * size_of(dtype);
}

// `n` elements, `step` apart, as floats.
template <class T>
UQ_INLINE void widen(const T* from, int64_t step, int64_t n, float* to) {
  int64_t i = 0;
  if (step == 1) {
#pragma GCC unroll 4
    for (; i + kLanes <= n; i += kLanes) store(to + i, load(from + i));
  }
  for (; i < n; ++i) to[i] = to_float(from[i * step]);
}

UQ_NOINLINE void widen(const char* from, int64_t dtype, int64_t step, int64_t n, float* to) {
  with_type(dtype, [&](auto x) { widen(reinterpret_cast<const decltype(x)*>(from), step, n, to); });
}

}  // namespace
}  // namespace uq
