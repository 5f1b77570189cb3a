"""Pretend CUDA devices, for a machine that has none.

    with PretendGPUs(2) as gpus:
        x = torch.ones(3, device="cuda:1")
        x.sum().item()                    # appears in `gpus.waits`, with this line
        x + torch.ones(3, device="cuda")  # raises, as it would on real GPUs

The values stay in ordinary CPU memory, and each storage carries a label that says which device it is meant to be on.
So results are right, mixing devices fails, and every call that would make the host wait is recorded. It says nothing
about time. Our ops check their arguments' devices and then run their CPU kernels. `torch.compile` does not work
under it, and a tensor must not be used after the block, where it is an ordinary CPU tensor again.
"""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _device
from torch.utils._pytree import tree_leaves

from tests.support import pretend_graphs

CPU = torch.device("cpu")
_MEMORY = 1 << 30  # bytes on each device
_PYTORCH = str(Path(torch.__file__).parent)

# These return a value to Python, or a tensor whose size depends on values.
_READING = frozenset({
    "item", "tolist", "__bool__", "__int__", "__float__", "__index__", "__contains__", "__format__", "__repr__",
    "is_nonzero", "equal", "allclose", "nonzero", "argwhere", "masked_select", "unique", "unique_consecutive",
    "bincount",
})  # fmt: skip
# These use only the shape or the type of their other arguments.
_FIRST_DECIDES = frozenset({"view_as", "expand_as", "reshape_as", "_has_compatible_shallow_copy_type", "is_set_to"})
_FROM_DATA = frozenset({"tensor", "as_tensor", "asarray", "new_tensor"})
_UNTOUCHED = frozenset({"__set__", "_parse_to", "untyped_storage", "device"})


class Wait(NamedTuple):
    """A call that would block the host until the device had finished its work."""

    site: str  # the first file and line outside PyTorch
    call: str
    to_host: int = 0  # bytes


def _label(x: Tensor, name: str, default: Any) -> Any:
    return getattr(x.untyped_storage(), name, default) if x.layout == torch.strided else default


def _where(x: Tensor) -> torch.device:
    return _label(x, "pretend_device", x.device)


def _put(result: Any, device: torch.device) -> Any:
    if device.type == "cuda":
        for x in _tensors(result):
            if x.is_cpu:
                x.untyped_storage().pretend_device = device
    return result


def _tensors(tree: Any) -> list[Tensor]:
    return [tree] if isinstance(tree, Tensor) else [x for x in tree_leaves(tree) if isinstance(x, Tensor)]


def _site() -> str:
    frame: Any = sys._getframe()
    while frame.f_code.co_filename.startswith((_PYTORCH, __file__, pretend_graphs.__file__)):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def _mixed(name: str, devices: set[torch.device]) -> RuntimeError:
    found = " and ".join(sorted(map(str, devices)))
    return RuntimeError(f"Expected all tensors to be on the same device, but {name} got {found}, at {_site()}")


