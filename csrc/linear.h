// A linear layer together with what surrounds it in a transformer: a norm before it, and a bias, an activation,
// a gate and a residual after it. Each block of the result gets all of those while it is still in the cache, and is
// written once.
#pragma once

#include "norm.h"
#include "weight_product.h"

namespace uq {
namespace {

// x * sigmoid(y).
UQ_INLINE Vec times_sigmoid(Vec x, Vec y) { return x / (1 + exp(-max(splat(kExpFloor), y))); }

// Abramowitz and Stegun's formula 7.1.26 gives the normal distribution's tail within 1e-7.
UQ_INLINE Vec gelu(Vec x) {
  const Vec size = (Vec)((Bits)x & 0x7fffffffu), t = 1 / fma(size, splat(0.231641888f), splat(1));
  Vec p = fma(t, splat(0.530702714f), splat(-0.726576013f));
  p = fma(p, t, splat(0.710706870f));
  p = fma(p, t, splat(-0.142248368f));
  p = fma(p, t, splat(0.127414796f));
  const Vec tail = p * t * exp(x * x * -0.5f);
  return x * (x < 0 ? tail : 1 - tail);
}

UQ_NOINLINE void activate(float* x, int64_t n, int64_t activation) {
  auto each = [&](auto f) UQ_ALWAYS {
    for (int64_t j = 0; j < n; j += kLanes) store(x + j, f(load(x + j)));
  };
  switch (activation) {
    case kRelu:
      return each([](Vec v) { return max(Vec{}, v); });
    case kSilu:
      return each([](Vec v) { return times_sigmoid(v, v); });
    case kGelu:
      return each([](Vec v) { return gelu(v); });
    case kGeluTanh:  // (1 + tanh(y)) / 2 = sigmoid(2y)
      return each([](Vec v) { return times_sigmoid(v, v * fma(v * v, splat(0.0713548163f), splat(1.59576912f))); });
    case kQuickGelu:
      return each([](Vec v) { return times_sigmoid(v, v * 1.702f); });
  }
}

class FusedLinear {
 public:
  explicit FusedLinear(const Linear& arguments) : a(arguments) {}

  void run() {
    const View* const parameters[] = {&a.norm_weight, &a.norm_bias};
    for (int i = 0; i < 2; ++i) {
      const View& x = *parameters[i];
      if (x.data) widen(address(x, a.dtype, 0), a.dtype, x.stride[0], product.width, norm[i]);
    }
    product.read_rows([&](float* row) {
      if (!a.norm_weight.data) return;
      normalise(row, product.width, norm[0], a.norm_bias.data ? norm[1] : nullptr, a.eps, a.centre);
    });
    product.each_share([&](const Share& share) {
      for (Step step = step_at(share.units.begin, share), next; step.block.outputs.size(); step = next) {
        next = step_at(step.next_unit, share);
        compute(share, step, next.block);
      }
    });
  }

 private:
  const Linear& a;
  // The weights' results lie side by side, except that a gated layer's two make one.
  const int64_t side_by_side = a.gated ? 1 : 3;
  const int64_t units = [&] {
    int64_t n = 0;
    for (int64_t i = 0; i < side_by_side; ++i) n += ceil_div(a.outputs[i], kUnit);
    return n;
  }();
  WeightProduct product{a.x, a.dtype, a.weight[0], a.weight_dtype, units, a.threads, a.norm_weight.data != nullptr};
  Buffer<float> norm{2, a.norm_weight.data ? product.width : 0};
  Buffer<float> results{product.threads * 2, product.most_rows() * kBlockOutputs};

  struct Step {
    Block block;
    int64_t weight, column, next_unit;  // `column` is where the block goes in the output
  };

  Step step_at(int64_t unit, const Share& share) const {
    for (int64_t i = 0, first = 0, column = 0; unit < share.units.end; column += a.outputs[i++]) {
      const int64_t last = first + ceil_div(a.outputs[i], kUnit);
      if (unit < last) {
        const int64_t end = least(unit + kBlockOutputs / kUnit, least(last, share.units.end));
        const Range outputs = {(unit - first) * kUnit, least((end - first) * kUnit, a.outputs[i])};
        return {{&a.weight[i], outputs}, i, column + outputs.begin, end};
      }
      first = last;
    }
    return {};
  }

  void compute(const Share& share, const Step& step, Block next) const {
    const Range outputs = step.block.outputs;
    const int64_t size = share.rows.size() * kBlockOutputs;
    float *y = results[2 * share.thread], *other = results[2 * share.thread + 1];
    const Block second = {&a.weight[1], outputs};
    product.multiply(share, step.block, a.gated ? second : next, y);
    add_bias(a.bias[step.weight], outputs, y, size);
    activate(y, size, a.activation);
    if (a.gated) {
      product.multiply(share, second, next, other);
      add_bias(a.bias[1], outputs, other, size);
      for (int64_t j = 0; j < size; j += kLanes) store(y + j, load(y + j) * load(other + j));
    }
    with_type(a.dtype, [&](auto t) { write<decltype(t)>(y, share.rows, step.column, outputs.size()); });
  }

  void add_bias(const View& bias, Range outputs, float* y, int64_t size) const {
    if (!bias.data) return;
    float values[kBlockOutputs] = {};
    widen(address(bias, a.dtype, outputs.begin), a.dtype, bias.stride[0], outputs.size(), values);
    for (int64_t j = 0; j < size; j += kLanes) store(y + j, load(y + j) + load(values + j % kBlockOutputs));
  }

  template <class T>
  void write(float* y, Range rows, int64_t column, int64_t n) const {
    constexpr int64_t kRowsAhead = 8;  // the rows lie too far apart for the processor to see them coming
    for (int64_t row = rows.begin; row < rows.end; ++row, y += kBlockOutputs) {
      T* to = &at<T>(a.out, row, column);
      for (int64_t j = 0; row + kRowsAhead < rows.end && j < n; j += kCacheLine / sizeof(T)) {
        __builtin_prefetch(to + kRowsAhead * a.out.stride[0] + j, 1);
        if (a.residual.data) __builtin_prefetch(&at<const T>(a.residual, row + kRowsAhead, column + j));
      }
      if (a.residual.data) {
        float residual[kBlockOutputs];
        widen(&at<const T>(a.residual, row, column), a.residual.stride[1], n, residual);
        for (int64_t j = 0; j < n; ++j) y[j] += residual[j];
      }
      for (int64_t j = 0; j < n; ++j) assign(to[j], y[j]);
    }
  }
};

}  // namespace
}  // namespace uq
