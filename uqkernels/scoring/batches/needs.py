"""What a method uses of a batch, and so what must be recorded while the model answers."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from uqkernels.engine.capture_spec import CaptureSpec
from uqkernels.hf.models.anatomy import Anatomy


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


def capture_spec(anatomy: Anatomy, needs: Sequence[Needs], base: CaptureSpec | None = None) -> CaptureSpec:
    """The least that must be recorded to serve all of `needs`, and `base` as well."""
    specs = [] if base is None else [base]
    for own in needs:
        asked = set(own.attention(anatomy.depth)) if own.attention else set()
        layers = tuple(layer for layer in anatomy.attention_layers if own.attention_by_head or layer in asked)
        specs.append(CaptureSpec(layers, detail=own.attention_by_head or own.hidden_states))
    # Without detail the attention is kept as one sum, which cannot serve two different sets of layers.
    detail = any(spec.detail for spec in specs) or len({spec.layers for spec in specs if spec.layers}) > 1
    prompt_layer = anatomy.depth // 2 if anatomy.keeps_prompt_states and any(x.hidden_states for x in needs) else None
    layers = tuple(sorted({layer for spec in specs for layer in spec.layers}))
    return CaptureSpec(layers, detail=detail, prompt_layer=prompt_layer)
