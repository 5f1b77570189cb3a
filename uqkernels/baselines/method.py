"""What a method is, and how it says what it needs.

    class Perplexity:
        name = "perplexity"
        needs = Needs(token_stats=True)

        def __call__(self, batch): ...  # one score for each answer

`run`, `bench` and `serve` all call such an object with a `Batch`. `bench` and `serve` record only what it needs.
"""

import dataclasses
import json
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from uqkernels.baselines import first_release
from uqkernels.errors import InputError
from uqkernels.hf.models.anatomy import Anatomy
from uqkernels.hf.observe.capture_spec import CaptureSpec

if TYPE_CHECKING:
    from uqkernels.baselines.batch import Batch


@dataclass(frozen=True, kw_only=True)
class Needs:
    """What a method uses of a `Batch`, beyond the questions and the answers.

    Attributes:
        token_stats: `batch.token_stats`, each token's entropy and log-probability.
        attention: `batch.attention(layers)`. This is a function from the decoder's depth to those layers.
        attention_by_head: `batch.sums().mass`, for every layer and head.
        hidden_states: `batch.sums().states` and `batch.trace.prompt_states`.
        trace: `batch.trace` and `batch.masked_entropy`. The three needs above include it.
        model: the method runs the model itself, for example to sample more answers.
    """

    token_stats: bool = False
    attention: Callable[[int], Iterable[int]] | None = None
    attention_by_head: bool = False
    hidden_states: bool = False
    trace: bool = False
    model: bool = False

    @property
    def recording(self) -> bool:
        """Whether the answer must be recorded by our attention backend. If not, any backend will do."""
        return self.attention is not None or self.attention_by_head or self.hidden_states or self.trace


EVERYTHING = Needs(token_stats=True, attention_by_head=True, hidden_states=True, trace=True, model=True)


class Method(Protocol):
    """A way to score answers.

    It may also have `needs`, without which it is given everything, and `load(device)`, which is called once before
    anything is scored or timed. If it is a dataclass, `run` stores its fields with the results.
    """

    @property
    def name(self) -> str: ...

    def __call__(self, batch: "Batch") -> Sequence[float | None]:
        """A score for each answer, higher when it is more likely wrong; None where the method has none."""


def needs_of(method: Method) -> Needs:
    declared = getattr(method, "needs", None)
    return declared if isinstance(declared, Needs) else EVERYTHING


def capture_spec(anatomy: Anatomy, needs: Sequence[Needs], base: CaptureSpec | None = None) -> CaptureSpec:
    """The least that must be recorded to serve all of `needs`, and `base` as well."""
    specs = [] if base is None else [base]
    for own in needs:
        asked = set(own.attention(anatomy.depth)) if own.attention else set()
        layers = tuple(layer for layer in anatomy.attention_layers if own.attention_by_head or layer in asked)
        specs.append(CaptureSpec(layers, detail=own.attention_by_head or own.hidden_states))
    # Without detail the attention is kept as one sum, which cannot serve two different sets of layers.
    detail = any(spec.detail for spec in specs) or len({spec.layers for spec in specs if spec.layers}) > 1
    prompt_layer = anatomy.depth // 2 if any(own.hidden_states for own in needs) else None
    layers = tuple(sorted({layer for spec in specs for layer in spec.layers}))
    return CaptureSpec(layers, detail=detail, prompt_layer=prompt_layer)


def load_methods(methods: Iterable[Method], device: object) -> None:
    """Lets each method load its helper models."""
    for method in methods:
        if hasattr(method, "load"):
            method.load(str(device))


def checked_scores(method: Method, batch: "Batch") -> list[float | None]:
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
    return first_release.stored_form(method.name, plain)
