"""A Triton driver for a GPU that is not there: a launch compiles and is recorded, and runs nothing."""

import re
import subprocess
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import triton
from triton.backends.compiler import GPUTarget

# Multiprocessors, and the most shared memory that a block may have: A100, L4 and H100.
CHIPS = {80: (108, 163 * 1024), 89: (58, 99 * 1024), 90: (132, 227 * 1024)}


@dataclass(frozen=True)
class Launch:
    name: str
    blocks: int
    metadata: Any
    cubin: bytes

    def describe(self) -> dict[str, Any]:
        """What the machine code shows. `stack` is where spilled registers go, in bytes a thread."""
        text = _disassemble(self.cubin)
        usage = dict(re.findall(r"\b(REG|STACK):(\d+)", text))
        instructions = [(int(at, 16), code) for at, code in re.findall(r"/\*([0-9a-f]{4,})\*/\s+([^;]+);", text)]
        opcodes = {_opcode(code) for _, code in instructions}
        loop = _widest_loop(instructions)
        return {
            "kernel": self.name.lstrip("_"),
            "blocks": self.blocks,
            "warps": self.metadata.num_warps,
            "registers": int(usage["REG"]),
            "stack": int(usage["STACK"]),
            "shared": self.metadata.shared,
            "load_bits": max(_load_bits(opcodes)),
            "async_loads": any(op.startswith("LDGSTS") for op in opcodes),
            "matrix": next((name for name in ("HGMMA", "HMMA") if any(op.startswith(name) for op in opcodes)), None),
            "global_atomics": any(op.startswith(("ATOMG", "ATOM.", "RED.", "REDG")) for op in opcodes),
            "loop_load_bits": _load_bits(loop),
            "loop_instructions": len(loop),
            "loop_exchanges": sum(op.startswith(("BAR", "SHFL")) for op in loop),
        }


class StubDriver:
    """Triton keeps each kernel's target for the life of the process, so a process has one chip."""

    def __init__(self, arch: int) -> None:
        self.arch = arch
        self.utils = self
        self.launches: list[Launch] = []
        triton.runtime.driver.set_active(self)

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.arch, 32)

    def get_device_properties(self, device: int) -> dict[str, int]:
        return dict(zip(("multiprocessor_count", "max_shared_mem"), CHIPS[self.arch], strict=True))

    def load_binary(self, name: str, cubin: bytes, *_: Any) -> tuple[object, bytes, int, int, int]:
        return object(), cubin, 0, 0, 1024

    def unload_module(self, module: object) -> None:
        pass

    def launcher_cls(self, source: Any, metadata: Any) -> Callable[..., None]:
        def record(x: int, y: int, z: int, stream: int, cubin: bytes, *_: Any) -> None:
            self.launches.append(Launch(metadata.name, x * y * z, metadata, cubin))

        return record


def _disassemble(cubin: bytes) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", file.name]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def _widest_loop(instructions: list[tuple[int, str]]) -> list[str]:
    """The opcodes between the longest backward branch and its target."""
    branches = [(at, re.search(r"\bBRA\b.*0x([0-9a-f]+)", text)) for at, text in instructions]
    loops = [(int(found[1], 16), at) for at, found in branches if found and int(found[1], 16) < at]
    first, last = max(loops, key=lambda loop: loop[1] - loop[0], default=(0, -1))
    return [_opcode(text) for at, text in instructions if first <= at <= last]


def _load_bits(opcodes: Iterable[str]) -> set[int]:
    widths = {"128": 128, "64": 64, "U16": 16, "S16": 16, "U8": 8, "S8": 8}
    loads = (op.split(".") for op in opcodes if op.startswith(("LDG.", "LDGSTS.")))
    return {next((widths[part] for part in load if part in widths), 32) for load in loads}


def _opcode(instruction: str) -> str:
    return instruction.split()[instruction.startswith("@")]
