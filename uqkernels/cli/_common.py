"""What the commands share: the model's options, JSON output and progress."""

import argparse
import contextlib
import json
import logging
import math
import os
import re
import sys
import warnings
from collections.abc import Callable, Collection, Iterable
from typing import TYPE_CHECKING, Any, TypeVar

import rich.markup
import rich.progress
import wrapt
from PIL import Image

from uqkernels.cli._terminal import console, printable
from uqkernels.errors import InputError
from uqkernels.files.images import Pages, parse_pages
from uqkernels.hf.models.defaults import DEFAULT_MODEL, DTYPE_NAMES, QUANTISATIONS

if TYPE_CHECKING:
    from uqkernels.hf.models.loading import LoadedModel

T = TypeVar("T")


def _quiet_transformers(module: Any) -> None:
    module.set_verbosity_error()
    if not sys.stderr.isatty():
        module.disable_progress_bar()


def quiet_libraries() -> None:
    """Silence the libraries' warnings, without importing transformers for a command that never uses it."""
    warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # `read_image` refuses such an image itself
    warnings.filterwarnings("ignore", module="PIL.TiffImagePlugin")  # a damaged tag that does not stop the reading
    logging.getLogger("torch.utils._pytree").disabled = True  # it warns about torchao, wherever that is installed
    wrapt.register_post_import_hook(_quiet_transformers, "transformers.utils.logging")


class Default(int):
    """A default that can be told from the same number given by the user."""


def renaming(columns: Collection[str]) -> Callable[[str], tuple[str, str]]:
    """The type of an option OURS=THEIRS, which gives a table's own name for one of `columns`."""

    def parse(text: str) -> tuple[str, str]:
        ours, _, theirs = text.partition("=")
        if ours.strip().lower() not in columns or not theirs.strip():
            raise argparse.ArgumentTypeError(f"{text!r} is not OURS=THEIRS, with OURS one of {', '.join(columns)}")
        return ours.strip().lower(), theirs

    return parse


def positive(text: str) -> int:
    """An argparse type: a whole number of 1 or more."""
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _dtype(text: str) -> str | None:
    """It takes vLLM's and transformers' other names too, so that a command line carries over."""
    name = {"auto": None, "half": "float16", "float": "float32"}.get(text, text)
    if name is not None and name not in DTYPE_NAMES:
        raise argparse.ArgumentTypeError(f"{text!r} is none of auto, {', '.join(DTYPE_NAMES)}")
    return name


def _resolution(text: str) -> int | str:
    return "native" if text.lower() == "native" else positive(text)


class _TemplateArgument(argparse.Action):
    """Collects each NAME=VALUE into one dictionary. A value is read as JSON if it can be, and otherwise as text."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, text: Any, option: str | None = None) -> None:
        name, found, value = text.partition("=")
        if not found or not name.isidentifier():
            raise argparse.ArgumentError(self, f"{text!r} is not NAME=VALUE, such as enable_thinking=false")
        # To a template, the text "False" would be true.
        with contextlib.suppress(ValueError):
            value = json.loads({"True": "true", "False": "false", "None": "null"}.get(value, value))
        setattr(namespace, self.dest, dict(sorted({**(getattr(namespace, self.dest) or {}), name: value}.items())))


def model_name(text: str) -> str:
    """An argparse type: a hub name or a folder. A path that no hub name could be must exist."""
    if not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", text) and not os.path.exists(text):
        raise argparse.ArgumentTypeError(f"cannot load a model from {text}: it is neither a folder nor a hub name")
    return text


def _pages(text: str) -> Pages:
    try:
        return parse_pages(text)
    except InputError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def add_pages_option(parser: Any, default: str = "all") -> None:
    meaning = f"the pages to read of each PDF or TIFF, such as 2, 1,3-5 or 4- (default: {default})"
    parser.add_argument("--pages", type=_pages, metavar="PAGES", help=meaning)


def add_json_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object and nothing else")


def add_model_options(parser: argparse.ArgumentParser, default: str | None = DEFAULT_MODEL) -> None:
    group = parser.add_argument_group("model")
    group.add_argument(
        "--model", type=model_name, default=default, help="a hub name or a folder (default: %(default)s)"
    )
    group.add_argument("--revision", help="a branch, tag or commit on the hub")
    group.add_argument(
        "--device", help="such as cpu or cuda:1, or auto to use all the GPUs (default: a GPU if there is one)"
    )
    group.add_argument(
        "--quantize", choices=QUANTISATIONS, help="quantise the weights as they load, with bitsandbytes (NF4 or int8)"
    )
    group.add_argument(
        "--dtype",
        type=_dtype,
        metavar="|".join(("auto", *DTYPE_NAMES)),
        help="precision (default: auto, which is float32 on a CPU and the checkpoint's on a GPU)",
    )
    group.add_argument(
        "--resolution",
        type=_resolution,
        metavar="PIXELS|native",
        help="an image's longest side, or native for the model's own setting (default: one tile for SmolVLM, "
        "else native)",
    )
    group.add_argument("--system", metavar="TEXT", help="a system prompt")
    group.add_argument(
        "--template-arg",
        dest="template_args",
        action=_TemplateArgument,
        metavar="NAME=VALUE",
        help="a variable for the chat template, such as enable_thinking=false; may be repeated",
    )
    group.add_argument(
        "--no-fuse",
        dest="fuse",
        action="store_false",
        help="keep the model's own layers, in place of the fused kernels and any 16-bit copy of the weights",
    )


def model_arguments(args: argparse.Namespace) -> dict[str, Any]:
    """The model's options, as the keyword arguments of `loading.load`."""
    names = ("device", "dtype", "quantize", "revision", "resolution", "system", "template_args", "fuse")
    return {"name": args.model, **{name: getattr(args, name) for name in names}}


def load_model(args: argparse.Namespace, **options: Any) -> "LoadedModel":
    with status(f"Loading {args.model}"):
        from uqkernels.hf.models import loading

        return loading.load(**model_arguments(args), **options)


def load_config(args: argparse.Namespace) -> Any:
    """The model's configuration alone, for checks that need not wait for the weights."""
    from uqkernels.hf.models import loading

    return loading.load_config(args.model, args.revision)


def add_ray_options(parser: argparse.ArgumentParser, copies: str) -> None:
    """Add `--ray`, and an option named `copies`, such as "--workers", for the number of copies of the model."""
    group = parser.add_argument_group("Ray (the ray extra)")
    group.add_argument(
        "--ray",
        nargs="?",
        const="local",
        metavar="ADDRESS",
        help="use the Ray cluster at this address, or with no address start a local one",
    )
    group.add_argument(
        copies,
        dest="copies",
        type=positive,
        default=2,
        metavar="N",
        help="copies of the model, with --ray (default: 2)",
    )


def finite(value: Any) -> Any:
    """`value` with None in place of every NaN and infinity, which JSON does not have."""
    if isinstance(value, dict):
        return {key: finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def print_json(value: dict[str, Any]) -> None:
    print(json.dumps(finite(value)))


def status(message: str) -> Any:
    """A spinner on standard error, where that is a terminal."""
    return console(stderr=True).status(rich.markup.escape(printable(message)))


def progress(items: Iterable[T], description: str, total: int | None = None) -> Iterable[T]:
    return rich.progress.track(items, description, total=total, console=console(stderr=True))
