// The Python class behind `cpu.LayerStack`. It reads the weights' addresses once. Only module.cpp includes this.
#pragma once

#include <pybind11/stl.h>

#include <tuple>
#include <vector>

#include "python_tensor.h"

namespace uq {

class LayerStack {
 public:
  using I = int64_t;
  // The fields of `Linear` from `norm_weight` to `weight_dtype`.
  using Product = std::tuple<View, View, View, View, View, View, View, View, double, I, I, I, I, I, I, I>;
  using Given = std::tuple<Product, Product, Product, Product, View, View, double, double>;

  LayerStack(const Kernel* kernels, const std::vector<Given>& layers) : kernel_(named(kernels, "decoder_layers")) {
    auto linear = [](const Product& product) {
      return std::apply([](auto... fields) { return Linear{View{}, View{}, View{}, fields..., kFloat32, 1}; }, product);
    };
    for (const auto& [project, mix, expand, contract, q_norm, k_norm, head_eps, scale] : layers) {
      layers_.push_back(
          {linear(project), linear(mix), linear(expand), linear(contract), q_norm, k_norm, head_eps, scale});
    }
  }

  // Runs as many layers, from `first` on, as there are `pages`.
  void run(I first, const std::vector<std::tuple<View, View, View, I>>& pages, View x, View projected, View expanded,
           View cos, View sin, View slots, View q, View attended, View lse, View key_mask, View kv_len, View positions,
           View block_table, View own_k, View own_v, View row_starts, View sequence, View row_mask, View mass_rows,
           I threads) const {
    if (first < 0 || first + pages.size() > layers_.size()) throw py::index_error("there is no such layer");
    std::vector<Pages> own;
    for (const auto& [k, v, mass, window] : pages) own.push_back({k, v, mass, window});
    Attention a = {};
    a.q = q, a.out = attended, a.lse = lse, a.key_mask = key_mask, a.kv_len = kv_len, a.positions = positions;
    a.block_table = block_table, a.own_k = own_k, a.own_v = own_v, a.row_starts = row_starts, a.sequence = sequence;
    a.row_mask = row_mask, a.mass_rows = mass_rows, a.causal = true, a.threads = threads;
    py::gil_scoped_release unlocked;
    const Pass pass = {x, projected, expanded, cos, sin, slots, a, &layers_[first], own.data(), I(own.size())};
    kernel_.run(&pass);
  }

 private:
  const Kernel& kernel_;
  std::vector<Layer> layers_;
};

}  // namespace uq
