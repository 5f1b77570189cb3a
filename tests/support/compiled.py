"""Compile the kernels through their launchers, with no GPU, and print what the machine code shows.

python -m tests.support.compiled [--arch 80] [CASE ...]
"""

import argparse
import os
from collections.abc import Callable, Sequence
from functools import cache, partial
from types import ModuleType
from typing import Any
from unittest import mock

import torch

# Nothing runs, so the tensors are never touched and take no memory.
_empty = torch.empty


def _attention(
    backend: ModuleType,
    heads: tuple[int, int] = (32, 32),
    rows: int = 1,
    keys: int = 637,
    size: int = 128,
    *,
    batch: int = 1,
    dtype: torch.dtype = torch.bfloat16,
    mass: bool = False,
    masked: bool = False,
    page: int = 0,
    everything: bool = False,
    causal: bool = True,
) -> None:
    from uqkernels.ops._options import AttentionOptions  # not before `_start`

    q = _empty(batch, rows, heads[0], size, dtype=dtype).transpose(1, 2)
    k = v = _empty(batch, heads[1], keys, size, dtype=dtype)
    options: dict[str, Any] = {}
    if page:  # vLLM's layout: K and V side by side, tokens outside heads.
        k, v = _empty(batch * keys // page, page, heads[1], 2 * size, dtype=dtype).split(size, -1)
        options["block_table"] = _empty(batch, keys // page, dtype=torch.int32)
    if mass:
        options.update(mass=_empty(batch, keys), row_weight=_empty(batch, rows))
    if masked or everything:
        options.update(key_mask=_empty(batch, keys, dtype=torch.bool), kv_len=_empty(batch, dtype=torch.int32))
    if everything:
        positions = _empty(batch, keys, dtype=torch.int32)
        options.update(window=512, positions=positions, softcap=50.0, sinks=_empty(heads[0]))
    backend.attention(q, k, v, AttentionOptions(size**-0.5, causal, **options))


def _packed(
    backend: ModuleType,
    lengths: Sequence[int],
    heads: tuple[int, int] = (32, 32),
    keys: int = 637,
    size: int = 128,
    *,
    dtype: torch.dtype = torch.bfloat16,
    cache: torch.dtype | None = None,
    spans: int | None = None,
    page: int = 0,
    everything: bool = False,
) -> None:
    """Segments of these `lengths` with hidden keys. With `spans` 0 the mass has a line for each segment."""
    from uqkernels.ops._options import PackedOptions

    rows, segments, indices = sum(lengths), len(lengths), partial(_empty, dtype=torch.int32)
    q, k, v = _empty(rows, heads[0] + 2 * heads[1], size, dtype=dtype).split([heads[0], heads[1], heads[1]], 1)
    k_cache = v_cache = _empty(1, heads[1], keys, size, dtype=cache or dtype)
    options: dict[str, Any] = {"max_rows": max(lengths), "key_mask": _empty(segments, keys, dtype=torch.bool)}
    if page:
        k_cache, v_cache = _empty(keys // page, page, heads[1], 2 * size, dtype=k_cache.dtype).split(size, -1)
        options["block_table"] = indices(1, keys // page)
    if spans is not None:
        options.update(mass=_empty(spans or segments, keys), mass_rows=indices(spans, 2) if spans else None)
    if everything:
        options.update(row_mask=_empty(rows, dtype=torch.bool), positions=indices(rows))
        options.update(window=512, softcap=50.0, sinks=_empty(heads[0]))
    where = indices(segments + 1), indices(segments), indices(segments)
    backend.packed_attention(q, k, v, k_cache, v_cache, PackedOptions(size**-0.5, *where, **options))


def _token_stats(backend: ModuleType, rows: int, vocabulary: int, dtype: torch.dtype = torch.bfloat16) -> None:
    backend.token_stats(_empty(rows, vocabulary, dtype=dtype), _empty(rows, dtype=torch.int64))


def _linear(backend: ModuleType, rows: int, dtype: torch.dtype = torch.bfloat16, capped: bool = False) -> None:
    hidden, weight = _empty(rows, 4096, dtype=dtype), _empty(32064, 4096, dtype=dtype)
    bias, softcap = (_empty(32064, dtype=dtype), 30.0) if capped else (None, None)
    backend.linear_token_stats(hidden, weight, _empty(rows, dtype=torch.int64), bias, softcap)


def _layer(
    backend: ModuleType,
    rows: int,
    widths: tuple[int, int] = (4096, 11008),
    heads: tuple[int, int] = (32, 32),
    size: int = 128,
    *,
    dtype: torch.dtype = torch.bfloat16,
    biased: bool = False,
    normed: bool = False,
) -> None:
    """All of a fused layer but its attention."""
    from uqkernels.ops._options import HeadsOptions, LinearOptions

    (width, inner), empty = widths, partial(_empty, dtype=dtype)
    x, sizes = empty(rows, width), [count * size for count in (heads[0], heads[1], heads[1])]
    weights, biases = [empty(n, width) for n in sizes], [empty(n) if biased else None for n in sizes]
    head_norm, cache = empty(size) if normed else None, empty(heads[1], 2049, 1, size).permute(1, 2, 0, 3)
    given = (empty(width), 1e-6, *weights, *biases, head_norm, head_norm, 1e-6, *empty(2, rows, size), cache, cache)
    gated = LinearOptions(None, "silu", empty(inner, width), norm="rms", norm_weight=empty(width))
    with mock.patch("torch.nn.functional.linear", lambda x, weight, bias: empty(len(x), len(weight))):  # cuBLAS's part
        backend.project_heads(x, HeadsOptions(*given, _empty(rows, dtype=torch.int32)))
        backend.linear(x, empty(inner, width), gated)
        backend.linear(empty(rows, inner), empty(width, inner), LinearOptions(residual=x))


def _topk(backend: ModuleType, keys: int = 605) -> None:
    backend.topk_mask(_empty(1, keys), _empty(1, keys, dtype=torch.bool), 0.6)


def _rerank(backend: ModuleType, reduce: str, length: int = 20) -> None:
    spans, valid = _empty(1, 25, length, dtype=torch.int32), _empty(1, 25, dtype=torch.bool)
    backend.beam_rerank(_empty(1, 25, length), spans, 0.5, reduce, valid)


def _growing(backend: ModuleType) -> None:
    """A cache that grows token by token, across multiples of 16 and every change in the number of splits."""
    for keys in (*range(1, 70), 127, 128, 1023, 1024, 1025, 8192):
        _attention(backend, keys=keys, mass=True)
        _packed(backend, [1], keys=keys, spans=0)
        _topk(backend, keys)
        _rerank(backend, "min", keys)


def _corners(backend: ModuleType) -> None:
    """The compile-time branches that the other cases miss. Triton also makes a constant of any size that is 1."""
    from uqkernels.ops._options import AttentionOptions, PackedOptions

    one, rows = _empty(1, 1, 1, 1, dtype=torch.float16), _empty(1, 2, 40, 12, dtype=torch.bfloat16)
    backend.attention(one, one, one, AttentionOptions(1.0, mass=_empty(1, 1, 1), window=2**31))
    backend.attention(rows, rows, rows, AttentionOptions(1.0, mass=_empty(1, 2, 40), window=9))
    index = [_empty(n, dtype=torch.int32) for n in (2, 1, 1)]
    backend.packed_attention(*[one[0]] * 3, one, one, PackedOptions(1.0, *index, mass=_empty(1, 1, 1), window=2**31))
    backend.token_stats(_empty(9, 2).T, None)
    backend.linear_token_stats(one[0, 0], one[0, 0], None, None, None)
    backend.topk_mask(rows[0, 0].T, _empty(12, 40, dtype=torch.bool), 1.0)
    backend.beam_rerank(one[0], _empty(1, 1, 1, dtype=torch.int32), 0.0, "mean", None)


QWEN, SMOL = (28, 4), (9, 3)
# The rows of each segment: eight replays, and a replay with twenty claims to check and twenty short continuations.
EIGHT, CLAIMS = (26, 40, 55, 70, 90, 110, 130, 150), (110, *[13] * 20, *[2] * 20)
F16, F32 = torch.float16, torch.float32

# At batch 1 and in bfloat16 unless the name says otherwise. LLaVA-1.5-7B's shape is the default.
CASES: dict[str, Callable[[ModuleType], None]] = {
    "decode": partial(_attention, mass=True),
    "decode-batch32": partial(_attention, batch=32, mass=True, masked=True),
    "decode-qwen": partial(_attention, heads=QWEN, keys=1400, mass=True, masked=True),
    "decode-d64": partial(_attention, heads=SMOL, keys=1100, size=64, dtype=F16, mass=True, masked=True),
    "decode-paged": partial(_attention, heads=QWEN, keys=1408, page=16, mass=True, everything=True),
    "decode-loop": partial(_attention, keys=1024, page=1, mass=True, masked=True),
    "beams-shared": partial(_attention, rows=25, keys=605, causal=False),
    "beams-own": partial(_attention, batch=25, keys=20, page=1),
    "replay": partial(_attention, rows=56, masked=True),
    "replay-d64": partial(_attention, heads=SMOL, rows=300, keys=1100, size=64, mass=True, masked=True),
    "replay-options": partial(_attention, rows=300, everything=True),
    "replay-paged": partial(_attention, heads=QWEN, rows=300, keys=1408, page=16, mass=True, everything=True),
    "prefill": partial(_attention, rows=4096, keys=4096, mass=True, masked=True),
    "prefill-d64": partial(_attention, rows=4096, keys=4096, size=64, dtype=F16, masked=True),
    "prefill-paged": partial(_attention, heads=QWEN, rows=4096, keys=4096, page=16, everything=True),
    "prefill-d80": partial(_attention, rows=4096, keys=4096, size=80, masked=True),
    "decode-d256": partial(_attention, heads=(8, 4), keys=1400, size=256, masked=True),
    "prefill-d256": partial(_attention, heads=(8, 4), rows=4096, keys=4096, size=256, mass=True, masked=True),
    "replay-float32": partial(_attention, rows=56, size=64, dtype=F32, masked=True),
    "prefill-float32-d256": partial(_attention, rows=1024, keys=1024, size=256, dtype=F32, mass=True),
    "packed-one-row": partial(_packed, lengths=[1], heads=QWEN, keys=1400, spans=0),
    "packed-replay": partial(_packed, lengths=[56]),
    "packed-claims-d64": partial(_packed, lengths=CLAIMS, heads=SMOL, keys=200, size=64, dtype=F16, spans=20),
    "packed-eight": partial(_packed, lengths=EIGHT),
    "packed-paged": partial(_packed, lengths=EIGHT, heads=QWEN, keys=1408, page=16),
    "packed-loop": partial(_packed, lengths=[56, 8], keys=1024, page=1),
    "packed-options": partial(_packed, lengths=EIGHT, heads=QWEN, keys=1408, everything=True),
    "packed-everything": partial(_packed, lengths=EIGHT, heads=QWEN, keys=1408, page=16, spans=8, everything=True),
    "packed-e4m3": partial(_packed, lengths=EIGHT, heads=QWEN, keys=1408, page=16, spans=8, cache=torch.float8_e4m3fn),
    "packed-e5m2": partial(_packed, lengths=EIGHT, heads=QWEN, keys=1408, page=16, dtype=F16, cache=torch.float8_e5m2),
    "packed-float32": partial(_packed, lengths=[56], size=64, dtype=F32),
    "stats": partial(_token_stats, rows=1024, vocabulary=151936),
    "stats-one-row": partial(_token_stats, rows=1, vocabulary=151936),
    "stats-odd": partial(_token_stats, rows=32, vocabulary=32001, dtype=F16),
    "stats-odd-float32": partial(_token_stats, rows=32, vocabulary=50257, dtype=F32),
    "linear-one-row": partial(_linear, rows=1),
    "linear-32": partial(_linear, rows=32),
    "linear-1024": partial(_linear, rows=1024, capped=True),
    "linear-float32": partial(_linear, rows=32, dtype=F32),
    "layer": partial(_layer, rows=1),
    "layer-qwen2.5": partial(_layer, rows=1, widths=(3584, 18944), heads=QWEN, biased=True),
    "layer-qwen3": partial(_layer, rows=1, widths=(4096, 12288), heads=(32, 8), normed=True),
    "layer-d64": partial(_layer, rows=1, widths=(576, 1536), heads=SMOL, size=64, dtype=F16),
    "layer-rows": partial(_layer, rows=64, widths=(4096, 12288), heads=(32, 8), normed=True),
    "topk": _topk,
    "rerank-min": partial(_rerank, reduce="min"),
    "rerank-mean": partial(_rerank, reduce="mean"),
}
# For the tests alone.
CHECKS = {"growing": _growing, "corners": _corners}


@cache
def _start(arch: int) -> tuple[Any, ModuleType]:
    os.environ["TRITON_INTERPRET"] = "0"  # Triton reads it on import, which importing uqkernels may cause.
    from tests.support.stub_driver import StubDriver
    from uqkernels.ops import triton as backend

    return StubDriver(arch), backend


def compile_case(arch: int, name: str) -> list[dict[str, Any]]:
    """The distinct binaries that a case launches. It needs a process of its own for each `arch`."""
    driver, backend = _start(arch)
    driver.launches.clear()
    (CASES | CHECKS)[name](backend)
    return [launch.describe() for launch in {launch.metadata.hash: launch for launch in driver.launches}.values()]


def table(report: dict[str, list[dict[str, Any]]]) -> str:
    lines = [
        "| Case | Kernel | Blocks | Warps | Registers | Spilled bytes | Shared KiB | Widest load | Matrix |",
        "| --- | --- | ---: | ---: | ---: | ---: | ---: | --- | --- |",
    ]
    for name, kernels in report.items():
        for k in kernels:
            load = f"{k['load_bits']}{' async' if k['async_loads'] else ''}"
            cells = (name, k["kernel"], k["blocks"], k["warps"], k["registers"], k["stack"])
            more = (round(k["shared"] / 1024), load, k["matrix"] or "")
            lines.append(f"| {' | '.join(map(str, cells + more))} |")
            name = ""
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tests.support.compiled", description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)}")
    parser.add_argument("--arch", type=int, choices=(80, 89, 90), default=90)
    args = parser.parse_args()
    if unknown := set(args.cases) - set(CASES | CHECKS):
        parser.error(f"no such case: {', '.join(sorted(unknown))}")
    print(table({name: compile_case(args.arch, name) for name in args.cases or CASES}))


if __name__ == "__main__":
    main()
