"""Time and then test everything on a GPU, in under eight minutes, and write JSON.

Each step is a process of its own with a time limit, so a crash or a hang costs only that step.
"""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

ROOT = Path(__file__).parents[2]

# Seconds. What a step does not use passes to the next, so all of them end within the sum.
LIMITS = {
    "machine": 10, "answers": 65, "qwen": 45, "against_compile": 110, "server": 45, "entropy": 20, "attention": 35,
    "selection": 5, "beams": 15, "families": 50, "tests": 55,
}  # fmt: skip
GRACE = 2  # for an interrupted step to say how far it got
_REHEARSAL_SLOWDOWN = 10
# Rehearsed with kernels that do nothing: the interpreter has no variants to count, and is too slow for a warm-up.
_NOT_INTERPRETED = {"server", "answers", "qwen", "against_compile"}
_TESTS = {"families": ["tests/api/test_on_a_gpu.py"], "tests": ["tests/ops", "-k", "triton"]}


def command(step: str, records: Path, rehearse: bool) -> list[str]:
    if step not in _TESTS:
        return [
            sys.executable,
            "-m",
            *["tests.support.rehearsal"] * rehearse,
            "bench.gpu.step",
            step,
            str(records),
            *["--rehearse"] * rehearse,
        ]
    few = ["-m", "smoke"] if step == "tests" else []
    workers = ["-n", "1", *few] if rehearse else ["-n", str(min(16, os.cpu_count() or 1))]
    needs_no_gpu = ["--ignore=tests/ops/triton/test_compiled.py"]
    reporting = ["-q", "--tb=short", "-p", "bench.gpu.early_tracebacks", "-o", "faulthandler_timeout=60"]
    options = [*reporting, "-p", "no:cacheprovider", *workers, *needs_no_gpu]
    return [sys.executable, "-m", "pytest", *_TESTS[step], *options]


def _finish(process: subprocess.Popen[bytes], limit: float) -> bool:
    """Whether the step ended in time. In any case nothing of it is left to hold the GPU."""
    try:
        process.wait(limit)
        return True
    except subprocess.TimeoutExpired:
        process.send_signal(signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(GRACE)
        return False
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def run_step(step: str, limit: float, rehearse: bool) -> dict[str, Any]:
    environment = {**os.environ, "HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
    environment.pop("PYTEST_XDIST_WORKER", None)  # or a step that a test starts takes itself for one of its workers
    environment["TRITON_INTERPRET"] = str(int(rehearse and step not in _NOT_INTERPRETED))
    if rehearse:
        environment["CUDA_VISIBLE_DEVICES"] = ""
    if step in _TESTS:
        environment["OMP_NUM_THREADS"] = "1"  # many workers, each with a float64 oracle
    start = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        records, log = Path(folder, "records.jsonl"), Path(folder, "log")
        records.touch()
        with log.open("wb") as output:
            process = subprocess.Popen(
                command(step, records, rehearse), cwd=ROOT, env=environment,
                stdin=subprocess.DEVNULL, stdout=output, stderr=subprocess.STDOUT, start_new_session=True,
            )  # fmt: skip
            in_time = _finish(process, limit)
        results = dict(map(json.loads, records.read_text().split("\n")[:-1]))  # A kill may cut the last line.
        tail = log.read_text(errors="replace")[-20_000:]
    failed = process.returncode != 0 or any("error" in result for result in results.values())
    skipped = any("skipped" in result for result in results.values())
    status = "timed out" if not in_time else "failed" if failed else "incomplete" if skipped else "ok"
    return {"status": status, "seconds": round(time.monotonic() - start, 1), "results": results, "output": tail}


def _show(step: str, outcome: dict[str, Any]) -> None:
    print(f"{step}: {outcome['status']} in {outcome['seconds']} s")
    for name, result in outcome["results"].items():
        figures = (f"{key}={x:.3g}" if isinstance(x, float) else f"{key}={x}" for key, x in result.items()
                   if not isinstance(x, dict))  # fmt: skip
        print(f"  {name}: {', '.join(figures)}")
    for line in outcome["output"].splitlines()[-12 if outcome["status"] != "ok" else -1 :]:
        print(f"  | {line}")
    sys.stdout.flush()


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.gpu", description=__doc__)
    parser.add_argument("steps", nargs="*", metavar="STEP", help=f"of {', '.join(LIMITS)}; all by default")
    parser.add_argument("--out", type=Path, help="default: bench/results/gpu.json, or under build/ to rehearse")
    parser.add_argument("--rehearse", action="store_true", help="small sizes on the CPU, in Triton's interpreter")
    args = parser.parse_args(argv)
    if unknown := set(args.steps) - set(LIMITS):
        parser.error(f"no such step: {', '.join(sorted(unknown))}")
    out = args.out or ROOT / ("build/gpu-rehearsal.json" if args.rehearse else "bench/results/gpu.json")
    if out.is_dir():
        parser.error(f"--out takes a file, and {out} is a folder")
    if not args.rehearse and not torch.cuda.is_available():
        parser.exit(2, "PyTorch finds no GPU here. --rehearse runs the same steps on the CPU.\n")
    out.parent.mkdir(parents=True, exist_ok=True)

    outcomes: dict[str, dict[str, Any]] = {}
    chosen = {step: limit for step, limit in LIMITS.items() if not args.steps or step in ("machine", *args.steps)}
    # The steps that were asked for share the time of all.
    stretch = sum(LIMITS.values()) / sum(chosen.values()) * (_REHEARSAL_SLOWDOWN if args.rehearse else 1)
    deadline = time.monotonic()
    for step, limit in chosen.items():
        deadline += limit * stretch
        outcomes[step] = run_step(step, deadline - time.monotonic(), args.rehearse)
        out.write_text(json.dumps({"format": 1, "rehearsal": args.rehearse, "steps": outcomes}, indent=2) + "\n")
        _show(step, outcomes[step])
    print(f"Wrote {out}" + (". A rehearsal's times mean nothing." if args.rehearse else ""))
    if late := [step for step, outcome in outcomes.items() if outcome["status"] == "timed out"]:
        print(f"What was compiled is kept. For more time: {parser.prog} {' '.join(late)} --out ANOTHER_FILE")
    return int(any(outcome["status"] != "ok" for outcome in outcomes.values()))


if __name__ == "__main__":
    sys.exit(main())
