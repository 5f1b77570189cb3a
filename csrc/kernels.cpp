// Compiled once per instruction set, with UQ_SET naming it. The table below is the only symbol that leaves
// the object file: all else is in unnamed namespaces, so no set's code can stand in for another's.
#include "attention_few.h"
#include "attention_many.h"
#include "beam_rerank.h"
#include "decoder_layers.h"
#include "linear.h"
#include "linear_token_stats.h"
#include "narrow.h"
#include "split_heads.h"
#include "token_stats.h"
#include "topk_mask.h"

namespace uq {
namespace {

void attention(const Attention& a) {
  const Problem problem(a);
  if (problem.many.count) ManyRows(problem).run();
  if (problem.few.count) FewRows(problem).run();
  problem.finish_stray_rows();
}

void any_token_stats(const TokenStats& a) {
  with_type(a.dtype, [&](auto x) { token_stats<decltype(x)>(a); });
}

void linear_token_stats(const LinearTokenStats& a) { LogitStats(a).run(); }

void linear(const Linear& a) { FusedLinear(a).run(); }

void layers(const Pass& p) { decoder_layers(p, attention); }

void any_narrow(const Narrow& a) { a.dtype == kBFloat16 ? narrow<BFloat16>(a) : narrow<Float16>(a); }

void any_topk_mask(const TopkMask& a) {
  with_type(a.dtype, [&](auto x) { topk_mask<decltype(x)>(a); });
}

void any_beam_rerank(const BeamRerank& a) {
  with_type(a.dtype, [&](auto x) { beam_rerank<decltype(x)>(a); });
}

template <class Arguments>
Arguments arguments_of(void (*)(const Arguments&));

// Python calls it as `_C.name`, with the fields of its struct in order.
template <auto function>
constexpr Kernel kernel(const char* name, int64_t views, int64_t reals = 0) {
  using Arguments = decltype(arguments_of(function));
  return {name, [](const void* a) { function(*static_cast<const Arguments*>(a)); }, views, reals, sizeof(Arguments)};
}

}  // namespace

// Constant, since code that ran at load time might use instructions that the processor lacks.
constexpr Kernels UQ_SET = {
    kernel<attention>("attention", 18, 2),
    kernel<any_token_stats>("token_stats", 5),
    kernel<linear_token_stats>("linear_token_stats", 7, 1),
    kernel<any_topk_mask>("topk_mask", 3, 1),
    kernel<any_beam_rerank>("beam_rerank", 6, 1),
    kernel<linear>("linear", 11, 1),
    kernel<split_heads>("split_heads", 8, 1),
    kernel<any_narrow>("narrow", 3),
    kernel<layers>("decoder_layers", 0),  // for LayerStack alone
    {},
};

}  // namespace uq
