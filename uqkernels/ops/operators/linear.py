"""`linear`: a linear layer with the norm before it, and the activation, gate and residual after it."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from uqkernels.errors import InputError
from uqkernels.ops import _checks, _dispatch, _library
from uqkernels.ops._checks import as_rows, constant
from uqkernels.ops._dispatch import check_name
from uqkernels.ops._options import ACTIVATIONS, LinearOptions
from uqkernels.ops._reference import Examples, Random, in_float32
from uqkernels.ops.cpu_layers import BoundLinear, Norm

# In the order of `LinearOptions`.
_LINEAR_OPTIONS = (
    "Tensor? bias, str? activation, Tensor? gate, Tensor? gate_bias, Tensor? residual, str? norm, "
    "Tensor? norm_weight, Tensor? norm_bias, float eps"
)


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    gate: Tensor | None = None,
    gate_bias: Tensor | None = None,
    residual: Tensor | None = None,
    norm: str | None = None,
    norm_weight: Tensor | None = None,
    norm_bias: Tensor | None = None,
    eps: float = 1e-6,
    backend: str | None = None,
) -> Tensor:
    """Compute `activation(norm(x) @ weight.T + bias) + residual`.

    Only the result is rounded, except for several rows on a GPU, where cuBLAS takes and gives `x`'s dtype.

    Args:
        x: [..., K]. The result is [..., N], and it and every other tensor but the weights have `x`'s dtype.
        weight: [N, K]. If `x` is float32, it may be bfloat16 or float16, which halves the memory that is read.
        bias: [N].
        activation: "relu", "silu", "gelu", "gelu_tanh" or "quick_gelu".
        gate, gate_bias: a second weight and bias. The activation then applies to their result, which multiplies
            `weight`'s, as in a gated MLP.
        residual: [..., N].
        norm: "rms" or "layer", with `norm_weight` [K], `eps`, and an optional `norm_bias` [K].
    """
    check_name(backend)
    rows, _ = as_rows("x", x, None)
    if residual is not None:
        if residual.dim() != x.dim() or residual.shape[:-1] != x.shape[:-1]:
            raise InputError(
                f"residual must have a row for each of x's {list(x.shape[:-1])}, not {list(residual.shape)}"
            )
        residual, _ = as_rows("residual", residual, None)
    options = LinearOptions(bias, activation, gate, gate_bias, residual, norm, norm_weight, norm_bias, eps)
    constants = (constant(value) if isinstance(value, Tensor) else value for value in options)
    out = operator(backend, rows, constant(weight), *constants)
    return out.view(*x.shape[:-1], out.shape[1])


def check(x: Tensor, weight: Tensor, o: LinearOptions) -> None:
    _checks.leading("x", x, "rows", "K")
    _checks.leading("weight", weight, "N", "K")
    (rows, width), outputs = x.shape, len(weight)
    _checks.matches("weight", weight, x, weight.dtype if x.dtype == torch.float32 else x.dtype, (outputs, width))
    _checks.matches("gate", o.gate, x, weight.dtype, (outputs, width))
    for name, size in (("bias", outputs), ("gate_bias", outputs), ("norm_weight", width), ("norm_bias", width)):
        _checks.matches(name, getattr(o, name), x, x.dtype, (size,))
    _checks.matches("residual", o.residual, x, x.dtype, (rows, outputs))
    if weight.numel() == 0:
        raise InputError(f"weight is empty: {list(weight.shape)}")
    if o.activation not in (None, *ACTIVATIONS):
        raise InputError(f"activation must be None or one of {', '.join(ACTIVATIONS)}, not {o.activation!r}")
    if o.gate is None and o.gate_bias is not None:
        raise InputError("gate_bias was given without a gate")
    if o.norm not in (None, "rms", "layer"):
        raise InputError(f"norm must be None, 'rms' or 'layer', not {o.norm!r}")
    if (o.norm is None) != (o.norm_weight is None) or (o.norm is None and o.norm_bias is not None):
        raise InputError("norm and norm_weight must be given together, and norm_bias only with them")
    if not 0 <= o.eps < math.inf:
        raise InputError(f"eps must be finite and not negative, not {o.eps}")


def outputs(backend: str | None, x: Tensor, weight: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape[0], weight.shape[0])


@_library.operator(f"(str? backend, Tensor x, Tensor weight, {_LINEAR_OPTIONS}) -> Tensor", outputs)
def operator(backend: str | None, x: Tensor, weight: Tensor, *rest: Any) -> Tensor:
    options = LinearOptions(*rest)
    check(x, weight, options)
    if len(x) == 0:
        return outputs(backend, x, weight)
    return _dispatch.run("linear", backend, x, weight, options)


ACTIVATION_FUNCTIONS: dict[str | None, Callable[[Tensor], Tensor]] = {
    None: lambda x: x,
    "relu": F.relu,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
}


@in_float32
def reference(x: Tensor, weight: Tensor, o: LinearOptions) -> Tensor:
    """[R, K] and [N, K] -> [R, N], rounded once, at the end."""
    rows, activate = x.float(), ACTIVATION_FUNCTIONS[o.activation]
    if o.norm_weight is not None:
        rows = rows - rows.mean(-1, keepdim=True) if o.norm == "layer" else rows
        rows = rows * torch.rsqrt(rows.square().mean(-1, keepdim=True) + o.eps) * o.norm_weight
        rows = rows if o.norm_bias is None else rows + o.norm_bias

    def product(matrix: Tensor, bias: Tensor | None) -> Tensor:
        return F.linear(rows, matrix.float(), None if bias is None else bias.float())

    out = product(weight, o.bias)
    out = activate(out) if o.gate is None else activate(product(o.gate, o.gate_bias)) * out
    return (out if o.residual is None else out + o.residual).to(x.dtype)


def cpu(x: Tensor, weight: Tensor, o: LinearOptions) -> Tensor:
    weights, biases = ([weight], [o.bias]) if o.gate is None else ([o.gate, weight], [o.gate_bias, o.bias])
    norm = Norm(o.norm_weight, o.norm_bias, o.eps, o.norm == "layer")
    product = BoundLinear(weights, biases, [len(weight)] * len(weights), norm, o.activation, o.gate is not None)
    return product(x, o.residual)


def examples(random: Random) -> Examples:
    x, weight = random(150, 64), random(1001, 64) / 2
    gated: dict[str, Any] = dict(gate=weight.flip(0), activation="silu", norm="rms", norm_weight=random(64) / 8)
    yield "linear (one row)", lambda backend: (linear(x[0], weight, **gated, backend=backend),)
    yield "linear (many rows)", lambda backend: (linear(x, weight, **gated, backend=backend),)
