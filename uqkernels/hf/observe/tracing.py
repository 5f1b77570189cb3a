"""Making a `Trace`: from a recorded `generate` call, or by reading given answers after a recorded prefill."""

import contextlib
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from uqkernels import ops
from uqkernels.engine import planning
from uqkernels.engine.capture_spec import AnswerTotals, CaptureSpec
from uqkernels.engine.trace import PromptTokens, Trace, closing_segments
from uqkernels.engine.transfers import to_device, to_host
from uqkernels.errors import InputError
from uqkernels.hf.backend import NAME
from uqkernels.hf.loop.adopting import adopt
from uqkernels.hf.loop.examining import loop_knows
from uqkernels.hf.loop.towers import tower_in_a_graph
from uqkernels.hf.models.anatomy import CACHE, Anatomy
from uqkernels.hf.models.inputs import for_generation
from uqkernels.hf.observe.prompt import RecordedPrompt
from uqkernels.hf.observe.recorder import Recorder
from uqkernels.hf.passes.engine import TransformersEngine

# What turns `generate` into a bare prefill, whatever the checkpoint's own generation settings are.
_PREFILL_ONLY = {
    "max_new_tokens": 1, "min_new_tokens": 0, "do_sample": False, "num_beams": 1,
    "num_return_sequences": 1, "use_cache": True, "cache_implementation": None, "stop_strings": None,
}  # fmt: skip

_Check = tuple[Tensor, Exception]  # a condition that is still on the device, and what to raise if it is false


@dataclass(frozen=True)
class Prefill:
    """B prompts that the model has read, with all that it takes to read answers after them."""

    engine: TransformersEngine
    spec: CaptureSpec
    first_logits: Tensor | None  # [B, V], for each answer's first token; not needed without a cache
    states: Tensor | None  # [B, P, hidden], after `spec.prompt_layer` layers
    altered: bool  # whether the user's hooks or wrappers changed what the model computed

    @classmethod
    def of(cls, recorder: Recorder) -> "Prefill":
        engine = TransformersEngine(recorder.anatomy, recorder.prompt)
        first_logits = None if recorder.prompt.cache is None else recorder.first_logits
        return cls(engine, recorder.spec, first_logits, recorder.prompt_states, recorder.altered)

    @property
    def prompt(self) -> RecordedPrompt:
        return self.engine.prompt


@torch.no_grad()
def read_answers(
    prefill: Prefill,
    answers: Sequence[Sequence[int]],
    rows: Sequence[int] | None = None,
    truncated: Sequence[bool | None] | None = None,
) -> Trace:
    """Teacher-force `answers`, each after the recorded prompt in `rows` (by default, one for each)."""
    longest = max(map(len, answers))
    prompt = prefill.prompt.reaching(prefill.engine.anatomy, longest)
    spec, rows = prefill.spec, list(range(len(answers)) if rows is None else rows)
    engine, layouts = replace(prefill.engine, prompt=prompt).for_answers(longest), [prompt.layouts[row] for row in rows]
    segments = []
    for layout, ids in zip(layouts, answers, strict=True):
        segment = planning.read(layout, ids)
        own = range(len(segment) - len(ids), len(segment))
        if prompt.cache is None:  # the pass has the prompt's last row too
            segment = replace(segment, predicting=range(own.start - 1, own.stop - 1), targets=ids)
        segments.append(replace(segment, mass_rows=[own[:-1], own[-1:]], state_rows=own if spec.detail else ()))
    readings = engine.run(segments, spec.pass_options(engine.depth))

    index, first_tokens = to_device([rows, [ids[0] for ids in answers]], prompt.ids.device)
    entropy, logprob = (pad_sequence([getattr(x, name) for x in readings], True) for name in ("entropy", "logprob"))
    if prompt.cache is not None:
        assert prefill.first_logits is not None
        first = ops.token_stats(prefill.first_logits[index], first_tokens)
        assert first.logprob is not None
        entropy, logprob = (
            torch.cat([a[:, None], b], 1) for a, b in ((first.entropy, entropy), (first.logprob, logprob))
        )
    return Trace(
        engine, spec, layouts, list(map(list, answers)), entropy, logprob,
        truncated=list(truncated or [None] * len(answers)),
        prompt_states=None if prefill.states is None else prefill.states[index],
        generated=False, control_tolerance=engine.tolerance if prefill.altered else None,
        body=AnswerTotals.of(readings, 0, slice(-1), prompt.length),
        last=AnswerTotals.of(readings, 1, slice(-1, None), prompt.length),
    )  # fmt: skip


