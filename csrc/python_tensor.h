// Reading a torch.Tensor through its Python methods. Only module.cpp includes this.
#pragma once

#include <pybind11/pybind11.h>

#include "interface.h"

namespace uq {

namespace py = pybind11;

// A Python string that is made once, so that looking up an attribute allocates nothing.
#define UQ_NAME(name)                                                  \
  [] {                                                                 \
    static const py::handle made = PyUnicode_InternFromString(#name); \
    return made;                                                       \
  }()

template <class... Arguments>
py::object call_method(py::handle self, py::handle name, const Arguments&... arguments) {
  PyObject* const all[] = {self.ptr(), arguments.ptr()...};
  PyObject* result = PyObject_VectorcallMethod(name.ptr(), all, 1 + sizeof...(arguments), nullptr);
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

// Fills `view`, and returns the number of dimensions. With more than four, `view` is left empty.
inline size_t read_view(py::handle tensor, View& view) {
  view = {};
  const py::tuple sizes = tensor.attr(UQ_NAME(shape)), steps = call_method(tensor, UQ_NAME(stride));
  const size_t dims = sizes.size();
  if (dims > 4) return dims;
  for (size_t i = 0; i < dims; ++i) {
    view.shape[i] = PyLong_AsLongLong(PyTuple_GET_ITEM(sizes.ptr(), i));
    view.stride[i] = PyLong_AsLongLong(PyTuple_GET_ITEM(steps.ptr(), i));
  }
  view.data = PyLong_AsVoidPtr(call_method(tensor, UQ_NAME(data_ptr)).ptr());
  if (PyErr_Occurred()) throw py::error_already_set();
  return dims;
}

// The objects of the torch module that are needed here. They live as long as the process.
struct Torch {
  py::handle tensor, parameter, get_num_threads, int32, int64, boolean;
  py::handle floats[5];  // by Dtype

  static const Torch& get() {
    static const Torch torch = [] {
      const py::module_ module = py::module_::import("torch");
      auto keep = [&](const char* name) { return py::object(module.attr(name)).release(); };
      return Torch{keep("Tensor"),
                   py::object(module.attr("nn").attr("Parameter")).release(),
                   keep("get_num_threads"),
                   keep("int32"),
                   keep("int64"),
                   keep("bool"),
                   {keep("float32"), keep("bfloat16"), keep("float16"), keep("float8_e4m3fn"), keep("float8_e5m2")}};
    }();
    return torch;
  }

  // Whether the object is a tensor in the CPU's memory, and of no subclass that could give it another meaning.
  bool is_plain(py::handle x) const {
    const py::handle type = py::type::handle_of(x);
    return (type.is(tensor) || type.is(parameter)) && x.attr(UQ_NAME(is_cpu)).ptr() == Py_True;
  }
};

// A hash of where these float32 tensors lie, of their shapes and versions, and of a few values from all over each. It
// changes when they are replaced, moved or written to. The values catch most writes through `.data`, which PyTorch
// does not count.
inline uint64_t stamp(const py::tuple& tensors) {
  constexpr int64_t kSamples = 16;
  const Torch& torch = Torch::get();
  uint64_t hash = 0;
  auto add = [&](uint64_t x) { hash = (hash ^ x) * 0x9e3779b97f4a7c15 + (hash >> 32); };
  for (const py::handle tensor : tensors) {
    View x;
    if (!torch.is_plain(tensor) || !torch.floats[kFloat32].is(tensor.attr(UQ_NAME(dtype)))) return 0;
    const size_t dims = read_view(tensor, x);
    if (dims < 1 || dims > 2 || !x.data) return 0;
    if (call_method(tensor, UQ_NAME(is_inference)).ptr() != Py_True) add(tensor.attr(UQ_NAME(_version)).cast<int64_t>());
    add(reinterpret_cast<uintptr_t>(x.data));
    for (size_t i = 0; i < dims; ++i) add(x.shape[i]), add(x.stride[i]);
    for (int64_t i = 0; dims == 2 && x.shape[0] && x.shape[1] && i < kSamples; ++i) {
      const int64_t row = x.shape[0] * i / kSamples, column = x.shape[1] * i / kSamples;
      add(static_cast<const uint32_t*>(x.data)[row * x.stride[0] + column * x.stride[1]]);
    }
  }
  return hash | 1;
}

}  // namespace uq

template <>
struct pybind11::detail::type_caster<uq::View> {
  PYBIND11_TYPE_CASTER(uq::View, const_name("torch.Tensor | None"));

  bool load(handle tensor, bool) {
    value = {};
    return tensor.is_none() || uq::read_view(tensor, value) <= 4;
  }
};
