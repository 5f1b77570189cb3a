// The fastest that this machine multiplies and reads. bench/limits.py compiles it for the processor that it runs on.
#include <stddef.h>

#if defined(__AVX512F__)
#define BYTES 64
#elif defined(__AVX__)
#define BYTES 32
#else
#define BYTES 16
#endif
typedef float Vec __attribute__((vector_size(BYTES), aligned(4)));
enum { kChains = 12, kStreams = 4 };

volatile float sink;

// Independent multiply-adds in registers. Returns the number of floating-point operations.
double multiply(long steps, int threads) {
#pragma omp parallel num_threads(threads)
  {
    const Vec factor = (Vec){0} + 0.5f + 0 * sink;
    Vec x[kChains];
    for (int i = 0; i < kChains; ++i) x[i] = (Vec){0} + (float)(i + 2);
    for (long step = 0; step < steps; ++step) {
#pragma GCC unroll 12
      for (int i = 0; i < kChains; ++i) x[i] = x[i] * factor + factor;
    }
    for (int i = 1; i < kChains; ++i) x[0] += x[i];
    float total = 0;
    for (size_t i = 0; i < BYTES / 4; ++i) total += x[0][i];
    sink = total;
  }
  return 2.0 * (BYTES / 4) * kChains * steps * threads;
}

// Each thread reads several places at once, which keeps more requests to memory under way. Returns the bytes read.
double read_all(const Vec* data, size_t bytes, int threads) {
  const size_t length = bytes / BYTES / threads / kStreams / 1021 * 1021;  // so that they fall in different cache sets
#pragma omp parallel for num_threads(threads)
  for (int thread = 0; thread < threads; ++thread) {
    const Vec* own = data + thread * kStreams * length;
    Vec sums[kStreams] = {{0}};
    for (size_t j = 0; j < length; ++j) {
#pragma GCC unroll 4
      for (int i = 0; i < kStreams; ++i) sums[i] += own[i * length + j];
    }
    float total = 0;
    for (size_t i = 0; i < BYTES / 4; ++i) total += sums[0][i] + sums[1][i] + sums[2][i] + sums[3][i];
    sink = total;
  }
  return (double)length * kStreams * threads * BYTES;
}
