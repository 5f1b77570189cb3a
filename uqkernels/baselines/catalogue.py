"""The built-in methods, and how the names given to `--methods` become method objects."""

import dataclasses
import importlib
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from uqkernels.baselines.chain_of_embeddings import ChainOfEmbeddings
from uqkernels.baselines.contextual_lens import ContextualLens
from uqkernels.baselines.eigenscore import EigenScore
from uqkernels.baselines.masking.blank_boxes import BlankBoxes
from uqkernels.baselines.masking.blank_image import BlankImage
from uqkernels.baselines.masking.knockout import Knockout
from uqkernels.baselines.masking.random_mask import RandomMask
from uqkernels.baselines.perplexity import Perplexity
from uqkernels.baselines.reask import Reask
from uqkernels.baselines.semantic_entropy import SemanticEntropy
from uqkernels.baselines.svar import SVAR
from uqkernels.baselines.verbalised import Verbalised
from uqkernels.baselines.vl_uncertainty import VLUncertainty
from uqkernels.errors import InputError
from uqkernels.files import older_formats
from uqkernels.scoring.batches.method import Method

GROUPS: dict[str, tuple[Any, ...]] = {
    "single_pass": (Perplexity, SVAR, ContextualLens, ChainOfEmbeddings),
    "generating": (Verbalised, EigenScore, SemanticEntropy, VLUncertainty),
    "masking": (Knockout, RandomMask, BlankImage, BlankBoxes),
}
_IN_THE_PAPER = tuple(method for group in GROUPS.values() for method in group)
# `reask` changes what `fit` makes, so it runs only when it is named, and not as part of "all".
METHODS: dict[str, Any] = {method.name: method for method in (*_IN_THE_PAPER, Reask)}

_VAUQ_SCORES = ("vauq", "entropy", "image_information")  # every result has them, so naming one adds nothing


def _own_method(name: str, reserved: Sequence[str]) -> Method:
    """The method that MODULE:CLASS names. The module may be a file in the working directory."""
    module, _, attribute = name.partition(":")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        found = getattr(importlib.import_module(module), attribute)
        method = found() if isinstance(found, type) else found
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        raise InputError(f"cannot load the method {name}: {error}") from None
    if not callable(method) or not isinstance(getattr(method, "name", None), str):
        raise InputError(f"{name} is not a method: it needs a `name`, and must be callable with a batch")
    taken = {*_VAUQ_SCORES, "risk", "answer", *METHODS, *reserved}
    if method.name.removesuffix("_cached").removesuffix("_exact") in taken:
        raise InputError(f"{name} has the name of a built-in score, {method.name}")
    return method


def select(
    names: Iterable[str],
    options: Mapping[str, Any] | None = None,
    reserved: Sequence[str] = (),
    stored: Mapping[str, Any] | None = None,
) -> list[Method]:
    """The methods for `names`, each once. A name is a method's, a group's, "all" or MODULE:CLASS.

    Args:
        names: an entry may hold several, with commas between them.
        options: settings such as `samples`. Each built-in method takes those that it has a field for.
        reserved: names that the caller handles itself. An error lists them, and no method may take one.
        stored: each method's settings in a results file that is being resumed. The first release's keep its defaults.
    """
    known = {name: (kind,) for name, kind in METHODS.items()} | GROUPS
    known |= {"all": _IN_THE_PAPER, "verbalized": (Verbalised,)} | dict.fromkeys(_VAUQ_SCORES, ())
    methods = []
    for name in (name for entry in names for name in entry.split(",") if name):
        if ":" in name:
            methods.append(_own_method(name, reserved))
        elif (kinds := known.get(name.lower().replace("-", "_"))) is None:
            raise InputError(f"there is no method {name!r}: choose from {', '.join([*reserved, *known])}")
        else:
            for kind in kinds:
                fields = {field.name for field in dataclasses.fields(kind)} if dataclasses.is_dataclass(kind) else ()
                given = {option: x for option, x in (options or {}).items() if option in fields}
                methods.append(kind(**older_formats.method_defaults(kind.name, (stored or {}).get(kind.name)) | given))
    return list({method.name: method for method in methods}.values())
