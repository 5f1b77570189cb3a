// The short ops from their public arguments to their results, checks and allocation included. In Python those took
// longer than a decode step's kernel. Only module.cpp includes this.
//
// These checks accept a call or decline it by returning None. A declined call goes through the op's `check`, which
// names what is wrong, or finds that it was only unusual: an empty tensor, say, or one that must be converted.
#pragma once

#include <cmath>
#include <initializer_list>
#include <vector>

#include "python_tensor.h"

namespace uq {

class DirectCall {
 public:
  using Shape = std::initializer_list<int64_t>;
  static constexpr int64_t kAny = -1;

  const Torch& torch = Torch::get();
  const py::handle float32 = torch.floats[kFloat32];
  bool accepted = true;

  void require(bool condition) { accepted &= condition; }

  // The Dtype of a tensor, which may be at most `last`.
  int64_t dtype_of(py::handle x, Dtype last = kFloat16) {
    if (accepted && torch.is_plain(x)) {
      const py::object dtype = x.attr(UQ_NAME(dtype));
      for (int64_t code = 0; code <= last; ++code) {
        if (dtype.is(torch.floats[code])) return code;
      }
    }
    require(false);
    return kFloat32;
  }

  // A tensor of this dtype, with one of these shapes and at least one element.
  View tensor(py::handle x, py::handle dtype, Shape shape, Shape other_shape = {}) {
    View view = {};
    require(accepted && torch.is_plain(x) && dtype.is(x.attr(UQ_NAME(dtype))));
    if (!accepted) return view;
    const size_t dims = read_view(x, view);
    const Shape wanted = dims == shape.size() ? shape : other_shape;
    require(dims && dims == wanted.size());
    for (size_t i = 0; accepted && i < dims; ++i) {
      require(view.shape[i] > 0 && (wanted.begin()[i] == kAny || wanted.begin()[i] == view.shape[i]));
    }
    return view;
  }

  View optional(py::handle x, py::handle dtype, Shape shape, Shape other_shape = {}) {
    return x.is_none() ? View{} : tensor(x, dtype, shape, other_shape);
  }

  double number(py::handle x) {
    require(PyFloat_CheckExact(x.ptr()));
    return accepted ? PyFloat_AS_DOUBLE(x.ptr()) : 0;
  }

  // An int of at least `lowest`, or 0 for None.
  int64_t count(py::handle x, int64_t lowest) {
    if (x.is_none()) return 0;
    int overflow = 0;
    const int64_t value = PyLong_CheckExact(x.ptr()) ? PyLong_AsLongLongAndOverflow(x.ptr(), &overflow) : -1;
    require(value >= lowest);
    return value;
  }

  // A new tensor beside `like`, and its view. Its elements lie in order unless `strides` are given.
  py::object empty(py::handle like, py::handle dtype, View& view, Shape shape, Shape strides = {}) {
    static const py::handle keywords = py::make_tuple(UQ_NAME(dtype)).release();
    const size_t dims = shape.size();
    py::tuple sizes(dims), steps(dims);
    for (int64_t i = dims - 1, step = 1; i >= 0; step *= view.shape[i--]) {
      sizes[i] = view.shape[i] = shape.begin()[i];
      steps[i] = view.stride[i] = strides.size() ? strides.begin()[i] : step;
    }
    PyObject* const arguments[] = {like.ptr(), sizes.ptr(), steps.ptr(), dtype.ptr()};
    PyObject* made = PyObject_VectorcallMethod(UQ_NAME(new_empty_strided).ptr(), arguments, 3, keywords.ptr());
    if (!made) throw py::error_already_set();
    py::object result = py::reinterpret_steal<py::object>(made);
    view.data = PyLong_AsVoidPtr(call_method(result, UQ_NAME(data_ptr)).ptr());
    return result;
  }

  // A float32 result, or if it is not `wanted`, None and somewhere for the kernel to write it.
  py::object empty_if(bool wanted, py::handle like, View& view, Shape shape) {
    if (wanted) return empty(like, float32, view, shape);
    int64_t size = 1;
    for (int64_t i = shape.size() - 1; i >= 0; size *= view.shape[i--]) {
      view.shape[i] = shape.begin()[i], view.stride[i] = size;
    }
    unwanted_.resize(size);
    view.data = unwanted_.data();
    return py::none();
  }

  template <class Arguments>
  void run(const Kernel& kernel, Arguments& a) {
    a.threads = torch.get_num_threads().template cast<int64_t>();
    py::gil_scoped_release unlocked;
    kernel.run(&a);
  }

