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
  const uq::Kernel* kernels;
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

// Fills the kernel's struct from Python's arguments, and runs it.
void call(const uq::Kernel& kernel, const py::args& given) {
  const int64_t fields = kernel.views + (kernel.bytes - kernel.views * sizeof(uq::View)) / 8;
  if (int64_t(given.size()) != fields) throw py::type_error("wrong number of arguments");
  std::vector<char> filled(kernel.bytes);
  char* next = filled.data();
  auto put = [&](const auto& field) { next = static_cast<char*>(memcpy(next, &field, sizeof field)) + sizeof field; };
  for (int64_t i = 0; i < fields; ++i) {
    const py::handle x = PyTuple_GET_ITEM(given.ptr(), i);
    if (i < kernel.views) put(x.cast<uq::View>());
    else if (i < kernel.views + kernel.reals) put(x.cast<double>());
    else put(x.cast<int64_t>());
  }
  const py::gil_scoped_release released;
  kernel.run(filled.data());
}

template <class... Handles>
void define_direct(py::module_& module, const char* name, const uq::Kernel* kernels,
                   py::object (*op)(const uq::Kernel*, Handles...)) {
  module.def(name, [kernels, op](Handles... arguments) { return op(kernels, arguments...); });
}

}  // namespace

PYBIND11_MODULE(_C, module) {
  const InstructionSet set = best_set();
  const uq::Kernel* kernels = set.kernels;
  module.attr("instruction_set") = set.name;
  for (const uq::Kernel* kernel = kernels; kernel->name; ++kernel) {
    if (kernel->views) module.def(kernel->name, [kernel](const py::args& given) { call(*kernel, given); });
  }
  uq::Torch::get();
  py::class_<uq::LayerStack>(module, "LayerStack", py::module_local())
      .def(py::init([kernels](const std::vector<uq::LayerStack::Given>& all) { return uq::LayerStack(kernels, all); }))
      .def("run", &uq::LayerStack::run);
  define_direct(module, "try_attention", kernels, uq::direct::attention);
  define_direct(module, "try_packed_attention", kernels, uq::direct::packed_attention);
  define_direct(module, "try_token_stats", kernels, uq::direct::token_stats);
  define_direct(module, "try_topk_mask", kernels, uq::direct::topk_mask);
  define_direct(module, "try_beam_rerank", kernels, uq::direct::beam_rerank);
}
