"""`attention_mass`: the probability that each key receives, from another kernel's log-sum-exp."""

from typing import Any

import torch
from torch import Tensor

from uqkernels.errors import InputError
from uqkernels.ops import _checks, _dispatch, _library
from uqkernels.ops._checks import as_float32, constant
from uqkernels.ops._dispatch import check_name
from uqkernels.ops._options import AttentionOptions, key_shape
from uqkernels.ops._reference import Examples, Random, in_float32
from uqkernels.ops.operators.attention import (
    OPTIONS,
    add_mass,
    attend_on_cpu,
    attention,
    probabilities,
    scores_of,
    split,
    visible_keys,
)
from uqkernels.ops.operators.attention import check as check_attention


def attention_mass(
    q: Tensor,
    k: Tensor,
    lse: Tensor,
    mass: Tensor,
    *,
    key_mask: Tensor | None = None,
    kv_len: Tensor | None = None,
    causal: bool = True,
    scale: float | None = None,
    row_weight: Tensor | None = None,
    window: int | None = None,
    positions: Tensor | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    block_table: Tensor | None = None,
    backend: str | None = None,
) -> None:
    """Add each key's probability to `mass`, given the log-sum-exp `lse` [B, H, Q] from any attention kernel.

    The other arguments and the result are those of `attention`. `lse` must already include the `sinks`. A row
    whose `lse` is infinite, of either sign, adds nothing.
    """
    check_name(backend)
    options = AttentionOptions(
        _checks.scale(q, scale), causal, key_mask, kv_len, mass, as_float32(row_weight),
        window, positions, softcap, as_float32(sinks), block_table,
    )  # fmt: skip
    operator(backend, constant(q), constant(k), constant(lse), *options)


def check(q: Tensor, k: Tensor, lse: Tensor, o: AttentionOptions) -> None:
    check_attention(q, k, None, o)
    _checks.matches("lse", lse, q, torch.float32, q.shape[:3])
    if o.mass is None:
        raise InputError("attention_mass needs a mass to add to")


@_library.operator(f"(str? backend, Tensor q, Tensor k, Tensor lse, {OPTIONS}) -> ()", lambda *_: None)
def operator(backend: str | None, q: Tensor, k: Tensor, lse: Tensor, *rest: Any) -> None:
    options = AttentionOptions(*rest)
    check(q, k, lse, options)
    if q.numel() and k.numel() and key_shape(k, options.block_table)[1]:
        _dispatch.run("attention_mass", backend, q, k, lse, options)


@in_float32
def reference(q: Tensor, k: Tensor, lse: Tensor, o: AttentionOptions) -> None:
    visible = visible_keys(q, k, o)
    add_mass(probabilities(scores_of(q, k, visible, o), visible, lse), visible, o)


def cpu(q: Tensor, k: Tensor, lse: Tensor, o: AttentionOptions) -> None:
    attend_on_cpu(q, k, None, None, lse, o)


def pieces(q: Tensor, k: Tensor, lse: Tensor, o: AttentionOptions) -> None:
    for some, part, cached, own in split(q, k, o):
        reference(q[some, :, part], k[cached], lse[some, :, part], own)


def examples(random: Random) -> Examples:
    q, k = random(2, 6, 9, 64), random(2, 2, 150, 64)

    def call(backend: str) -> tuple[Tensor, ...]:
        mass = torch.zeros(2, 150, device=q.device)
        attention_mass(q, k, attention(q, k, k, return_lse=True, backend="reference")[1], mass, backend=backend)
        return (mass,)

    yield "attention_mass", call
