"""A store of vision features, so that the vision tower reads each image once.

    store = FeatureStore("features")          # or FeatureStore(), in memory only
    with store.attach(model):
        model.generate(**inputs)

An entry is keyed by the vision weights, their dtype, transformers' version and the pixel values.
"""

import contextlib
import inspect
import json
import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map
from transformers.modeling_outputs import BaseModelOutputWithPooling

from uqkernels.errors import UnsupportedError
from uqkernels.files.hashing import digest
from uqkernels.files.writing import write_file
from uqkernels.hf import patching
from uqkernels.hf.models.fingerprints import vision_fingerprint

FORMAT_VERSION = 1

# Models read only the projected features. These other fields are many times larger.
_DROPPED = ("last_hidden_state", "hidden_states", "attentions")
# When these are a call's only tensors, its rows are independent images or samples.
_PER_ROW = {"pixel_values", "pixel_attention_mask", "image_sizes"}

_Features = dict[str, Any]  # field name to a tensor, or to nested lists of tensors


def _size(features: _Features) -> int:
    return sum(tensor.nbytes for tensor in tree_leaves(features))


def _tower_key(model: nn.Module, owner: nn.Module) -> str:
    settings = [getattr(model.config, f"vision_feature_{name}", None) for name in ("layer", "select_strategy")]
    return vision_fingerprint(model, owner, FORMAT_VERSION, transformers.__version__, settings)


def _rows(arguments: dict[str, Any]) -> list[dict[str, Any]]:
    """A batch as one call a row, so that an image is found again in any other batch."""
    tensors = {name: value for name, value in arguments.items() if isinstance(value, Tensor)}
    pixels = tensors.get("pixel_values")
    if (
        pixels is None
        or pixels.dim() < 4
        or not tensors.keys() <= _PER_ROW
        or any(len(tensor) != len(pixels) for tensor in tensors.values())
        or any(isinstance(arguments.get(name), list | tuple) for name in _PER_ROW)
        or not pixels.flatten(1).any(1).all()  # Idefics3 pads with zeros, and needs one real image a call
    ):
        return [arguments]
    return [arguments | {name: x[i : i + 1] for name, x in tensors.items()} for i in range(len(pixels))]


def _join(parts: list[Any]) -> Any:
    if len(parts) == 1:
        return parts[0]
    return torch.cat(parts) if isinstance(parts[0], Tensor) else [item for part in parts for item in part]


class FeatureStore:
    """Keeps up to `max_bytes` of the most recently used features in memory, and all of them in `folder`.

    Threads and processes may share a store and a folder. `hits` and `misses` count look-ups.
    """

    def __init__(self, folder: str | os.PathLike[str] | None = None, max_bytes: int = 256 << 20) -> None:
        self.folder = None if folder is None else Path(folder)
        self.max_bytes = max_bytes
        self.hits = self.misses = 0
        self._memory: OrderedDict[str, _Features] = OrderedDict()
        self._bytes = 0
        self._lock = threading.Lock()
        if self.folder is not None:
            self.folder.mkdir(parents=True, exist_ok=True)

    @contextlib.contextmanager
    def attach(self, model: Any) -> Iterator["FeatureStore"]:
        """Serve `model`'s image features from the store. Calls that need gradients go to the tower."""
        owner = _owner(model)
        if owner is None:
            raise UnsupportedError(f"{type(model).__name__} has no get_image_features whose result we can store")
        tower, signature = _tower_key(model, owner), inspect.signature(owner.get_image_features)

        def get_image_features(compute: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if torch.is_grad_enabled() or kwargs.get("return_dict") is False:
                return compute(*args, **kwargs)
            arguments = dict(zip(signature.parameters, args, strict=False)) | kwargs
            rows = [self._features(tower, compute, row) for row in _rows(arguments)]
            device = next(value.device for value in arguments.values() if isinstance(value, Tensor))
            output = BaseModelOutputWithPooling()
            for name in rows[0]:
                # A copy, so that nothing the model does in place reaches the store.
                output[name] = tree_map(lambda x: x.to(device, copy=True), _join([row[name] for row in rows]))
            return output

        with patching.override(owner, "get_image_features", get_image_features, all_threads=True):
            yield self

    @staticmethod
    def supports(model: Any) -> bool:
        return _owner(model) is not None

    def _features(self, tower: str, compute: Callable[..., Any], arguments: dict[str, Any]) -> _Features:
        inputs = [
            part
            for name, value in sorted(arguments.items())
            if isinstance(value, Tensor | list | tuple) or (name.startswith("vision_") and value is not None)
            for part in (name, *(value if isinstance(value, list | tuple) else [value]))
        ]
        device = next(value.device.type for value in arguments.values() if isinstance(value, Tensor))
        autocast = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
        key = digest(tower, autocast, *inputs)
        with self._lock:
            features = self._memory.get(key)
        features = features or self._read(key)
        found = features is not None
        if features is None:
            output = compute(**arguments | {"return_dict": True})
            # Not `items()`, which in transformers 5.17 misses a field that was assigned afterwards.
            kept = {name: x for name, x in vars(output).items() if x is not None and name not in _DROPPED}
            if "pooler_output" not in kept:
                raise UnsupportedError("this model's get_image_features returns no pooler_output to store")
            features = tree_map(lambda x: x.to("cpu", copy=True).contiguous(), kept)
            self._write(key, features)
        self._remember(key, features, found)
        return features

    def _remember(self, key: str, features: _Features, found: bool) -> None:
        with self._lock:
            self.hits += found
            self.misses += not found
            if key not in self._memory:
                self._memory[key] = features
                self._bytes += _size(features)
            self._memory.move_to_end(key)
            while self._bytes > self.max_bytes:
                self._bytes -= _size(self._memory.popitem(last=False)[1])

    def _read(self, key: str) -> _Features | None:
        if self.folder is None:
            return None
        try:
            with safe_open(self.folder / f"{key}.safetensors", "pt") as file:
                return tree_map(file.get_tensor, json.loads(file.metadata()["layout"]))
        except (FileNotFoundError, SafetensorError):  # a damaged entry is computed and written again
            return None

    def _write(self, key: str, features: _Features) -> None:
        if self.folder is None:
            return
        tensors: dict[str, Tensor] = {}

        def name(tensor: Tensor) -> str:
            tensors[str(len(tensors))] = tensor
            return str(len(tensors) - 1)

        metadata = {"format_version": str(FORMAT_VERSION), "layout": json.dumps(tree_map(name, features))}
        write_tensors(self.folder / f"{key}.safetensors", tensors, metadata)


def write_tensors(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str]) -> None:
    """Write a safetensors file whole or not at all, even if the process is killed."""
    write_file(path, save(tensors, metadata))


def _owner(model: Any) -> Any:
    """The innermost module with `get_image_features`: the outer ones call it."""
    owners = [module for module in model.modules() if hasattr(type(module), "get_image_features")]
    return owners[-1] if owners else None
