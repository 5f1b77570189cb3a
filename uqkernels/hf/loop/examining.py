"""What the loop may do with a model as it is now: whether it can take it at all, fuse it, and capture it."""

import warnings
from dataclasses import dataclass

import torch
from torch import nn

from uqkernels.engine.graphs import first_line
from uqkernels.hf import alterations
from uqkernels.hf.backend import has_kernels
from uqkernels.hf.fuse import stack as stacks
from uqkernels.hf.fuse.forward import suspended
from uqkernels.hf.fuse.snapshot import Snapshot, is_plain
from uqkernels.hf.loop.calling import Calling
from uqkernels.hf.loop.trial import first_wrong_layer
from uqkernels.hf.models.anatomy import Anatomy
from uqkernels.hf.passes.head import PLAIN_HEAD
from uqkernels.ops import _dispatch, _extension


def _has_experts(decoder: nn.Module) -> bool:
    return any("experts" in module._modules for module in decoder.modules())


def loop_knows(anatomy: Anatomy) -> bool:
    """Whether a decode step of this kind of model is a side pass, whose result for a row depends on no other row."""
    device = anatomy.device
    on_gpu = _dispatch.is_gpu(device)
    return (
        not (anatomy.has_encoder or anatomy.adapters() or anatomy.rescales_rotation)
        and set(anatomy.layer_kinds) <= {"full_attention", "sliding_attention"}
        and anatomy.plain_length is None
        and not torch.is_autocast_enabled(device.type)
        and (has_kernels(device) if on_gpu else device.type == "cpu" and _extension.instruction_set() is not None)
        # On a GPU, `generate()` may switch a mixture of experts to other kernels for its decode steps.
        and not (on_gpu and _has_experts(anatomy.decoder))
    )


@dataclass(frozen=True, eq=False)
class Examined:
    """What was found out about a decoder. It holds for as long as `snapshot` does.

    Attributes:
        stock: it runs only its library's code, on ordinary weights, so a replay of its kernels skips nothing.
    """

    snapshot: Snapshot
    stock: bool
    stack: stacks.Stack | None
    on_gpu: bool


def _tried_stack(anatomy: Anatomy, calling: Calling) -> stacks.Stack | None:
    # Other families get their logits from their own forward pass, which calls their own layers.
    known = anatomy.model.config.model_type in PLAIN_HEAD and not calling.per_token
    if not known or (stack := stacks.stack_of(anatomy.decoder)) is None:
        return None
    try:
        with suspended():
            layer = first_wrong_layer(anatomy, calling, stack)
        cause = None if layer is None else f"the fused layer {layer} differs from the model's own"
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        cause = f"a fused layer raised {first_line(error)}"
    if cause is not None:
        warnings.warn(f"the decoder of {anatomy.name} runs its own layers, and so more slowly: {cause}", stacklevel=1)
    return stack if cause is None else None


def examined(anatomy: Anatomy, calling: Calling) -> Examined:
    """The same object for as long as the decoder's parts stay as they are. Its own hooks are not among those."""
    decoder, on_gpu = anatomy.decoder, _dispatch.is_gpu(anatomy.device)
    known: Examined | None = stacks.examined.get(decoder)
    if (
        known
        and known.on_gpu == on_gpu
        and known.snapshot.holds(decoder)
        and (not known.stack or known.stack.is_current())
    ):
        return known
    parts = (module for module in decoder.modules() if module is not decoder)
    foreign = anatomy.adapters() or getattr(anatomy.model, "hf_quantizer", None) is not None
    stock = alterations.is_stock(*parts) and is_plain(decoder) and not foreign
    stack = _tried_stack(anatomy, calling) if stock else None
    known = stacks.examined[decoder] = Examined(Snapshot(decoder), stock, stack, on_gpu)
    return known
