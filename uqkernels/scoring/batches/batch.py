"""What a method is given: some questions, their answers, the model, and what was recorded while it answered.

Shapes use B for the answers, T for the longest answer's tokens and P for the padded prompt's.
"""

import contextlib
import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from uqkernels import ops
from uqkernels.engine.capture_spec import AnswerTotals
from uqkernels.engine.trace import Trace
from uqkernels.errors import InputError
from uqkernels.hf.loop.generating import generate_trace, generate_unscored
from uqkernels.hf.loop.sampling import answer_lengths
from uqkernels.hf.models.anatomy import Anatomy, examine
from uqkernels.hf.models.loading import LoadedModel
from uqkernels.hf.observe import tracing
from uqkernels.scoring.batches.needs import EVERYTHING, Needs, capture_spec
from uqkernels.scoring.batches.question import Question
from uqkernels.scoring.config import VAUQConfig
from uqkernels.scoring.fields.constraint import JsonConstraint
from uqkernels.scoring.fields.shape import Shape

T = TypeVar("T")


class AnswerStats(NamedTuple):
    """Of each token of each answer, from the model's raw logits. Both are [B, T], padded on the right."""

    entropy: Tensor
    logprob: Tensor


def _undeclared(what: str, need: str) -> InputError:
    return InputError(f"a method uses {what}, but its `needs` does not ask for it: add {need}")