class PretendGPUs(TorchFunctionMode):
    """`count` devices, for this thread and for the threads that start inside the block.

    Attributes:
        waits: every wait so far. Clear it before the part that you want to count.
        graphs: every CUDA graph that has been captured.
    """

    def __init__(self, count: int = 1) -> None:
        super().__init__()
        self.count, self.current = count, 0
        self.waits: list[Wait] = []
        self.graphs: list[pretend_graphs.Graph] = []
        self._patches = contextlib.ExitStack()

    def __enter__(self) -> "PretendGPUs":
        start_thread = threading.Thread._bootstrap_inner

        def start_thread_pretending(thread: threading.Thread) -> None:
            TorchFunctionMode.__enter__(self)
            try:
                start_thread(thread)
            finally:
                TorchFunctionMode.__exit__(self, None, None, None)

        cuda = {
            "_lazy_init": lambda: None,
            "current_device": lambda: self.current,
            "device_count": lambda: self.count,
            "device": self._make_current,
            "mem_get_info": lambda device=None: (_MEMORY, _MEMORY),
            "synchronize": lambda device=None: self.wait("synchronize"),
            **pretend_graphs.replacements(self.wait, self.graphs),
        }
        self._patches.enter_context(mock.patch.multiple(torch.cuda, **cuda))
        self._patches.enter_context(mock.patch.object(torch, "Event", cuda["Event"]))
        self._patches.enter_context(mock.patch.object(torch.accelerator, "synchronize", cuda["synchronize"]))
        self._patches.enter_context(mock.patch.object(threading.Thread, "_bootstrap_inner", start_thread_pretending))
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        self._patches.close()
        super().__exit__(*error)

    @contextlib.contextmanager
    def _make_current(self, device: Any) -> Iterator[None]:
        before = self.current
        self.current = before if device in (None, -1) else self._resolve(device).index
        try:
            yield
        finally:
            self.current = before

    def _resolve(self, given: Any) -> torch.device:
        device = torch.device("cuda", given) if isinstance(given, int) else torch.device(given)
        if device.type != "cuda":
            return device
        if (device.index or 0) >= self.count:
            raise RuntimeError(f"CUDA error: invalid device ordinal {device.index}")
        return torch.device("cuda", self.current) if device.index is None else device

    def wait(self, call: str, to_host: int = 0) -> None:
        if any(graph.capturing for graph in self.graphs):
            raise RuntimeError(f"{call} waits for the device, which a CUDA graph cannot capture, at {_site()}")
        self.waits.append(Wait(_site(), call, to_host))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), dict(kwargs or {})
        if name in _UNTOUCHED:
            return func(*args, **kwargs)
        if name == "__get__":
            return self._attribute(func, *args)
        if (handle := getattr(self, f"_on_{name.strip('_')}", None)) and args and isinstance(args[0], Tensor):
            return handle(func, *args, **kwargs)
        if kwargs.get("device") is None and func in _device._device_constructors() and _device.CURRENT_DEVICE:
            kwargs["device"] = _device.CURRENT_DEVICE  # `with torch.device(...)`
        if kwargs.pop("pin_memory", False):
            return self._on_pin_memory(None, func(*args, **kwargs))
        if kwargs.get("device") is not None or name in _FROM_DATA:
            return self._create(func, name, args, kwargs)
        return self._compute(func, name, args, kwargs)

    def _attribute(self, getter: Any, x: Tensor) -> Any:
        name = getattr(getter.__self__, "__name__", "")
        if name in ("device", "is_cuda", "is_cpu") and (device := _where(x)).type == "cuda":
            return device if name == "device" else name == "is_cuda"
        return getter(x)

    def _create(self, func: Callable[..., Any], name: str, args: Any, kwargs: Any) -> Any:
        """A call that names its result's device, or that makes a tensor from Python's data."""
        like = _where(args[0]) if args and isinstance(args[0], Tensor) else CPU
        device = like if kwargs.get("device") is None else self._resolve(kwargs["device"])
        real = {**kwargs, "device": CPU} if device.type == "cuda" else kwargs
        if name not in _FROM_DATA:
            return _put(func(*args, **real), device)
        data = args[-1] if args else kwargs["data"]
        if isinstance(data, Tensor):
            return self._move(data, device, kwargs.get("dtype"), copy=name in ("tensor", "new_tensor"))
        if any(_where(x).type == "cuda" for x in _tensors(data)) or device.type == "cuda":
            self.wait(name)
        made = func(*args, **real)
        return _put(made.clone(), device) if device.type == "cuda" else made

    def _compute(self, func: Callable[..., Any], name: str, args: Any, kwargs: Any) -> Any:
        tensors = _tensors((args, kwargs))[: 1 if name in _FIRST_DECIDES else None]
        device = next((own for own in map(_where, tensors) if own.type == "cuda"), None)
        if device is None:
            return func(*args, **kwargs)
        # PyTorch's elementwise operators take a CPU tensor with no dimensions as a number. Ours do not.
        strict = getattr(func, "namespace", None) == "uqkernels" or name in ("cat", "stack")
        devices = {_where(x) for x in tensors if strict or x.dim() or _where(x) != CPU}
        if kwargs.get("generator") is not None:
            devices.add(kwargs["generator"].device)
        if len(devices) > 1:
            raise _mixed(name, devices)
        sized_by_values = name == "repeat_interleave" and len(tensors) > 1 and "output_size" not in kwargs
        if name in _READING or sized_by_values or (name == "where" and len(args) == 1):
            self.wait(name, tensors[0].nbytes if name in ("tolist", "item") else 0)
        return _put(func(*args, **kwargs), device)

    def _copy(self, source: Tensor, to: torch.device, non_blocking: bool, pinned: bool = True) -> None:
        """A copy between the host and a device waits, unless it is `non_blocking` and the host's memory is pinned."""
        kinds = (_where(source).type, to.type)
        if kinds == ("cpu", "cuda") and not (non_blocking and _label(source, "pretend_pinned", False)):
            self.wait("copy to the device")
        elif kinds == ("cuda", "cpu") and not (non_blocking and pinned):
            self.wait("copy to the host", source.nbytes)

    def _move(
        self,
        x: Tensor,
        to: torch.device,
        dtype: Any = None,
        non_blocking: bool = False,
        copy: bool = False,
        **rest: Any,
    ) -> Tensor:
        self._copy(x, to, non_blocking)
        real = CPU if to.type == "cuda" else to
        return _put(x.to(real, dtype or x.dtype, copy=copy or to != _where(x), **rest), to)

    def _on_to(self, func: Any, x: Tensor, *args: Any, copy: bool = False, **kwargs: Any) -> Tensor:
        device, dtype, non_blocking, layout = torch._C._nn._parse_to(*args, **kwargs)
        if args and isinstance(args[0], Tensor):
            device = _where(args[0])
        to = _where(x) if device is None else self._resolve(device)
        return self._move(x, to, dtype, non_blocking, copy, **({"memory_format": layout} if layout else {}))

    def _on_type_as(self, func: Any, x: Tensor, other: Tensor) -> Tensor:
        return self._move(x, _where(other), other.dtype)

    def _on_cpu(self, func: Any, x: Tensor) -> Tensor:
        return self._move(x, CPU)

    def _on_cuda(self, func: Any, x: Tensor, device: Any = None, non_blocking: bool = False) -> Tensor:
        return self._move(x, self._resolve("cuda" if device is None else device), non_blocking=non_blocking)

    def _on_copy(self, func: Any, target: Tensor, source: Any, non_blocking: bool = False) -> Tensor:
        if isinstance(source, Tensor):
            self._copy(source, _where(target), non_blocking, _label(target, "pretend_pinned", False))
        return func(target, source)

    def _on_deepcopy(self, func: Any, x: Tensor, memo: Any) -> Tensor:
        return _put(func(x, memo), _where(x))

    def _on_pin_memory(self, func: Any, x: Tensor) -> Tensor:
        pinned = x.clone()
        pinned.untyped_storage().pretend_pinned = True
        return pinned

    def _on_is_pinned(self, func: Any, x: Tensor) -> bool:
        return _label(x, "pretend_pinned", False)

    def _on_get_device(self, func: Any, x: Tensor) -> int:
        return _where(x).index if _where(x).type == "cuda" else -1

    def _on_numpy(self, func: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        if _where(x).type == "cuda":
            raise TypeError(f"can't convert {_where(x)} device type tensor to numpy, at {_site()}")
        return func(x, *args, **kwargs)

    _on_array = _on_numpy

    def _index(self, x: Tensor, index: Any, fills: bool = False) -> None:
        """`fills` says that one number is assigned, for which a lone mask is used as it is."""
        device, parts = _where(x), index if isinstance(index, tuple) else (index,)
        for part in parts:
            if isinstance(part, slice):
                if any(_where(end).type == "cuda" for end in _tensors((part.start, part.stop))):
                    self.wait("a slice that ends at a tensor")
            elif not isinstance(part, Tensor):
                if device.type == "cuda" and (isinstance(part, list | range | tuple) or getattr(part, "ndim", 0)):
                    self.wait("an index from the host")
            elif _where(part).type == "cuda" and not part.dim():
                self.wait("an index with no dimensions")
            elif _where(part) not in (device, CPU):
                raise _mixed("indexing", {device, _where(part)})
            elif device.type == "cuda" and _where(part) == CPU and part.dim():
                self.wait("an index from the host")
            elif device.type == "cuda" and part.dtype == torch.bool and not (fills and len(_tensors(parts)) == 1):
                self.wait("a mask as an index")

    def _on_getitem(self, func: Any, x: Tensor, index: Any) -> Tensor:
        self._index(x, index)
        return _put(func(x, index), _where(x))

    def _on_setitem(self, func: Any, x: Tensor, index: Any, value: Any) -> None:
        self._index(x, index, fills=not isinstance(value, Tensor))
        if isinstance(value, Tensor) and value.dim() and _where(value) != _where(x):
            if _tensors(index):
                raise _mixed("index_put_", {_where(x), _where(value)})
            self._copy(value, _where(x), False)
        func(x, index, value)
