"""Makes Triton's interpreter faster, and as unforgiving as a GPU.

The bare interpreter runs programs one after another, reads any address, and gives zeros for masked lanes.
Here a launch fails if it leaves its arguments' memory or if two of its programs race, and masked lanes hold
garbage.
"""

import dataclasses
import functools

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

Builder = interpreter.InterpreterBuilder
builder = interpreter.interpreter_builder


class KernelFault(AssertionError):
    pass


class Launch:
    """The addresses that one launch may touch, and those that each of its programs did."""

    current = None

    def __init__(self, args):
        tensors = [x for x in args if isinstance(x, torch.Tensor) and x.numel()]
        self.extents = [(x.data_ptr(), x.data_ptr() + _last_offset(x) * x.element_size()) for x in tensors]
        self.reads = []
        self.writes = []
        self.patched = set()

    def touch(self, log, pointers, mask):
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool, copy=False)]
        if addresses.size:
            low, high = int(addresses.min()), int(addresses.max())
            if not any(first <= low and high <= last for first, last in self.extents):
                raise KernelFault(f"program {builder.grid_idx} went outside its arguments")
            log.append((builder.grid_idx[0], low, high, addresses))

    def check_races(self):
        if not self.writes:
            return
        written = np.concatenate([addresses for *_, addresses in self.writes])
        writers = np.concatenate([np.full(addresses.size, program) for program, *_, addresses in self.writes])
        order = written.argsort()
        written, writers = written[order], writers[order]
        if (written[1:] == written[:-1]).any():
            raise KernelFault("an address was written twice in one launch")
        for program, low, high, addresses in self.reads:
            if written.searchsorted(np.uint64(low)) != written.searchsorted(np.uint64(high), "right"):
                at = written.searchsorted(addresses).clip(max=written.size - 1)
                if ((written[at] == addresses) & (writers[at] != program)).any():
                    raise KernelFault(f"program {program} read what another wrote in the same launch")


def _last_offset(x):
    return sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))


def _wraps(owner, name):
    def patch(replacement):
        original = getattr(owner, name)
        setattr(owner, name, lambda *args, **kwargs: replacement(original, *args, **kwargs))

    return patch


@functools.cache
def install():
    # The interpreter computes its overflow checks and then drops them.
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)

    # It rebuilds a table of types for nearly every operation.
    numpy_type, known = interpreter._get_np_dtype, {}
    interpreter._get_np_dtype = lambda t: known.get(t.scalar.name) or known.setdefault(t.scalar.name, numpy_type(t))

    # As on hardware, where Triton 3.6's interpreter would pass a NaN on.
    Builder.create_maxnumf = lambda self, a, b: self.binary_op(a, b, np.fmax)
    Builder.create_minnumf = lambda self, a, b: self.binary_op(a, b, np.fmin)

    @_wraps(interpreter.GridExecutor, "__call__")
    def launch(original, self, *args, **kwargs):
        if len(self.grid) != 1 or not 0 < self.grid[0] < 2**31:
            raise KernelFault(f"grid {self.grid}: only a grid's first axis may pass 65535, so use that alone")
        Launch.current = Launch([*args, *kwargs.values()])
        try:
            original(self, *args, **kwargs)
            Launch.current.check_races()
        finally:
            Launch.current = None

    @_wraps(Builder, "create_masked_load")
    def load(original, self, pointers, mask, other, *rest):
        Launch.current.touch(Launch.current.reads, pointers, mask)
        loaded = original(self, pointers, mask, other, *rest)
        if other is None:
            hidden = ~np.broadcast_to(mask.data, loaded.data.shape).astype(bool)
            loaded.data.view(f"i{loaded.data.itemsize}")[hidden] = -1  # NaN in every float type
        return loaded

    @_wraps(Builder, "create_masked_store")
    def store(original, self, pointers, value, mask, *rest):
        Launch.current.touch(Launch.current.writes, pointers, mask)
        return original(self, pointers, value, mask, *rest)

    @_wraps(Builder, "cast_impl")
    def cast(original, self, source, to):
        if source.dtype.scalar == tl.bfloat16 and to.scalar == tl.float32:  # Only for speed.
            return interpreter.TensorHandle((source.data.astype(np.uint32) << 16).view(np.float32), tl.float32)
        return original(self, source, to)

    @_wraps(interpreter.InterpretedFunction, "__call__")
    def call(original, self, *args, **kwargs):
        # Each call of a device function patches the whole language anew, which takes most of the time.
        library = self.fn.__module__.partition(".")[0]
        if library in Launch.current.patched:
            return self.rewrite()(*args, **kwargs)
        Launch.current.patched.add(library)
        return original(self, *args, **kwargs)