@dataclass
class Batch:
    """B questions with their answers, and the model. Work that several methods need is done once.

    Attributes:
        config: VAUQ's settings, with none left at None.
        token_ids: each answer's ids. `generate` fills them in.
        max_new_tokens, min_new_tokens: the bounds on the answers, and on any that a method samples.
        needs: those of the methods that will be called, which decide what is recorded.
        encoded: what `inputs()` returns, if it was made ahead of time to keep it out of a timing.
        make_trace: gives the trace of answers that were recorded elsewhere, as the server's are.
        model_is_free: False while the model is in the middle of another `generate` call.
        examined: the model's `anatomy`, if it is known already.
        helper_seconds: the time spent in `helping` blocks; None if there was none.
    """

    loaded: LoadedModel
    questions: Sequence[Question]
    config: VAUQConfig
    token_ids: Sequence[Sequence[int]] = ()
    max_new_tokens: int = 128
    clock: Callable[[], float] = time.perf_counter
    _: KW_ONLY
    min_new_tokens: int | None = None
    needs: Sequence[Needs] = (EVERYTHING,)
    encoded: Any = None
    make_trace: Callable[[], Trace] | None = None
    model_is_free: bool = True
    examined: Anatomy | None = None
    helper_seconds: float | None = field(default=None, init=False)
    _trace: Trace | None = field(default=None, init=False)
    _stats: AnswerStats | None = field(default=None, init=False)
    _logits: Sequence[Tensor] | None = field(default=None, init=False)
    _shared: dict[Hashable, tuple[Any, float]] = field(default_factory=dict, init=False)
    _credit: float = field(default=0.0, init=False)
    _charged: set[Hashable] = field(default_factory=set, init=False)

    def inputs(self, questions: Sequence[Question] | None = None) -> Any:
        """The processor's output for the batch's questions, or for others."""
        if not self.model_is_free:
            raise _undeclared("the model", "model=True")
        if questions is None and self.encoded is not None:
            return self.encoded
        return self.loaded.encode([question.conversation() for question in questions or self.questions])

    @property
    def anatomy(self) -> Anatomy:
        self.examined = self.examined or examine(self.loaded.model)
        return self.examined

    @property
    def recording(self) -> bool:
        """Whether any method needs a trace. If none does, the model may run under any attention backend."""
        return any(own.recording for own in self.needs)

    @property
    def length_options(self) -> dict[str, Any]:
        """The bounds on an answer's length, as arguments of `model.generate`."""
        least = {} if self.min_new_tokens is None else {"min_new_tokens": self.min_new_tokens}
        return {"max_new_tokens": self.max_new_tokens, **least}

    def generate(self) -> None:
        """Answers the questions greedily, and records what the methods need."""
        model, inputs = self.loaded.model, self.inputs()
        options = {**inputs, **self.length_options, "do_sample": False, "num_beams": 1}
        if any(question.fields for question in self.questions):
            shapes = [Shape.of(question.fields) if question.fields else None for question in self.questions]
            options["logits_processor"] = [JsonConstraint(model, self.loaded.processor, shapes)]
        keep_stats = any(own.token_stats for own in self.needs)
        if self.recording:
            self._trace = generate_trace(model, self.anatomy, capture_spec(self.anatomy, self.needs), **options)
            self.token_ids = self._trace.token_ids
        elif (generation := generate_unscored(model, **options)) is not None:
            self.token_ids = generation.token_ids
            padded = (pad_sequence(list(map(torch.tensor, x)), True) for x in (generation.entropy, generation.logprob))
            self._stats = AnswerStats(*(x.to(self.device) for x in padded)) if keep_stats else None
        else:
            output = model.generate(**options, output_logits=keep_stats, return_dict_in_generate=True)
            tokens, self._logits = output.sequences[:, inputs["input_ids"].shape[1] :], output.logits
            lengths = answer_lengths(model, tokens).tolist()
            self.token_ids = [ids[:length] for ids, length in zip(tokens.tolist(), lengths, strict=True)]

    def text(self, token_ids: Sequence[int]) -> str:
        return self.loaded.tokenizer.decode(token_ids, skip_special_tokens=True).strip()

    @property
    def answers(self) -> list[str]:
        return list(map(self.text, self.token_ids))

    @property
    def device(self) -> str:
        return str(self.loaded.model.device)

    @property
    def lengths(self) -> Tensor:
        """[B]: the number of tokens in each answer."""
        return torch.tensor(list(map(len, self.token_ids)), device=self.device)

    @property
    def trace(self) -> Trace:
        """The answers' per-token statistics and attention sums. Answers from an earlier run are read in one pass."""
        if self._trace is None:
            start, model = self._now(), self.loaded.model
            if self.make_trace is not None:
                self._trace = self.make_trace()
            elif not self.recording:
                raise _undeclared("the trace", "trace=True")
            else:
                anatomy = self.anatomy
                prefill = tracing.record_prompts(model, anatomy, self.inputs(), capture_spec(anatomy, self.needs))
                self._trace = tracing.read_answers(prefill, self.token_ids)
            self._credit -= self._now() - start  # a method that ran beside generation would not have paid this
        return self._trace

    @property
    def token_stats(self) -> AnswerStats:
        if self._stats is not None:
            return self._stats
        if self._logits is None:
            if self.make_trace is None and not self.recording:
                raise _undeclared("the tokens' statistics", "token_stats=True")
            return AnswerStats(self.trace.entropy, self.trace.logprob)
        logits = torch.stack(tuple(self._logits), dim=1)
        padded = [[*ids, *[0] * (logits.shape[1] - len(ids))] for ids in self.token_ids]
        stats = ops.token_stats(logits, torch.tensor(padded, device=logits.device))
        assert stats.logprob is not None
        return AnswerStats(stats.entropy, stats.logprob)

    def mean(self, per_token: Tensor) -> Tensor:
        """[B, T] to [B]: the mean over each answer's tokens."""
        return token_mean(per_token, self.lengths)

    def _totals(self, exact: bool) -> AnswerTotals:
        trace = self.trace
        return self.shared(("sums", exact), lambda: trace.sums(exact))

    def sums(self, exact: bool = True) -> AnswerTotals:
        """Attention [B, layers, heads, P] and states [B, depth + 1, hidden], summed over each answer's tokens."""
        if not self.trace.spec.detail:
            raise _undeclared("sums()", "attention_by_head=True or hidden_states=True")
        return self._totals(exact)

    def attention(self, layers: Iterable[int]) -> Tensor:
        """[B, P]: what each prompt token gets, averaged over heads and summed over `layers` and the answer's tokens."""
        spec, anatomy = self.trace.spec, self.anatomy
        asked = set(layers).intersection(anatomy.attention_layers)
        if not (asked <= set(spec.layers) if spec.detail else asked == set(spec.layers)):
            raise _undeclared(f"the attention in layers {sorted(asked)}", "them to attention=")
        mass = self._totals(exact=True).mass
        if spec.detail:
            return mass[:, [index for index, layer in enumerate(spec.layers) if layer in asked]].mean(2).sum(1)
        return mass / anatomy.text_config.num_attention_heads

    def masked_entropy(self, hidden: Tensor, exact: bool) -> Tensor:
        """[B]: each answer's mean entropy when the prompt tokens `hidden` [B, P] are masked out."""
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

    @contextlib.contextmanager
    def helping(self) -> Iterator[None]:
        """Wraps the use of a helper model, whose time `bench` reports apart."""
        start = self._now()
        yield
        self.helper_seconds = (self.helper_seconds or 0.0) + self._now() - start

    def timed(self, work: Callable[["Batch"], T]) -> tuple[T, float]:
        """The result, and the seconds per answer that `work` would add to generation if it were the only method."""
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
