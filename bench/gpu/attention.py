"""The attention ops, timed in CUDA graphs.

`attention` with mass is compared with the fastest form of SDPA without it, on a cold cache. `packed_attention` is
compared with two calls of `attention` and a merge, on a warm one.
"""

import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from bench.gpu.rig import Measurements, Rig, Timer, check
from bench.packings import PACKINGS, PackedCall, Packing
from uqkernels import ops

# Heads, key heads, keys and head size.
MODELS = {"LLaVA-1.5-7B": (32, 32, 637, 128), "Qwen2.5-VL-7B": (28, 4, 1400, 128), "SmolVLM": (9, 3, 1100, 64)}
_TOY = {"toy": (2, 1, 70, 16)}
_TOY_PACKINGS = {"toy": Packing((5, 2, 2), 20, hidden=0.6, shared=True, with_mass=2)}
_SDPA = {"flash": SDPBackend.FLASH_ATTENTION, "cudnn": SDPBackend.CUDNN_ATTENTION}
_DECODE_TARGET = 1.05

Shape = tuple[int, int, int, int]


def _inputs(rig: Rig, shape: Shape, batch: int, rows: int) -> tuple[Tensor, Tensor, Tensor]:
    heads, kv_heads, keys, size = shape
    q = rig.randn(batch, rows, heads, size).mul_(2).transpose(1, 2)
    return q, rig.randn(batch, kv_heads, keys, size), rig.randn(batch, kv_heads, keys, size)


def _knockout(k: Tensor, rows: int) -> Tensor:
    """60% of the keys hidden, and never a row's own."""
    mask = torch.rand(len(k), k.shape[2], device=k.device) >= 0.6
    mask[:, -rows:] = True
    return mask


def _checked(q: Tensor, k: Tensor, v: Tensor, backend: str | None = "triton", **options: Any) -> float:
    def run(name: str | None) -> tuple[Tensor, ...]:
        mass = torch.zeros(len(q), k.shape[2], device=q.device)
        return *ops.attention(q, k, v, mass=mass, return_lse=True, backend=name, **options), mass

    actual, expected = run(backend), run("reference")
    check(actual[1:], expected[1:], 1e-4)
    return check(actual[:1], expected[:1], 1e-2)


