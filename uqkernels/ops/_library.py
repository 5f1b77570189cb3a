"""Registers the ops as `torch.ops.uqkernels.*`, so that `torch.compile` and CUDA graphs see one opaque call each.

The arguments are checked here, behind the operator, so that no route reaches a kernel unchecked.
`Library.impl` is used because `torch.library.custom_op` costs several times as much a call. Even so,
PyTorch's dispatcher costs as much as a short decode kernel, so an eager call that nothing is tracing skips it.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from uqkernels.ops import _checks, _dispatch, cpu
from uqkernels.ops._options import AttentionOptions, LinearOptions, PackedOptions, key_shape

_LIBRARY = torch.library.Library("uqkernels", "DEF")

# In the order of `AttentionOptions`.
_OPTIONS = (
    "float scale, bool causal, Tensor? key_mask, Tensor? kv_len, Tensor(a!)? mass, Tensor? row_weight, "
    "int? window, Tensor? positions, float? softcap, Tensor? sinks, Tensor? block_table"
)

# In the order of `PackedOptions`.
_PACKED_OPTIONS = (
    "float scale, Tensor row_starts, Tensor sequence, Tensor prefix_len, SymInt? max_rows, Tensor? key_mask, "
    "Tensor? row_mask, Tensor? positions, int? window, float? softcap, Tensor? sinks, Tensor? block_table, "
    "Tensor(a!)? mass, Tensor? mass_rows"
)

# In the order of `LinearOptions`.
_LINEAR_OPTIONS = (
    "Tensor? bias, str? activation, Tensor? gate, Tensor? gate_bias, Tensor? residual, str? norm, "
    "Tensor? norm_weight, Tensor? norm_bias, float eps"
)

_PLAIN = frozenset({Tensor, torch.nn.Parameter, type(None), bool, int, float, str})


def intercepted() -> bool:
    """Whether a compiler, a tracer or a mode expects to see each operator that runs."""
    return bool(
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
    )


def _unwatched(args: tuple[Any, ...]) -> bool:
    """Whether no compiler, tracer, profiler, mode or tensor subclass could tell that the dispatcher was skipped."""
    return not (intercepted() or not _PLAIN.issuperset(map(type, args)) or torch.autograd._profiler_enabled())


def direct(backend: str | None, first: Any) -> Any:
    """The C++ extension if a call may be offered straight to it, and otherwise None.

    Its `try_<op>` functions check the arguments and run the kernel, or return None for the usual route to take over.
    """
    chosen = _dispatch._PREFERENCE["cpu"][0] if backend is None else backend
    suits = chosen == "cpu" and type(first) is Tensor and first.is_cpu
    return cpu._C if suits and not intercepted() and not torch.autograd._profiler_enabled() else None


def _operator(signature: str, fake: Callable[..., Any]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        name = function.__name__
        _LIBRARY.define(name + signature)
        _LIBRARY.impl(name, function, "CompositeExplicitAutograd")
        torch.library.register_fake(f"uqkernels::{name}", fake, lib=_LIBRARY)
        operator = getattr(torch.ops.uqkernels, name).default

        def call(*args: Any) -> Any:
            return function(*args) if _unwatched(args) else operator(*args)

        return call

    return register


def _attention_outputs(backend: str | None, q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    batch, heads, rows, size = q.shape
    out = q.new_empty(batch, rows, heads, size).transpose(1, 2)
    return out, q.new_empty(batch, heads, rows, dtype=torch.float32)


def _packed_outputs(backend: str | None, q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), q.new_empty(q.shape[:2], dtype=torch.float32)


def _stats_outputs(backend: str | None, x: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return tuple(x.new_empty(x.shape[0], dtype=torch.float32) for _ in range(3))


def _mask_output(backend: str | None, scores: Tensor, *_: Any) -> Tensor:
    return scores.new_empty(scores.shape, dtype=torch.bool)


def _linear_output(backend: str | None, x: Tensor, weight: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape[0], weight.shape[0])


def _rerank_outputs(backend: str | None, confidence: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    batch, beams, _length = confidence.shape
    return (
        confidence.new_empty(batch, dtype=torch.int64),
        confidence.new_empty(batch, dtype=torch.bool),
        confidence.new_empty(batch, beams, dtype=torch.float32),
    )


@_operator(f"(str? backend, Tensor q, Tensor k, Tensor v, {_OPTIONS}) -> (Tensor, Tensor)", _attention_outputs)
def attention(backend: str | None, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    """Returns `out` [B, H, Q, D] laid out in memory as [B, Q, H, D], the order that the output projection reads.

    A backend's result is copied only if it has another layout.
    """
    options = AttentionOptions(*rest)
    _checks.attention(q, k, v, options)
    if q.numel() == 0 or k.numel() == 0 or key_shape(k, options.block_table)[1] == 0:
        out, lse = _attention_outputs(backend, q)
        return out.zero_(), lse.fill_(-torch.inf) if options.sinks is None else lse.copy_(options.sinks[:, None])
    out, lse = _dispatch.run("attention", backend, q, k, v, options)
    _, heads, rows, size = out.shape
    if out.stride() != (rows * heads * size, size, heads * size, 1):
        out = out.transpose(1, 2).contiguous().transpose(1, 2)
    return out, lse.contiguous()


@_operator(f"(str? backend, Tensor q, Tensor k, Tensor lse, {_OPTIONS}) -> ()", lambda *_: None)
def attention_mass(backend: str | None, q: Tensor, k: Tensor, lse: Tensor, *rest: Any) -> None:
    options = AttentionOptions(*rest)
    _checks.attention_mass(q, k, lse, options)
    if q.numel() and k.numel() and key_shape(k, options.block_table)[1]:
        _dispatch.run("attention_mass", backend, q, k, lse, options)


@_operator(
    f"(str? backend, Tensor q, Tensor k, Tensor v, Tensor k_cache, Tensor v_cache, {_PACKED_OPTIONS})"
    " -> (Tensor, Tensor)",
    _packed_outputs,
)
def packed_attention(
    backend: str | None, q: Tensor, k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, *rest: Any
) -> tuple[Tensor, Tensor]:
    options = PackedOptions(*rest)
    _checks.packed_attention(q, k, v, k_cache, v_cache, options)
    if q.numel() == 0 or options.sequence.numel() == 0:
        out, lse = _packed_outputs(backend, q)
        return out.zero_(), lse.fill_(-torch.inf) if options.sinks is None else lse.copy_(options.sinks)
    if k_cache.numel() == 0 or (options.block_table is not None and options.block_table.numel() == 0):
        # Backends meet an empty cache in one form only: a single dense sequence with no slots.
        k_cache = v_cache = k.new_empty(1, k.shape[1], 0, k.shape[2])
        options = options._replace(key_mask=None, block_table=None, mass=None, mass_rows=None)
    elif options.mass is not None and options.mass.numel() == 0:
        options = options._replace(mass=None, mass_rows=None)
    return _dispatch.run("packed_attention", backend, q, k, v, k_cache, v_cache, options)


@_operator("(str? backend, Tensor scores, Tensor eligible, float ratio) -> Tensor", _mask_output)
def topk_mask(backend: str | None, scores: Tensor, eligible: Tensor, ratio: float) -> Tensor:
    _checks.topk_mask(scores, eligible, ratio)
    if scores.numel() == 0:
        return _mask_output(backend, scores)
    return _dispatch.run("topk_mask", backend, scores, eligible, ratio).contiguous()


@_operator("(str? backend, Tensor logits, Tensor? targets) -> (Tensor, Tensor, Tensor)", _stats_outputs)
def token_stats(backend: str | None, logits: Tensor, targets: Tensor | None) -> tuple[Tensor, ...]:
    _checks.token_stats(logits, targets)
    if len(logits) == 0:
        return _stats_outputs(backend, logits)
    return _dispatch.run("token_stats", backend, logits, targets)


@_operator(
    "(str? backend, Tensor hidden, Tensor weight, Tensor? targets, Tensor? bias, float? softcap)"
    " -> (Tensor, Tensor, Tensor)",
    _stats_outputs,
)
def linear_token_stats(backend: str | None, hidden: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    _checks.linear_token_stats(hidden, *rest)
    if len(hidden) == 0:
        return _stats_outputs(backend, hidden)
    return _dispatch.run("linear_token_stats", backend, hidden, *rest)


@_operator(f"(str? backend, Tensor x, Tensor weight, {_LINEAR_OPTIONS}) -> Tensor", _linear_output)
def linear(backend: str | None, x: Tensor, weight: Tensor, *rest: Any) -> Tensor:
    options = LinearOptions(*rest)
    _checks.linear(x, weight, options)
    if len(x) == 0:
        return _linear_output(backend, x, weight)
    return _dispatch.run("linear", backend, x, weight, options)


@_operator(
    "(str? backend, Tensor confidence, Tensor span_ids, float threshold, str reduce, Tensor? valid)"
    " -> (Tensor, Tensor, Tensor)",
    _rerank_outputs,
)
def beam_rerank(backend: str | None, confidence: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    _checks.beam_rerank(confidence, *rest)
    if len(confidence) == 0:
        return _rerank_outputs(backend, confidence)
    return _dispatch.run("beam_rerank", backend, confidence, *rest)
