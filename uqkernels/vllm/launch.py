"""Starting vLLM from one of our commands, with our plugins and any of vLLM's own options."""

import argparse
import os
from collections.abc import Mapping, Sequence
from importlib import metadata
from typing import Any, NoReturn

from transformers import AutoProcessor
from vllm import LLM, EngineArgs
from vllm.platforms import current_platform
from vllm.utils.argparse_utils import FlexibleArgumentParser

from uqkernels.errors import InputError
from uqkernels.hf.models.loading import LoadedModel, load_config
from uqkernels.vllm import versions
from uqkernels.vllm.settings import KEY, EngineSettings


class _Parser(FlexibleArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (neither this command nor vLLM takes that: see vllm serve --help=all)")


def load_processor(name: str, revision: str | None, trust_remote_code: bool = False) -> Any:
    if not trust_remote_code:
        load_config(name, revision)  # it says in one line what is wrong with a name
    return AutoProcessor.from_pretrained(name, revision=revision, trust_remote_code=trust_remote_code)


def _image_options(args: argparse.Namespace, resolution: int | str | None) -> dict[str, Any]:
    if resolution == "native":
        return {}
    processor = load_processor(args.model, args.revision, args.trust_remote_code)
    return LoadedModel(None, processor, resolution).image_options() if hasattr(processor, "image_processor") else {}


def _complete(args: argparse.Namespace, ours: Mapping[str, Any], settings: EngineSettings) -> None:
    """Adds our options to vLLM's `args`. Where the user gave vLLM's own option for something, that one stays."""
    versions.check()
    os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")  # a fork fails once any import has touched CUDA
    vars(args).update({name: x for name, x in ours.items() if x is not None})
    if ours.get("dtype") is None and current_platform.is_cpu():
        args.dtype = "float32"
    options, own = settings.options(), args.additional_config.get(KEY, {})
    args.additional_config = {**args.additional_config, KEY: {**options["additional_config"][KEY], **own}}
    args.scheduler_cls = args.scheduler_cls or options["scheduler_cls"]
    args.worker_cls = options["worker_cls"] if args.worker_cls == "auto" else args.worker_cls
    if args.enable_lora and args.max_cpu_loras is None:  # room for the adapters of the requests that have ended
        args.max_cpu_loras = 2 * args.max_loras
    if args.disable_hybrid_kv_cache_manager is None:
        args.disable_hybrid_kv_cache_manager = True
    # Without that manager, a model with sliding windows may have no room for its whole context. -1 is all that fits.
    args.max_model_len = args.max_model_len or -1
    args.mm_processor_kwargs = args.mm_processor_kwargs or _image_options(args, settings.resolution) or None


def start_llm(ours: Mapping[str, Any], settings: EngineSettings, theirs: Sequence[str]) -> Any:
    """A `vllm.LLM`. `ours` are values of vLLM's options, by name, and `theirs` is the rest of a command line."""
    parser = EngineArgs.add_cli_args(_Parser())
    parser.set_defaults(mm_processor_cache_gb=0)  # or a prompt that vLLM refuses fails the next one with its image
    args = parser.parse_args(list(theirs))
    _complete(args, ours, settings)
    args.disable_log_stats = True
    args.structured_outputs_config.backend = "guidance"  # the library that our grammars are written for
    return LLM.from_engine_args(EngineArgs.from_cli_args(args))


def _enable_endpoint() -> None:
    """Naming one plugin in `VLLM_PLUGINS` turns off all the others, which vLLM would otherwise load."""
    if KEY not in metadata.entry_points(group="vllm.endpoint_plugins").names:
        raise InputError("vLLM cannot find our plugin: install uqkernels again, in the environment that has vLLM")
    points = metadata.entry_points()
    groups = [name for name in points.groups if name.startswith("vllm.") and name != "vllm.endpoint_plugins"]
    by_default = ",".join(name for group in groups for name in points.select(group=group).names)
    os.environ["VLLM_PLUGINS"] = ",".join(filter(None, [os.environ.get("VLLM_PLUGINS", by_default), KEY]))


def serve(
    ours: Mapping[str, Any], settings: EngineSettings, theirs: Sequence[str], defaults: Mapping[str, Any]
) -> None:
    """Runs `vllm serve` until it is stopped. The arguments are as for `start_llm`, and `theirs` win over `defaults`."""
    from vllm.entrypoints.cli.serve import ServeSubcommand

    _enable_endpoint()
    command = ServeSubcommand()
    parser = command.subparser_init(_Parser().add_subparsers())
    parser.set_defaults(**defaults)
    args = parser.parse_args(list(theirs))
    if args.model_tag is not None:
        raise InputError(f"give the model as --model {args.model_tag}")
    _complete(args, ours, settings)
    command.validate(args)
    command.cmd(args)
