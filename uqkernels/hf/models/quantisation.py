"""Quantised models: loading one, and what its layers do to the numbers.

A side pass goes through a quantised layer's own `forward`, so quantised weights need nothing special. Quantised
activations make a row's result depend on rounding, and with one scale for a whole tensor, on the other rows too.
"""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from transformers import BitsAndBytesConfig

_LIBRARIES = ("bitsandbytes.", "optimum.quanto.", "torch.ao.nn.quantized.")
_COLUMNS = 16


def bitsandbytes_config(name: str, dtype: torch.dtype) -> BitsAndBytesConfig:
    """For `--quantize`. `dtype` is what the model computes in."""
    if name == "8bit":
        return BitsAndBytesConfig(load_in_8bit=True)
    return BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype)


def _has_bfloat16_kernel(layer: Any) -> bool:
    """On a CPU with AVX-512's bfloat16, bitsandbytes multiplies 4-bit weights in that type whatever it was told."""
    return bool(vars(layer).get("support_avx512bf16_for_cpu")) and layer.weight.device.type == "cpu"


def spare_odd_widths(model: Any) -> None:
    """Keeps bitsandbytes' bfloat16 kernel from the layers that it would crash on, as Qwen2.5-VL's of width 3420."""
    for layer in filter(_has_bfloat16_kernel, model.modules()):
        if layer.out_features % 32 or layer.in_features % layer.weight.blocksize:
            layer.support_avx512bf16_for_cpu = False


def scheme(layer: nn.Module) -> str | None:
    """A name for the way in which `layer` itself is quantised, or None if it is not.

    It stays the same when a library repacks the weights, as two of them do in the first forward pass.
    """
    own, weight = vars(layer), layer._parameters.get("weight")
    if (described := own.get("quantization_scheme")) is not None:  # compressed-tensors
        parts = (described.weights, described.input_activations)
        return " ".join(f"{part.type}{part.num_bits}" for part in parts if part is not None)
    if type(layer).__module__.startswith(_LIBRARIES):
        kind = getattr(weight, "quant_type", None) or getattr(own.get("weight_qtype"), "name", "")
        return f"{type(layer).__name__} {kind}"
    if weight is not None and type(weight).__module__.startswith("torchao."):
        return type(weight).__name__
    if (weight is not None and weight.dtype.itemsize == 1) or "qweight" in layer._buffers:
        return type(layer).__name__
    return None


@torch.no_grad()
def weight_columns(layer: Any) -> Tensor:
    """The first few columns of a quantised layer's weights, [outputs, columns], up to a positive scale for each.

    They are the same however the library has packed them.
    """
    weight = layer._parameters.get("weight")
    if "weight_packed" in layer._parameters and hasattr(layer, "quantization_scheme"):  # before its first pass
        from compressed_tensors.compressors import decompress_module

        # The library works in place, so it gets a copy of the layer that shares its tensors.
        layer = copy.copy(layer)
        layer._parameters, layer._buffers = dict(layer._parameters), dict(layer._buffers)
        decompress_module(layer)
        weight = layer.weight
    is_plain = type(weight) is nn.Parameter and not weight.is_meta
    if weight is not None and (is_plain or not hasattr(layer, "in_features")):
        return (weight.data if is_plain else weight.dequantize()).flatten(1)[:, :_COLUMNS].float()
    tensors = [*layer.parameters(), *layer.buffers()]
    if not hasattr(layer, "in_features") or not tensors:
        return torch.zeros(0)
    # Every library can multiply. The last row of the input is zero, and gives the bias.
    dtype = next((x.dtype for x in tensors if x.is_floating_point() and x.dtype.itemsize > 1), torch.float32)
    device = "cpu" if tensors[0].is_meta else tensors[0].device  # an offloaded layer moves its input
    rows = 1024 * torch.eye(min(_COLUMNS, layer.in_features), layer.in_features, dtype=dtype, device=device)
    out = layer.forward(torch.cat([rows, torch.zeros_like(rows[:1])])).float()
    return (out[:-1] - out[-1]).T


def _activations(layer: nn.Module) -> Any:
    """The library's own description of how `layer` rounds its input, or None."""
    own = vars(layer)
    return (
        getattr(own.get("quantization_scheme"), "input_activations", None)
        or getattr(layer._parameters.get("weight"), "act_quant_kwargs", None)
        or own.get("activation_qtype")
        or own.get("activation_scheme")
    )


def shares_one_scale(layer: nn.Module) -> bool:
    """Whether `layer` rounds its input to integers with one scale that it takes from all the rows of a pass."""
    if type(layer).__module__.startswith("torch.ao.nn.quantized.dynamic."):
        return True
    if (how := _activations(layer)) is None:
        return False
    if hasattr(how, "granularity"):  # torchao
        return "Int8" in type(how).__name__ and "PerTensor" in repr(how.granularity)
    return getattr(how, "dynamic", False) is True and how.strategy == "tensor" and how.type == "int"


def rounding(model: Any) -> torch.dtype:
    """The dtype by whose rounding two correct passes of `model` differ. Activations in 8 bits count as bfloat16."""
    for layer in model.modules():
        coarse = (
            _activations(layer) is not None or type(layer).__name__ == "Linear8bitLt" or _has_bfloat16_kernel(layer)
        )
        if coarse or vars(layer).get("compute_dtype") in (torch.float16, torch.bfloat16):
            return torch.bfloat16
    return model.dtype
