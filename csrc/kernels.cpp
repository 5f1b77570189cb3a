// Compiled once per instruction set, with UQ_SET naming it. The table below is the only symbol that leaves
// the object file: all else is in unnamed namespaces, so no set's code can stand in for another's.
#include "attention_few.h"
#include "attention_many.h"
#include "beam_rerank.h"
#include "linear_token_stats.h"
#include "token_stats.h"
#include "topk_mask.h"

namespace uq {
namespace {

template <class T>
void attention(const Attention& a) {
  const Problem<T> problem(a);
  if (problem.group * problem.rows <= kFewRows) return FewRows<T>(problem).run();
  ManyRows<T>(problem).run();
}

}  // namespace

const Kernels UQ_SET = {
    [](const Attention& a) { with_type(a.dtype, [&](auto x) { attention<decltype(x)>(a); }); },
    [](const TokenStats& a) { with_type(a.dtype, [&](auto x) { token_stats<decltype(x)>(a); }); },
    [](const LinearTokenStats& a) { with_type(a.dtype, [&](auto x) { Linear<decltype(x)>(a).run(); }); },
    [](const TopkMask& a) { with_type(a.dtype, [&](auto x) { topk_mask<decltype(x)>(a); }); },
    [](const BeamRerank& a) { with_type(a.dtype, [&](auto x) { beam_rerank<decltype(x)>(a); }); },
};

}  // namespace uq
