"""Builds of the C++ kernels that this machine would not pick, in a child process that stands in for `_C`.

UQKERNELS_TEST_BUILD=neon pytest tests/ops -k cpu
"""

import ctypes
import functools
import hashlib
import struct
import subprocess
from pathlib import Path

import torch

HERE = Path(__file__).parent
ROOT = HERE.parents[2]

# name: (instruction set, compiler and flags, emulator)
BUILDS = {
    "neon": ("neon", "aarch64-linux-gnu-g++ -O2 -static", "qemu-aarch64"),
    "avx512": ("avx512", f"g++ -O1 -U__SSE__ -Wno-psabi -fopenmp -I{HERE.relative_to(ROOT)}", ""),
    "portable": ("portable", "clang++ -O2", "qemu-x86_64 -cpu Nehalem"),
    "sanitized": ("avx2", "g++ -O1 -mavx2 -mfma -mf16c -fopenmp -fsanitize=address -g1", ""),
}


def build(name):
    instruction_set, compiler, _ = BUILDS[name]
    sources = sorted([*ROOT.glob("csrc/*.[ch]*"), *HERE.glob("*.cpp"), *HERE.glob("*.h")])
    digest = hashlib.sha256(b"".join([compiler.encode(), *(path.read_bytes() for path in sources)])).hexdigest()
    program = ROOT / "build" / "emulation" / f"{name}-{digest[:12]}"
    if not program.exists():
        program.parent.mkdir(parents=True, exist_ok=True)
        flags = f"-std=c++17 -pthread -Icsrc -DUQ_SET={instruction_set} -DUQ_{instruction_set.upper()}"
        command = [*compiler.split(), *flags.split(), "csrc/kernels.cpp", HERE / "driver.cpp", "-o", program]
        subprocess.run(command, cwd=ROOT, check=True)
    return program


def _extent(x):
    if x is None or x.numel() == 0:
        return 0
    return x.element_size() * (1 + sum((n - 1) * step for n, step in zip(x.shape, x.stride(), strict=True)))


def _pack(x):
    """A field of a struct in csrc/interface.h."""
    if isinstance(x, torch.Tensor):
        padding = [0] * (4 - x.dim())
        return struct.pack("9q", 0, *x.shape, *padding, *x.stride(), *padding)
    return bytes(72) if x is None else struct.pack("d" if isinstance(x, float) else "q", x)


class Kernels:
    def __init__(self, name):
        self.instruction_set, _, emulator = BUILDS[name]
        self.child = subprocess.Popen([*emulator.split(), build(name)], stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        # With no `try_` functions, every call takes the route through Python.
        return (lambda *_: None) if name.startswith("try_") else functools.partial(self._call, name)

    def _call(self, op, *fields):
        views = [x for x in fields if x is None or isinstance(x, torch.Tensor)]
        extents = [_extent(x) for x in views]
        sent = [(x, ctypes.string_at(x.data_ptr(), n)) for x, n in zip(views, extents, strict=True) if n]
        header = [struct.pack("32s", op.encode()), *map(_pack, fields), struct.pack(f"{len(views)}q", *extents)]
        self.child.stdin.writelines([*header, *(content for _, content in sent)])
        self.child.stdin.flush()
        for x, before in sent:
            after = self.child.stdout.read(len(before))
            assert len(after) == len(before), "the kernel crashed"
            if after != before:
                ctypes.memmove(x.data_ptr(), after, len(after))

    def close(self):
        self.child.communicate()
        assert self.child.returncode == 0
