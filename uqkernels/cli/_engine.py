"""The `--engine` option. With `--engine vllm`, the options that a command does not know go on to vLLM."""

import argparse
import importlib.util
import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from uqkernels.errors import InputError, UnsupportedError
from uqkernels.scoring.config import VAUQConfig

if TYPE_CHECKING:
    from uqkernels.vllm.settings import EngineSettings


def add_option(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("engine")
    group.add_argument(
        "--engine",
        choices=("transformers", "vllm"),
        default="transformers",
        help="what runs the model (default: transformers); with vllm, any of vLLM's own options may follow",
    )
    parser.set_defaults(default_of=parser.get_default)


def check_vllm(args: argparse.Namespace, not_for_vllm: Iterable[str]) -> None:
    """Refuses the options `not_for_vllm`, and the exact replay, before anything slow is imported."""
    for name in ("device", "quantize", "fuse", *not_for_vllm):
        if getattr(args, name, None) != args.default_of(name):
            flag = "no-fuse" if name == "fuse" else name.replace("_", "-")
            raise InputError(f"--{flag} is not for --engine vllm, which takes vLLM's own options")
    if "exact" in (replay if isinstance(replay := getattr(args, "replay", None), list) else [replay]):
        raise UnsupportedError("vLLM keeps no image embeddings, so it has only --replay cached")
    if importlib.util.find_spec("vllm") is None:
        raise InputError('--engine vllm needs the vllm extra: pip install ".[vllm]" in a clone')


def settings(args: argparse.Namespace, config: VAUQConfig | None = None, **more: Any) -> "EngineSettings":
    from uqkernels.vllm.settings import EngineSettings

    prompts = {"resolution": args.resolution, "system": args.system, "template_args": args.template_args or {}}
    made = EngineSettings.of(config, getattr(args, "calibration", None), **prompts, **more)
    made.load_calibration()  # one that vLLM cannot serve is refused before the model loads
    return made


def model_options(args: argparse.Namespace) -> dict[str, Any]:
    """Our options for the model, under vLLM's names."""
    return {"model": args.model, "revision": args.revision, "dtype": args.dtype}


def quiet_vllm() -> None:
    """Keeps vLLM's log to warnings, and off standard output, where a command may print JSON. Call it first."""
    os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")


def start_llm(args: argparse.Namespace, engine_settings: "EngineSettings") -> Any:
    quiet_vllm()
    from uqkernels.vllm import launch

    return launch.start_llm(model_options(args), engine_settings, args.engine_arguments)
