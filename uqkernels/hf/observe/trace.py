"""Answers with all that the model showed while producing or reading them."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from uqkernels import ops
from uqkernels.errors import InputError
from uqkernels.hf.engine.passes import Passes
from uqkernels.hf.models.anatomy import Anatomy
from uqkernels.hf.models.inputs import pad_left
from uqkernels.hf.observe.capture_spec import AnswerTotals, CaptureSpec
from uqkernels.hf.observe.prompt import RecordedPrompt
from uqkernels.hf.observe.recorder import Recorder

# What turns `generate` into a bare prefill, whatever the checkpoint's own generation settings are.
_PREFILL_ONLY = {
    "max_new_tokens": 1, "min_new_tokens": 0, "do_sample": False, "num_beams": 1,
    "num_return_sequences": 1, "use_cache": True, "cache_implementation": None, "stop_strings": None,
}  # fmt: skip


@dataclass
class Trace:
    """B answers, padded on the right to T tokens. It holds on to the cache until it is dropped."""

    passes: Passes
    spec: CaptureSpec
    entropy: Tensor  # [B, T]
    logprob: Tensor  # [B, T]
    truncated: list[bool | None]  # None for an answer that was given
    prompt_states: Tensor | None  # [B, P, hidden], after `spec.prompt_layer` layers
    _body: AnswerTotals
    _last: AnswerTotals
    _unfed: Tensor | None = None  # bool [B]: the answers whose last row is still missing from `_last`

    @property
    def tokens(self) -> Tensor:
        return self.passes.tokens

    @property
    def lengths(self) -> Tensor:
        return self.passes.lengths

    @property
    def anatomy(self) -> Anatomy:
        return self.passes.anatomy

    @property
    def prompt(self) -> RecordedPrompt:
        return self.passes.prompt

    @torch.no_grad()
    def sums(self, exact: bool) -> AnswerTotals:
        """Over each answer's rows. Unless `exact`, without the last row of an answer that has another."""
        lengths = self.passes.lengths
        with_last = lengths >= 1 if exact else lengths == 1
        if self._unfed is not None and (self._unfed & with_last).any():
            self._last, self._unfed = self._last.plus(self.passes.close(self.spec), self._unfed), None
        return self._body.plus(self._last, with_last)

    @torch.no_grad()
    def masked(self, core: Tensor, exact: bool) -> tuple[Tensor, Tensor]:
        """`entropy` and `logprob` with the prompt's columns `core` [B, P] hidden. May be called again."""
        hides = core.any(1, keepdim=True)
        if not hides.any():
            return self.entropy, self.logprob
        entropy, logprob, _ = self.passes.replay(core, exact)
        assert logprob is not None
        return entropy.where(hides, self.entropy), logprob.where(hides, self.logprob)


def _passes(anatomy: Anatomy, prompt: RecordedPrompt, tokens: Tensor, lengths: Tensor) -> Passes:
    if getattr(anatomy.text_config, "rope_parameters", None):
        prompt_end = int(prompt.positions.max()) + 1
        anatomy.check_positions(prompt_end, prompt_end + tokens.shape[1])
    return Passes(anatomy, prompt, tokens, lengths)


@torch.no_grad()
def read_answers(
    recorder: Recorder,
    answers: Sequence[Sequence[int]],
    rows: Sequence[int] | None = None,
    truncated: Sequence[bool | None] | None = None,
) -> Trace:
    """Teacher-force `answers`, each after the recorded prompt in `rows` (by default, one for each)."""
    prompt, logits, states = recorder.prompt, recorder.first_logits, recorder.prompt_states
    device, longest = prompt.ids.device, max(map(len, answers))
    if rows is not None:
        index = torch.tensor(rows, device=device)
        prompt, logits, states = (
            prompt.select(index),
            logits[index],
            None if states is None else states[index],
        )
    tokens = torch.tensor([[*ids, *[0] * (longest - len(ids))] for ids in answers], device=device)
    passes = _passes(recorder.anatomy, prompt, tokens, torch.tensor(list(map(len, answers)), device=device))
    first = ops.token_stats(logits[:, None], tokens[:, :1])
    rest, body, last = passes.read(recorder.spec)
    assert first.logprob is not None and rest.logprob is not None
    entropy, logprob = (
        torch.cat([first.entropy, rest.entropy], 1),
        torch.cat([first.logprob, rest.logprob], 1),
    )
    cut = list(truncated or [None] * len(answers))
    return Trace(passes, recorder.spec, entropy, logprob, cut, states, body, last)


