"""What a method is given, and what it must be."""

import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from PIL import Image
from torch import Tensor

from uqkernels.hf.models.anatomy import Anatomy, examine
from uqkernels.hf.models.loading import LoadedModel
from uqkernels.hf.observe import tracing
from uqkernels.hf.observe.capture_spec import AnswerTotals, CaptureSpec
from uqkernels.hf.observe.recorder import Recorder
from uqkernels.hf.observe.trace import Trace
from uqkernels.vauq.config import VAUQConfig

T = TypeVar("T")
Box = tuple[float, float, float, float]


class Question(NamedTuple):
    """`boxes` mark the evidence in the first image: x0, y0, x1, y1, as shares of its size."""

    images: Sequence[Image.Image]
    text: str
    boxes: Sequence[Box] = ()
    seed: int = 0


def full_watch(anatomy: Anatomy) -> CaptureSpec:
    """All that the single-pass methods and the probe read."""
    return CaptureSpec(anatomy.attention_layers, detail=True, prompt_layer=anatomy.depth // 2)


@dataclass
class Batch:
    """B questions with their answers, and the model. Work that several methods need is done once.

    Attributes:
        config: VAUQ's settings, with none left at None.
        token_ids: each answer's ids. `generate` fills them in.
    """

    loaded: LoadedModel
    questions: Sequence[Question]
    config: VAUQConfig
    token_ids: Sequence[Sequence[int]] = ()
    max_new_tokens: int = 128
    clock: Callable[[], float] = time.perf_counter
    _trace: Trace | None = None
    _shared: dict[Hashable, tuple[Any, float]] = field(default_factory=dict)
    _credit: float = 0.0
    _charged: set[Hashable] = field(default_factory=set)

    def inputs(self) -> Any:
        """The processor's output for the questions."""
        return self.loaded.prompts([q.images for q in self.questions], [q.text for q in self.questions])

    def generate(self) -> None:
        """Answer greedily."""
        model = self.loaded.model
        recorder = Recorder(model, anatomy := examine(model), full_watch(anatomy))
        with recorder.attached():
            output = model.generate(**self.inputs(), max_new_tokens=self.max_new_tokens, do_sample=False, num_beams=1)
        self._trace = tracing.trace_generation(recorder, output)
        tokens, lengths = self._trace.tokens.tolist(), self._trace.lengths.tolist()
        self.token_ids = [ids[:length] for ids, length in zip(tokens, lengths, strict=True)]

    def text(self, token_ids: Sequence[int]) -> str:
        return self.loaded.tokenizer.decode(token_ids, skip_special_tokens=True).strip()

    @property
    def answers(self) -> list[str]:
        return list(map(self.text, self.token_ids))

    @property
    def device(self) -> str:
        return str(self.loaded.model.device)

    @property
    def trace(self) -> Trace:
        """What the model showed while answering. Answers from an earlier run are read again, in one pass."""
        if self._trace is None:
            start, model = self._now(), self.loaded.model
            recorder = tracing.record_prompts(model, anatomy := examine(model), self.inputs(), full_watch(anatomy))
            self._trace = tracing.read_answers(recorder, self.token_ids)
            self._credit -= self._now() - start  # a method run beside generation would not have paid this
        return self._trace

    def mean(self, per_token: Tensor) -> Tensor:
        """[B, T] to [B]: the mean over each answer's tokens."""
        return token_mean(per_token, self.trace.lengths)

    def sums(self, exact: bool = True) -> AnswerTotals:
        """Attention [B, layers, H, P] and states [B, depth + 1, hidden], summed over each answer's rows."""
        trace = self.trace
        return self.shared(("sums", exact), lambda: trace.sums(exact))

    def masked_entropy(self, hidden: Tensor, exact: bool) -> Tensor:
        """[B], with the prompt's columns `hidden` [B, P] knocked out."""
        trace, key = self.trace, ("replay", exact, hidden.cpu().numpy().tobytes())
        return self.shared(key, lambda: self.mean(trace.masked(hidden, exact)[0]))

    def shared(self, key: Hashable, compute: Callable[[], T]) -> T:
        """`compute()`, once for the batch. Each method that asks for it is charged its time."""
        if key not in self._shared:
            start = self._now()
            self._shared[key] = (compute(), self._now() - start)
        elif key not in self._charged:
            self._credit += self._shared[key][1]
        self._charged.add(key)
        return self._shared[key][0]

    def timed(self, work: Callable[["Batch"], T]) -> tuple[T, float]:
        """The result, and the seconds per answer that it would add to generation were it the only method."""
        self._credit, self._charged = 0.0, set()
        start = self._now()
        with torch.no_grad():
            result = work(self)
        return result, max(self._now() - start + self._credit, 0.0) / len(self.questions)

    def _now(self) -> float:
        if self.loaded.model.device.type != "cpu":
            torch.accelerator.synchronize(self.loaded.model.device)
        return self.clock()


def token_mean(per_token: Tensor, lengths: Tensor) -> Tensor:
    """[B, T] to [B], over each row's first `lengths` entries. The padding may hold anything."""
    real = torch.arange(per_token.shape[1], device=per_token.device) < lengths[:, None]
    return per_token.where(real, 0).sum(1) / lengths


class Method(Protocol):
    """A way to score answers. A dataclass's fields are recorded with the results, as its settings.

    If it also has `load(device)`, that is called once, before any item is scored or timed.
    """

    @property
    def name(self) -> str: ...

    def __call__(self, batch: Batch) -> Sequence[float | None]:
        """A score for each answer, higher when it is more likely wrong; None where the method has none."""
