"""`uqkernels doctor`: which backends run here, and whether they, or a model, give the right numbers."""

import argparse
import importlib
import os
import platform
from importlib import metadata
from typing import Any

from rich.table import Table

from uqkernels import __version__
from uqkernels.cli import _common, _engine, _terminal
from uqkernels.errors import InputError


def register(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "doctor",
        help="check each backend, or a model, on this machine",
        description="Check each backend against the reference and, with --model, that model's scores against "
        "stock transformers. The exit status is 1 if a check fails.",
    )
    _common.add_json_option(parser)
    _common.add_model_options(parser, default=None)
    _engine.add_option(parser)
    parser.set_defaults(run=run)


def _backend(detail: str, checks: list[dict[str, Any]] | None = None) -> dict[str, Any]:
    return {"available": checks is not None, "detail": detail, "checks": checks or []}


def _triton(gpu: str | None) -> dict[str, Any]:
    import torch

    from uqkernels.ops import _dispatch, _selftest

    if _dispatch.load("triton") is None:
        return _backend("Triton is not installed")
    version = f"Triton {metadata.version('triton')}"
    if os.environ.get("TRITON_INTERPRET") == "1":
        return _backend(f"{version}, interpreted", _selftest.check_backend("triton", "cpu", (torch.float32,)))
    if gpu is None:
        return _backend(f"{version}, but no GPU")
    return _backend(f"{version} on {torch.cuda.get_device_name(gpu)}", _selftest.check_backend("triton", gpu))


def _backends(device: str | None) -> dict[str, dict[str, Any]]:
    import torch

    from uqkernels.ops import _extension, _selftest, flash

    gpu = (device if device and device.startswith("cuda") else "cuda") if torch.cuda.is_available() else None
    vectors, provider = _extension.instruction_set(), flash.provider()
    return {
        "reference": _backend("plain PyTorch; the definition", []),
        "cpu": _backend(f"C++, {vectors}, {torch.get_num_threads()} threads", _selftest.check_backend("cpu", "cpu"))
        if vectors
        else _backend("the C++ kernels are not built for this CPU: reinstall with a C++ compiler"),
        "triton": _triton(gpu),
        "flash": _backend(provider, _selftest.check_flash(gpu))
        if gpu and provider
        else _backend("needs a GPU, Ampere or newer"),
    }


def _verdict(checks: list[dict[str, Any]]) -> str:
    failed = sum(not check["ok"] for check in checks)
    return f"{failed} of {len(checks)} checks FAILED" if failed else f"{len(checks)} checks passed"


def _show(report: dict[str, Any], checks: list[dict[str, Any]]) -> None:
    console, table = _terminal.console(), Table.grid(padding=(0, 2))
    console.print(", ".join(f"{name} {version}" for name, version in report["versions"].items()), end="\n\n")
    for name, backend in report["backends"].items():
        state = _verdict(backend["checks"]) if backend["checks"] else "ok" if backend["available"] else "unavailable"
        table.add_row(name, state, backend["detail"])
    if model := report.get("model"):
        worst = max(check["error"] for check in model["checks"])
        table.add_row(
            "model", _verdict(model["checks"]), f"{model['name']}, within {worst:.1e} of stock eager attention"
        )
        for own in model.get("cost", ()):
            shares = f"{own['vauq']:.0%} of that with VAUQ, {own['claims']:.0%} with claims too"
            rate = f"{60 * own['requests_per_second']:,.0f} requests a minute unscored"
            table.add_row("cost", f"{own['batch']} at once", f"{rate}; {shares} (rounds: {own['rounds']})")
    console.print(table)
    for check in checks:
        if not check["ok"]:
            console.print("FAILED", ", ".join(f"{key}: {value}" for key, value in check.items() if key != "ok"))


def _check_model(args: argparse.Namespace) -> dict[str, Any]:
    if args.engine == "vllm":
        llm = _engine.start_llm(args, _engine.settings(args))
        from uqkernels.vllm.doctor import check_engine, measure_cost

        return {"cost": measure_cost(llm), "checks": check_engine(llm)}
    from uqkernels.api.self_check import check_model

    loaded = _common.load_model(args)
    with _common.status("Checking the model"):
        return {"checks": check_model(loaded)}


def run(args: argparse.Namespace) -> int:
    versions = {name: metadata.version(name) for name in ("torch", "transformers")}
    if args.engine == "vllm":
        if args.model is None:
            raise InputError("--engine vllm checks a model: name it with --model")
        _engine.check_vllm(args, ())
        _engine.quiet_vllm()
        versions["vLLM"] = importlib.import_module("vllm").__version__
    report: dict[str, Any] = {"versions": {"uqkernels": __version__, "Python": platform.python_version(), **versions}}
    with _common.status("Checking the backends"):
        report["backends"] = _backends(args.device)
    checks = [{"backend": name, **check} for name, backend in report["backends"].items() for check in backend["checks"]]
    if args.model is not None:
        report["model"] = {"name": args.model, **_check_model(args)}
        checks += report["model"]["checks"]
    report["ok"] = all(check["ok"] for check in checks)
    if args.json:
        _common.print_json(report)
    else:
        _show(report, checks)
    return 0 if report["ok"] else 1
