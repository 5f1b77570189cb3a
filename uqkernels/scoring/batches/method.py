"""What a method is.

    class Perplexity:
        name = "perplexity"
        needs = Needs(token_stats=True)

        def __call__(self, batch): ...  # one score for each answer

`run`, `bench` and `serve` all call such an object with a `Batch`. `bench` and `serve` record only what it needs.
"""

import dataclasses
import json
import math
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

from uqkernels.errors import InputError
from uqkernels.files import older_formats
from uqkernels.scoring.batches.batch import Batch
from uqkernels.scoring.batches.needs import EVERYTHING, Needs


class Method(Protocol):
    """A way to score answers.

    It may also have `needs`, without which it is given everything, and `load(device)`, which is called once before
    anything is scored or timed. If it is a dataclass, `run` stores its fields with the results.
    """

    @property
    def name(self) -> str: ...

    def __call__(self, batch: Batch) -> Sequence[float | None]:
        """A score for each answer, higher when it is more likely wrong; None where the method has none."""


def needs_of(method: Method) -> Needs:
    declared = getattr(method, "needs", None)
    return declared if isinstance(declared, Needs) else EVERYTHING


def load_methods(methods: Iterable[Method], device: object) -> None:
    """Lets each method load its helper models."""
    for method in methods:
        if hasattr(method, "load"):
            method.load(str(device))


def checked_scores(method: Method, batch: Batch) -> list[float | None]:
    """The method's score for each answer, as a float. What is not a finite number becomes None."""
    scores = method(batch)
    if len(scores) != len(batch.questions):
        raise InputError(f"the method {method.name} gave {len(scores)} scores for {len(batch.questions)} answers")
    return [float(score) if score is not None and math.isfinite(score) else None for score in scores]


def settings_of(method: Method) -> dict[str, Any]:
    """A dataclass's fields as JSON. A run that resumes must have the same."""
    fields: Sequence[Any] = dataclasses.fields(method) if dataclasses.is_dataclass(method) else ()
    values = {field.name: getattr(method, field.name) for field in fields if field.compare}
    plain = json.loads(json.dumps({name: x for name, x in values.items() if not isinstance(x, Needs)}, default=str))
    return older_formats.method_as_stored(method.name, plain)
