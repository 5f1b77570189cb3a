"""Which of the other methods can be computed from what vLLM keeps."""

from collections.abc import Iterable

from uqkernels.baselines import Method, catalogue
from uqkernels.baselines.contextual_lens import ContextualLens
from uqkernels.errors import InputError
from uqkernels.scoring.batches.method import needs_of
from uqkernels.vllm.settings import EngineSettings

WHY_NOT = "vLLM keeps neither the images nor their tokens' states, and a method cannot run its model again"


def can_compute(method: Method) -> bool:
    """A user's own method may look at the images without saying so."""
    built_in = type(method) is catalogue.METHODS.get(method.name)
    return built_in and not needs_of(method).model and not isinstance(method, ContextualLens)


def split(names: Iterable[str]) -> tuple[list[str], list[str]]:
    """The names of the methods among `names`, which may name groups, that can be computed, and of those that cannot."""
    methods = catalogue.select(names)
    return [one.name for one in methods if can_compute(one)], [one.name for one in methods if not can_compute(one)]


def select(settings: EngineSettings) -> list[Method]:
    """The methods that an engine was started with."""
    if others := split(settings.methods)[1]:
        raise InputError(f"cannot compute {', '.join(others)}: {WHY_NOT}")
    return catalogue.select(settings.methods, settings.method_options, stored=settings.stored_methods)
