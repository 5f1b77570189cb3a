// uqkernels.ops._C. It reads tensors through their Python methods and does not link libtorch, so one build
// serves every version of PyTorch. Compiled for the baseline CPU: it decides what else may run.
#include "direct_calls.h"
#include "layer_stack.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace py = pybind11;

namespace {

struct InstructionSet {
  const char* name;
  const uq::Kernels& kernels;
};

InstructionSet best_set() {
#if defined(__x86_64__)
  // The builtin also asks whether the system saves the wide registers. Older compilers' lacks F16C.
  unsigned eax, ebx, ecx, edx;
  const bool f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && ecx & bit_F16C;
  if (f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    if (__builtin_cpu_supports("avx512f")) return {"avx512", uq::avx512};
    return {"avx2", uq::avx2};
  }
  return {"portable", uq::portable};
#elif defined(__aarch64__)
  return {"neon", uq::neon};
#else
  return {"portable", uq::portable};
#endif
}

// Defines a function whose arguments, of types `Fields`, fill the kernel's struct in order.
template <class... Fields, class Arguments>
void define(py::module_& module, const char* name, void (*kernel)(const Arguments&)) {
  static_assert((sizeof(Fields) + ...) == sizeof(Arguments));
  module.def(name, [kernel](Fields... fields) { kernel({fields...}); }, py::call_guard<py::gil_scoped_release>());
}

template <class... Handles>
void define_direct(py::module_& module, const char* name, const uq::Kernels& kernels,
                   py::object (*op)(const uq::Kernels&, Handles...)) {
  module.def(name, [&kernels, op](Handles... arguments) { return op(kernels, arguments...); });
}

}  // namespace

PYBIND11_MODULE(_C, module) {
  using V = uq::View;
  using I = int64_t;
  const InstructionSet set = best_set();
  const uq::Kernels& kernels = set.kernels;
  module.attr("instruction_set") = set.name;
  define<V, V, V, V, V, V, V, V, V, V, V, V, V, V, V, V, V, V, double, double, I, I, I, I, I>(module, "attention",
                                                                                              kernels.attention);
  define<V, V, V, V, V, I, I>(module, "token_stats", kernels.token_stats);
  define<V, V, V, V, V, V, V, double, I, I>(module, "linear_token_stats", kernels.linear_token_stats);
  define<V, V, V, V, V, V, V, V, V, V, V, double, I, I, I, I, I, I, I, I, I>(module, "linear", kernels.linear);
  define<V, V, V, V, V, V, V, V, double, I>(module, "split_heads", kernels.split_heads);
  define<V, V, V, I, I, I>(module, "narrow", kernels.narrow);
  define<V, V, V, double, I, I>(module, "topk_mask", kernels.topk_mask);
  define<V, V, V, V, V, V, double, I, I, I>(module, "beam_rerank", kernels.beam_rerank);
  uq::Torch::get();
  py::class_<uq::LayerStack>(module, "LayerStack", py::module_local())
      .def(py::init([&kernels](const std::vector<uq::LayerStack::Given>& all) { return uq::LayerStack(kernels, all); }))
      .def("run", &uq::LayerStack::run);
  define_direct(module, "try_attention", kernels, uq::direct::attention);
  define_direct(module, "try_packed_attention", kernels, uq::direct::packed_attention);
  define_direct(module, "try_token_stats", kernels, uq::direct::token_stats);
  define_direct(module, "try_topk_mask", kernels, uq::direct::topk_mask);
  define_direct(module, "try_beam_rerank", kernels, uq::direct::beam_rerank);
}