def _sdpa(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    return F.scaled_dot_product_attention(q, k, v, enable_gqa=q.shape[1] != k.shape[1], **options)


def _folded(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    return _sdpa(q.reshape(len(q), k.shape[1], -1, q.shape[3]), k, v, **options)


def _baselines(
    rig: Rig,
    forms: Mapping[str, Callable[..., Tensor]],
    inputs: Sequence[tuple[Tensor, ...]],
    kernels: Mapping[str, SDPBackend] = _SDPA,
) -> dict[str, Timer]:
    """Every form under every kernel that takes it."""
    timers = {}
    for kernel_name, kernel in kernels.items():
        for form_name, form in forms.items():
            with sdpa_kernel(kernel), warnings.catch_warnings(action="ignore"):
                try:
                    form(*inputs[0])
                except RuntimeError:  # This kernel declines these arguments.
                    continue
                timers[f"sdpa {kernel_name} {form_name}"] = rig.graphed(form, inputs)
    return timers


def _against_sdpa(times: dict[str, float], ours: str) -> dict[str, Any]:
    best = min((name for name in times if name.startswith("sdpa")), key=times.__getitem__)
    return {"seconds": times, "baseline": best, "time_over_baseline": times[ours] / times[best]}


def _decode(rig: Rig, shape: Shape, batch: int) -> dict[str, Any]:
    q, k, v = _inputs(rig, shape, batch, 1)
    mask, mass = _knockout(k, 1), torch.zeros(batch, k.shape[2], device=rig.device)
    error = max(_checked(q, k, v), _checked(q, k, v, key_mask=mask))
    inputs, ours = rig.copies(q, k, v), partial(ops.attention, backend="triton")
    forms = {"grouped": _sdpa, "folded": _folded} if shape[0] != shape[1] else {"plain": _sdpa}
    timers = {
        "with mass": rig.graphed(partial(ours, mass=mass), inputs),
        "no mass": rig.graphed(ours, inputs),
        "with mass, 60% hidden": rig.graphed(partial(ours, mass=mass, key_mask=mask), inputs),
        "eager with mass": rig.eager(partial(ours, q, k, v, mass=mass), 50),
        "eager sdpa": rig.eager(partial(_sdpa, q, k, v), 50),
    }
    times = rig.race({**timers, **_baselines(rig, forms, inputs)})
    result = _against_sdpa(times, "with mass")
    return {
        **result,
        "target": _DECODE_TARGET,
        "met": rig.verdict(result["time_over_baseline"] <= _DECODE_TARGET),
        "share_of_copy_bandwidth": 2 * k.nbytes / times["with mass"] / rig.copy_bandwidth,
        "relative_error": error,
    }


def _replay(rig: Rig, shape: Shape, rows: int) -> dict[str, Any]:
    q, k, v = _inputs(rig, shape, 1, rows)
    mask, keys, group = _knockout(k, rows), k.shape[2], shape[0] // shape[1]
    error = _checked(q, k, v, key_mask=mask)
    # SDPA is given its mask ready made: additive, and with the aligned rows that its kernels want.
    bias = q.new_zeros(1, 1, group * rows, keys + -keys % 16)[..., :keys]
    bias.masked_fill_(~mask.expand(rows, keys).tril(keys - rows).repeat(group, 1), -torch.inf)
    inputs, kernels = rig.copies(q, k, v), {**_SDPA, "efficient": SDPBackend.EFFICIENT_ATTENTION}
    timers = _baselines(rig, {"folded": partial(_folded, attn_mask=bias)}, inputs, kernels)
    timers["ours"] = rig.graphed(partial(ops.attention, key_mask=mask, backend="triton"), inputs)
    return {**_against_sdpa(rig.race(timers), "ours"), "relative_error": error}


def _prefill(rig: Rig, shape: Shape, rows: int) -> dict[str, Any]:
    q, k, v = _inputs(rig, (*shape[:2], rows, shape[3]), 1, rows)
    error = max(_checked(q, k, v), _checked(q, k, v, backend=None))
    lse, mass = ops.attention(q, k, v, return_lse=True)[1], torch.zeros(1, rows, device=rig.device)
    timers = {
        "triton": rig.graphed(partial(ops.attention, q, k, v, backend="triton")),
        "backend=None": rig.graphed(partial(ops.attention, q, k, v)),
        "attention_mass": rig.graphed(partial(ops.attention_mass, q, k, lse, mass, backend="triton")),
    }
    times = rig.race({**timers, **_baselines(rig, {"causal": partial(_sdpa, is_causal=True)}, [(q, k, v)])}, 5)
    return {**_against_sdpa(times, "triton"), "relative_error": error}


def _packed(rig: Rig, shape: Shape, packing: Packing) -> dict[str, Any]:
    call = PackedCall(packing, (shape[0], shape[1], shape[3]), rig.randn)
    error = check(call.results("triton"), call.results("reference"), 1e-2)
    forms = {"ours": partial(call.packed, "triton"), **call.baselines("triton")}
    times = rig.race({name: rig.graphed(form) for name, form in forms.items()})
    best = min((name for name in times if name != "ours"), key=times.__getitem__)
    ratio = times["ours"] / times[best]
    verdict = {"target": 1.0, "met": rig.verdict(ratio <= 1)}
    return {"seconds": times, "baseline": best, "time_over_baseline": ratio, **verdict, "relative_error": error}


def measurements(rig: Rig) -> Measurements:
    models = rig.pick(MODELS, _TOY)
    for name, shape in models.items():
        for batch in rig.pick((1, 32), (2,)):
            yield f"decode, {name}, batch {batch}", partial(_decode, rig, shape, batch)
    name, shape = next(iter(models.items()))
    for rows in rig.pick((56, 286), (20,)):
        yield f"replay of {rows} rows, {name}", partial(_replay, rig, shape, rows)
    rows = rig.pick(4096, 64)
    yield f"prefill of {rows} rows, {name}", partial(_prefill, rig, shape, rows)
    for label, packing in rig.pick(PACKINGS, _TOY_PACKINGS).items():
        yield f"packed, {label}, {name}", partial(_packed, rig, shape, packing)
