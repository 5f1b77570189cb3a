"""Making a `Trace`: from a recorded `generate` call, or by reading given answers after a recorded prefill."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from uqkernels import ops
from uqkernels.errors import InputError
from uqkernels.hf.backend import NAME
from uqkernels.hf.engine.engine import TransformersEngine
from uqkernels.hf.models.anatomy import Anatomy
from uqkernels.hf.models.inputs import pad_left
from uqkernels.hf.observe.capture_spec import AnswerTotals, CaptureSpec
from uqkernels.hf.observe.recorder import Recorder
from uqkernels.hf.observe.trace import Trace
from uqkernels.passes import planning

# What turns `generate` into a bare prefill, whatever the checkpoint's own generation settings are.
_PREFILL_ONLY = {
    "max_new_tokens": 1, "min_new_tokens": 0, "do_sample": False, "num_beams": 1,
    "num_return_sequences": 1, "use_cache": True, "cache_implementation": None, "stop_strings": None,
}  # fmt: skip


@torch.no_grad()
def read_answers(
    recorder: Recorder,
    answers: Sequence[Sequence[int]],
    rows: Sequence[int] | None = None,
    truncated: Sequence[bool | None] | None = None,
) -> Trace:
    """Teacher-force `answers`, each after the recorded prompt in `rows` (by default, one for each)."""
    prompt, spec, rows = recorder.prompt, recorder.spec, list(range(len(answers)) if rows is None else rows)
    engine, layouts = TransformersEngine(recorder.anatomy, prompt), [prompt.layouts[row] for row in rows]
    segments = []
    for layout, ids in zip(layouts, answers, strict=True):
        segment = planning.read(layout, ids)
        own = range(len(segment) - len(ids), len(segment))
        segments.append(replace(segment, mass_rows=[own[:-1], own[-1:]], state_rows=own if spec.detail else ()))
    readings = engine.run(segments, spec.pass_options(recorder.anatomy))

    first = ops.token_stats(recorder.first_logits[rows], prompt.ids.new_tensor([ids[0] for ids in answers]))
    entropy, logprob = (
        torch.cat([getattr(first, name)[:, None], pad_sequence([getattr(x, name) for x in readings], True)], dim=1)
        for name in ("entropy", "logprob")
    )
    return Trace(
        engine, spec, layouts, list(map(list, answers)), entropy, logprob,
        truncated=list(truncated or [None] * len(answers)),
        prompt_states=None if recorder.prompt_states is None else recorder.prompt_states[rows],
        generated=False, altered=recorder.altered,
        _body=AnswerTotals.of(readings, 0, slice(-1), prompt.length),
        _last=AnswerTotals.of(readings, 1, slice(-1, None), prompt.length),
    )  # fmt: skip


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
    if recorder.anatomy.text_config._attn_implementation != NAME:
        raise InputError("the model's attention backend was changed after generate(): call answers() first")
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
    prompt, rows = recorder.prompt, list(range(len(recorder.prompt.ids)) if rows is None else rows)
    index = prompt.ids.new_tensor(rows)
    entropy, logprob, _ = zip(*recorder.stats, strict=True)
    tokens, alive, ended, *stats = (
        torch.stack(x[:count], dim=1)[index]
        for x in (recorder.tokens, recorder.alive, recorder.ended, entropy, logprob)
    )
    steps = torch.stack([tokens, alive, ended & alive], dim=1).tolist()
    token_ids = [ids[: sum(counted)] for ids, counted, _ in steps]
    longest = max(map(len, token_ids))
    return Trace(
        TransformersEngine(recorder.anatomy, prompt), recorder.spec, [prompt.layouts[row] for row in rows],
        token_ids, stats[0][:, :longest], stats[1][:, :longest],
        truncated=[not any(endings) for *_, endings in steps],
        prompt_states=None if recorder.prompt_states is None else recorder.prompt_states[index],
        generated=True, altered=recorder.altered,
        _body=recorder.body.select(index),
        _last=recorder.last.select(index),
        _unfed=[number for number, ids in enumerate(token_ids) if len(ids) >= recorder.forwards],
    )  # fmt: skip