def record_prompts(model: Any, anatomy: Anatomy, inputs: Mapping[str, Any], spec: CaptureSpec) -> Recorder:
    """Run the prompts alone, for `read_answers`. `generate` does it, since it knows each model's positions."""
    recorder = Recorder(model, anatomy, spec, prefill_only=True)
    with recorder.attached():
        model.generate(**{**pad_left(inputs), **_PREFILL_ONLY})
    return recorder


def check_answers(anatomy: Anatomy, answer_ids: Any, prompts: int) -> list[list[int]]:
    try:
        answers = [[operator.index(token) for token in ids] for ids in answer_ids]
    except TypeError:
        raise InputError("answer_ids must hold one list of token ids for each prompt") from None
    if len(answers) != prompts:
        raise InputError(f"there are {len(answers)} answers for {prompts} prompts")
    size = anatomy.text_config.vocab_size
    for number, ids in enumerate(answers):
        if not ids:
            raise InputError(f"answer {number} is empty")
        if not 0 <= min(ids) <= max(ids) < size:
            raise InputError(f"answer {number} has a token id outside the vocabulary of {size}")
    return answers


def _not_ours() -> InputError:
    return InputError("these are not the sequences that the observed generate() call returned")


def _beam_trace(recorder: Recorder, generated: Tensor) -> Trace:
    """The cache holds the last step's running beams, of which only the prompt belongs to the returned ones."""
    each = len(generated) * recorder.beams // len(recorder.prompt.ids)
    answers, truncated = [], []
    for row, padded in enumerate(generated.tolist()):
        prefixes = ((row // each, tuple(padded[:count])) for count in range(1, len(padded) + 1))
        found = next((key for key in prefixes if key in recorder.finished), None)
        if found is None:
            raise _not_ours()
        answers.append(found[1])
        truncated.append(not recorder.finished[found])
    return read_answers(recorder, answers, [row // each * recorder.beams for row in range(len(answers))], truncated)


@torch.no_grad()
def trace_generation(recorder: Recorder, output: Any) -> Trace:
    """For the output, tensor or object, of the `generate` call that `recorder` watched."""
    if not hasattr(recorder, "guard"):
        raise InputError("no generate() call was observed: make it inside the block, in the thread that entered it")
    sequences = getattr(output, "sequences", output)
    if not isinstance(sequences, Tensor) or sequences.dim() != 2:
        raise InputError("answers() takes what generate() returned")
    prompt, prompts = recorder.prompt, recorder.prompt.ids[:: recorder.beams]
    sequences = sequences.to(prompts.device)
    generated = sequences[:, prompt.length :]
    count, each = generated.shape[1], len(sequences) // len(prompts)
    if count == 0 or each == 0 or not sequences[:, : prompt.length].equal(prompts.repeat_interleave(each, 0)):
        raise _not_ours()
    # transformers may run one step too many and undo it, in the cache or only in the tokens.
    fed = recorder.forwards - 1
    recorder.guard.check({prompt.length + fed, prompt.length + count - 1})
    if recorder.adapters != recorder.anatomy.adapters():
        raise recorder.anatomy.refuse("adapters that changed after generate(), as they do with adapter_names")
    if recorder.beams > 1:
        return _beam_trace(recorder, generated)

    if len(recorder.tokens) < count or each != 1:
        raise _not_ours()
    tokens, alive = torch.stack(recorder.tokens, dim=1), torch.stack(recorder.alive, dim=1)
    if not tokens[:, :count].equal(generated) or alive[:, count:].any():
        raise _not_ours()
    return trace_steps(recorder, count)


def trace_steps(recorder: Recorder, count: int, rows: Sequence[int] | None = None) -> Trace:
    """The answers within the first `count` steps. From `after_step`, `rows` picks some while the others go on."""
    prompt, body, last, states = recorder.prompt, recorder.body, recorder.last, recorder.prompt_states
    entropy, logprob, _ = zip(*recorder.stats, strict=True)
    steps = [torch.stack(x[:count], dim=1) for x in (recorder.tokens, recorder.alive, recorder.ended, entropy, logprob)]
    if rows is not None and list(rows) != list(range(len(prompt.ids))):
        index = torch.tensor(rows, device=prompt.ids.device)
        prompt, body, last, steps = (
            prompt.select(index),
            body.select(index),
            last.select(index),
            [x[index] for x in steps],
        )
        states = None if states is None else states[index]
    tokens, alive, ended, *stats = steps
    lengths = alive.sum(1)
    passes = _passes(recorder.anatomy, prompt, tokens.where(alive, 0), lengths)
    truncated = (~(ended & alive).any(1)).tolist()
    return Trace(passes, recorder.spec, stats[0], stats[1], truncated, states, body, last, lengths >= recorder.forwards)