 private:
  std::vector<float> unwanted_;
};

namespace direct {

using H = py::handle;
constexpr int64_t kAny = DirectCall::kAny;

// Reads what both attention ops take, after `a.q`. `batch` is the number of cached sequences, and `lines` that of
// the lines of mass. Returns the number of slots in a sequence.
inline int64_t read_shared(DirectCall& call, Attention& a, int64_t size, int64_t batch, int64_t lines, H k, H v,
                           H block_table, H mass, H sinks, H scale, H softcap, H window) {
  const bool paged = !block_table.is_none();
  const int64_t heads = a.q.shape[1];
  a.cache_dtype = call.dtype_of(k, kFloat8E5M2);
  call.require(a.cache_dtype == a.dtype || a.cache_dtype >= kFloat8E4M3);
  const H dtype = call.torch.floats[a.cache_dtype];
  a.k = call.tensor(k, dtype, {paged ? kAny : batch, kAny, kAny, size});
  a.v = call.tensor(v, dtype, {a.k.shape[0], a.k.shape[1], a.k.shape[2], size});
  a.block_table = call.optional(block_table, call.torch.int32, {batch, kAny});
  call.require(call.accepted && heads % a.k.shape[paged ? 2 : 1] == 0);
  const int64_t slots = paged ? a.block_table.shape[1] * a.k.shape[1] : a.k.shape[2];
  a.mass = call.optional(mass, call.float32, {lines, slots}, {lines, heads, slots});
  for (int i = 0; i < 3; ++i) call.require(a.mass.stride[i] || a.mass.shape[i] <= 1);
  a.sinks = call.optional(sinks, call.float32, {heads});
  a.scale = scale.is_none() ? std::pow(size, -0.5) : call.number(scale);
  a.softcap = softcap.is_none() ? 0 : call.number(softcap);
  call.require(softcap.is_none() || (a.softcap > 0 && std::isfinite(a.softcap)));
  a.window = call.count(window, 1);
  return slots;
}

inline py::object attention(const Kernel* kernels, H q, H k, H v, H key_mask, H kv_len, H causal, H scale, H mass,
                            H row_weight, H return_lse, H window, H positions, H softcap, H sinks, H block_table) {
  DirectCall call;
  Attention a = {};
  a.dtype = call.dtype_of(q);
  a.q = call.tensor(q, call.torch.floats[a.dtype], {kAny, kAny, kAny, kAny});
  const auto [batch, heads, rows, size] = a.q.shape;
  const int64_t slots = read_shared(call, a, size, batch, batch, k, v, block_table, mass, sinks, scale, softcap, window);
  a.key_mask = call.optional(key_mask, call.torch.boolean, {batch, slots});
  a.kv_len = call.optional(kv_len, call.torch.int32, {batch});
  a.row_weight = call.optional(row_weight, call.float32, {batch, rows});
  a.positions = call.optional(positions, call.torch.int32, {batch, slots});
  a.causal = causal.ptr() == Py_True;
  call.require(PyBool_Check(causal.ptr()) && PyBool_Check(return_lse.ptr()) && (a.causal || !a.window));
  if (!call.accepted) return py::none();
  const py::object out = call.empty(q, call.torch.floats[a.dtype], a.out, {batch, heads, rows, size},
                                    {rows * heads * size, size, heads * size, 1});
  const py::object lse = call.empty_if(return_lse.ptr() == Py_True, q, a.lse, {batch, heads, rows});
  call.run(named(kernels, "attention"), a);
  return lse.is_none() ? out : py::object(py::make_tuple(out, lse));
}

inline py::object packed_attention(const Kernel* kernels, H q, H k, H v, H k_cache, H v_cache, H row_starts,
                                   H sequence, H prefix_len, H max_rows, H key_mask, H row_mask, H positions, H scale,
                                   H window, H softcap, H sinks, H block_table, H mass, H mass_rows, H return_lse) {
  DirectCall call;
  Attention a = {};
  a.dtype = call.dtype_of(q), a.causal = true;
  const H dtype = call.torch.floats[a.dtype], int32 = call.torch.int32;
  a.q = call.tensor(q, dtype, {kAny, kAny, kAny});
  a.sequence = call.tensor(sequence, int32, {kAny});
  a.mass_rows = call.optional(mass_rows, int32, {kAny, 2});
  const int64_t rows = a.q.shape[0], heads = a.q.shape[1], size = a.q.shape[2], segments = a.sequence.shape[0];
  const int64_t lines = mass_rows.is_none() ? segments : a.mass_rows.shape[0];
  const int64_t slots =
      read_shared(call, a, size, kAny, lines, k_cache, v_cache, block_table, mass, sinks, scale, softcap, window);
  const int64_t kv_heads = a.k.shape[block_table.is_none() ? 1 : 2];
  a.own_k = call.tensor(k, dtype, {rows, kv_heads, size});
  a.own_v = call.tensor(v, dtype, {rows, kv_heads, size});
  a.row_starts = call.tensor(row_starts, int32, {segments + 1});
  a.kv_len = call.tensor(prefix_len, int32, {segments});
  a.key_mask = call.optional(key_mask, call.torch.boolean, {segments, slots});
  a.row_mask = call.optional(row_mask, call.torch.boolean, {rows});
  a.positions = call.optional(positions, int32, {rows});
  call.count(max_rows, 0);
  call.require(PyBool_Check(return_lse.ptr()) && (mass_rows.is_none() || !mass.is_none()));
  if (!call.accepted) return py::none();
  const py::object out = call.empty(q, dtype, a.out, {rows, heads, size});
  const py::object lse = call.empty_if(return_lse.ptr() == Py_True, q, a.lse, {rows, heads});
  call.run(named(kernels, "attention"), a);
  return lse.is_none() ? out : py::object(py::make_tuple(out, lse));
}

inline py::object token_stats(const Kernel* kernels, H logits, H targets) {
  DirectCall call;
  TokenStats a = {};
  a.dtype = call.dtype_of(logits);
  a.logits = call.tensor(logits, call.torch.floats[a.dtype], {kAny, kAny});
  const int64_t rows = a.logits.shape[0];
  a.targets = call.optional(targets, call.torch.int64, {rows});
  if (!call.accepted) return py::none();
  const py::tuple results = py::make_tuple(call.empty(logits, call.float32, a.entropy, {rows}),
                                           call.empty_if(!targets.is_none(), logits, a.logprob, {rows}),
                                           call.empty(logits, call.float32, a.logsumexp, {rows}));
  call.run(named(kernels, "token_stats"), a);
  return results;
}

inline py::object topk_mask(const Kernel* kernels, H scores, H eligible, H ratio) {
  DirectCall call;
  TopkMask a = {};
  a.dtype = call.dtype_of(scores);
  a.scores = call.tensor(scores, call.torch.floats[a.dtype], {kAny, kAny});
  a.eligible = call.tensor(eligible, call.torch.boolean, {a.scores.shape[0], a.scores.shape[1]});
  a.ratio = call.number(ratio);
  call.require(a.ratio >= 0 && a.ratio <= 1);
  if (!call.accepted) return py::none();
  const py::object mask = call.empty(scores, call.torch.boolean, a.mask, {a.scores.shape[0], a.scores.shape[1]});
  call.run(named(kernels, "topk_mask"), a);
  return mask;
}

inline py::object beam_rerank(const Kernel* kernels, H confidence, H span_ids, H threshold, H reduce, H valid) {
  DirectCall call;
  BeamRerank a = {};
  a.dtype = call.dtype_of(confidence);
  a.confidence = call.tensor(confidence, call.torch.floats[a.dtype], {kAny, kAny, kAny});
  const int64_t batch = a.confidence.shape[0], beams = a.confidence.shape[1];
  a.span_ids = call.tensor(span_ids, call.torch.int32, {batch, beams, a.confidence.shape[2]});
  a.valid = call.optional(valid, call.torch.boolean, {batch, beams});
  a.threshold = call.number(threshold);
  auto is = [&](const char* word) {
    return PyUnicode_CheckExact(reduce.ptr()) && PyUnicode_CompareWithASCIIString(reduce.ptr(), word) == 0;
  };
  a.mean = is("mean");
  call.require((a.mean || is("min")) && !std::isnan(a.threshold));
  if (!call.accepted) return py::none();
  const py::tuple results = py::make_tuple(call.empty(confidence, call.torch.int64, a.index, {batch}),
                                           call.empty(confidence, call.torch.boolean, a.accepted, {batch}),
                                           call.empty(confidence, call.float32, a.beam_confidence, {batch, beams}));
  call.run(named(kernels, "beam_rerank"), a);
  return results;
}

}  // namespace direct
}  // namespace uq
