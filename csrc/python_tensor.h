// Reading a torch.Tensor through its Python methods. Only module.cpp includes this.
#pragma once

#include <pybind11/pybind11.h>

#include <cstring>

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

inline const Kernel& named(const Kernel* kernels, const char* name) {
  while (strcmp(kernels->name, name)) ++kernels;
  return *kernels;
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

}  // namespace uq

template <>
struct pybind11::detail::type_caster<uq::View> {
  PYBIND11_TYPE_CASTER(uq::View, const_name("torch.Tensor | None"));

  bool load(handle tensor, bool) {
    value = {};
    return tensor.is_none() || uq::read_view(tensor, value) <= 4;
  }
};