def record_prompts(model: Any, anatomy: Anatomy, inputs: Mapping[str, Any], spec: CaptureSpec) -> Prefill:
    """Run the prompts alone, for `read_answers`. `generate` does it, since it knows each model's positions."""
    recorder = Recorder(model, anatomy, spec, prefill_only=True)
    on_the_loop = recorder.is_stock and loop_knows(anatomy)
    with recorder.attached(), tower_in_a_graph(anatomy) if on_the_loop else contextlib.nullcontext():
        model.generate(**{**for_generation(anatomy, inputs), **_PREFILL_ONLY})
    if on_the_loop and recorder.prompt.cache is not None and inputs.get(CACHE) is None:
        recorder.prompt = adopt(anatomy, recorder.prompt)
    return Prefill.of(recorder)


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


def _fetch(checks: Sequence[_Check], *tensors: Tensor) -> list[Tensor]:
    """`tensors` on the host. The same wait settles the `checks`."""
    found = to_host(*tensors, *(passed for passed, _ in checks))
    for passed, (_, error) in zip(found[len(tensors) :], checks, strict=True):
        if not passed:
            raise error
    return found[: len(tensors)]


def _candidates_trace(recorder: Recorder, generated: Tensor) -> Trace:
    """After beam search or assisted decoding, only the prompt's part of the cache belongs to the returned answers."""
    each = len(generated) * recorder.beams // len(recorder.prompt.ids)
    answers, truncated = [], []
    for row, padded in enumerate(generated.tolist()):
        prefixes = ((row // each, tuple(padded[:count])) for count in range(1, len(padded) + 1))
        found = next((key for key in prefixes if key in recorder.finished), None)
        if found is None:
            raise _not_ours()
        answers.append(found[1])
        truncated.append(not recorder.finished[found])
    rows = [row // each * recorder.beams for row in range(len(answers))]
    return read_answers(Prefill.of(recorder), answers, rows, truncated)


@torch.no_grad()
def trace_generation(recorder: Recorder, output: Any, exact: bool | None = None) -> Trace:
    """For the output, tensor or object, of the `generate` call that `recorder` watched.

    `exact` is as for `trace_steps`.
    """
    if not hasattr(recorder, "steps"):
        raise InputError("no generate() call was observed: make it inside the block, in the thread that entered it")
    sequences = getattr(output, "sequences", output)
    if not isinstance(sequences, Tensor) or sequences.dim() != 2:
        raise InputError("answers() takes what generate() returned")
    prompt, prompts = recorder.prompt, recorder.opening[:: recorder.beams]
    sequences = sequences.to(prompts.device)
    generated = sequences[:, prompts.shape[1] :]
    count, each = generated.shape[1], len(sequences) // len(prompts)
    if count == 0 or each == 0 or len(sequences) % len(prompts):
        raise _not_ours()
    checks: list[_Check] = [
        ((sequences[:, : prompts.shape[1]] == prompts.repeat_interleave(each, 0)).all(), _not_ours())
    ]
    # transformers may run one step too many and undo it, in the cache or only in the tokens.
    fed = recorder.forwards - 1
    if recorder.guard is not None and prompt.cache is not None:
        checks.append(recorder.guard.check({prompt.length + fed, prompt.length + count - 1}))
    if recorder.anatomy.text_config._attn_implementation != NAME:
        raise InputError("the model's attention backend was changed after generate(): call answers() first")
    if recorder.adapters != recorder.anatomy.adapters():
        raise recorder.anatomy.refuse(
            "adapters that changed after generate(), as they do with adapter_names: use set_adapter, one batch each"
        )
    if recorder.has_candidates:
        return _candidates_trace(recorder, *_fetch(checks, generated))

    if len(recorder.steps) < count or each != 1:
        raise _not_ours()
    steps = recorder.steps.read()
    checks.append(((steps.tokens[:, :count] == generated).all() & ~steps.alive[:, count:].any(), _not_ours()))
    return trace_steps(recorder, count, exact=exact, checks=checks)


@torch.no_grad()
def trace_steps(
    recorder: Recorder,
    count: int,
    rows: Sequence[int] | None = None,
    exact: bool | None = None,
    checks: Sequence[_Check] = (),
) -> Trace:
    """The answers within the first `count` steps. From `after_step`, `rows` picks some while the others go on.

    It waits for the device once, to get the tokens. If it is told whether the replay will be `exact`, the same wait
    also brings the attention that picks the core.
    """
    prompt, spec, steps = recorder.prompt, recorder.spec, recorder.steps.read()
    engine = TransformersEngine(recorder.anatomy, prompt)
    index = slice(None) if rows is None else to_device(list(rows), prompt.ids.device)
    layouts = prompt.layouts if rows is None else [prompt.layouts[row] for row in rows]
    tokens, alive, ended, entropy, logprob = (x[index, :count] for x in steps[:5])
    if prompt.cache is None:
        tokens, alive, ended = _fetch(checks, tokens, alive, ended & alive)
        answers = [ids[counted].tolist() for ids, counted in zip(tokens, alive, strict=True)]
        return read_answers(Prefill.of(recorder), answers, rows, (~ended.any(1)).tolist())
    body, last, unfed = steps.body.select(index), steps.last.select(index), count >= recorder.forwards
    # The host does not yet know which answers reach the last step, so each gets a row. On a CPU that would cost more
    # than asking, and a recurrent model would need a pass for each.
    ahead = exact is not None and not tokens.is_cpu and not recorder.anatomy.recurrent
    if ahead and unfed and (exact or count == 1):
        segments = closing_segments(spec, layouts, [[0] * count] * len(layouts))  # only the lengths matter
        readings = engine.feed(tokens[:, -1], segments, spec.pass_options(engine.depth))
        closing = AnswerTotals.of(readings, 0, slice(1), prompt.length)
        last, unfed = last.plus(closing, alive[:, -1]), False
    wanted = [tokens, alive, ended & alive, *(x[index] for x in (prompt.ids, prompt.present, prompt.is_image))]
    ahead = ahead and not spec.detail  # That mass is megabytes.
    fetched = _fetch(checks, *wanted, *((body.mass, last.mass) if ahead else ()))

    token_ids = [ids[: sum(counted)] for ids, counted in zip(fetched[0].tolist(), fetched[1].tolist(), strict=True)]
    longest = max(map(len, token_ids))
    trace = Trace(
        engine.for_answers(longest), spec, layouts, token_ids, entropy[:, :longest], logprob[:, :longest],
        truncated=[not ending for ending in fetched[2].any(1).tolist()],
        prompt_states=None if recorder.prompt_states is None else recorder.prompt_states[index],
        generated=True, control_tolerance=engine.tolerance if recorder.altered else None, body=body, last=last,
        unfed=[number for number, ids in enumerate(token_ids) if unfed and len(ids) >= recorder.forwards],
        host_totals=(AnswerTotals(fetched[6]), AnswerTotals(fetched[7])) if ahead else None,
    )  # fmt: skip
    trace.host_prompt = PromptTokens(*fetched[3:6])
    return trace
