"""A vision tower of a fixed size, replayed from a CUDA graph.

Only a call with one tile and no other tensor is captured. More tiles keep a GPU busy for longer than their launches
take, and a tower that takes masks or grids waits for the device as it reads them.
"""

import contextlib
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from uqkernels.hf import alterations, patching
from uqkernels.hf.backend import TAP
from uqkernels.hf.fuse.snapshot import Snapshot, is_plain
from uqkernels.hf.loop.memory import kept_memory
from uqkernels.hf.models.anatomy import Anatomy

_FIXED_SIZE = ("clip_vision_model", "siglip_vision_model", "internvl_vision")
# For each tower: how it was when it was last seen, and what stands for that in its graph's key, or None for no graph.
_SEEN: weakref.WeakKeyDictionary[nn.Module, tuple[Snapshot, object | None]] = weakref.WeakKeyDictionary()


def _is_one_tile(tower: Any, arguments: Any) -> bool:
    size, tensors = tower.config.image_size, [x for x in tree_leaves(arguments) if isinstance(x, Tensor)]
    sides = tuple(size) if isinstance(size, list | tuple) else (size, size)
    return len(tensors) == 1 and tensors[0].dim() == 4 and (len(tensors[0]), *tensors[0].shape[2:]) == (1, *sides)


def tower_in_a_graph(anatomy: Anatomy) -> contextlib.AbstractContextManager[None]:
    """Within the block, and for this thread."""
    tower: Any = getattr(anatomy.model.base_model, "vision_tower", None)
    fixed = getattr(getattr(tower, "config", None), "model_type", None) in _FIXED_SIZE
    if not fixed or anatomy.device.type != "cuda" or getattr(anatomy.model, "hf_quantizer", None) is not None:
        return contextlib.nullcontext()

    def forward(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        own, memory = {name: x for name, x in kwargs.items() if name != TAP}, kept_memory(anatomy)
        wrapped = patching.instance_method(tower, "forward") is not None or alterations.global_hooks()
        if memory.graphs is None or wrapped or torch.is_grad_enabled() or not _is_one_tile(tower, (args, own)):
            return original(*args, **kwargs)
        if tower not in _SEEN or not _SEEN[tower][0].holds(tower):
            output = original(*args, **kwargs)  # At its first call, transformers may add hooks of its own.
            stock = is_plain(tower) and not tower.training and alterations.is_stock(*list(tower.modules())[1:])
            _SEEN[tower] = Snapshot(tower), object() if stock else None
            if not stock:
                return output
        if (state := _SEEN[tower][1]) is None:
            return original(*args, **kwargs)
        with memory.using():
            key = (state, tower.config._attn_implementation, *own)
            output = memory.graphs.run("the vision tower", key, lambda x, y: original(*x, **y), args, own)
            return tree_map_only(Tensor, Tensor.clone, output)

    return patching.override(tower, "forward", forward)
