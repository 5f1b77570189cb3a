"""`uq.observe`, `uq.generate`, `uq.score` and `uq.prepare`."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from uqkernels.errors import InputError
from uqkernels.hf import compiled, trace
from uqkernels.hf.anatomy import examine
from uqkernels.hf.capture import Recorder
from uqkernels.hf.inputs import pad_left
from uqkernels.hf.sums import Watch
from uqkernels.vauq.answer import Answer, score_trace
from uqkernels.vauq.config import VAUQConfig, resolve


class Observation:
    """What `observe` yields."""

    def __init__(self, recorder: Recorder, config: VAUQConfig) -> None:
        self._recorder: Recorder | None = recorder
        self._config = config

    def answers(self, output: Any) -> list[Answer]:
        """Score what `generate` returned, tensor or output object, and release the cache. Call it once."""
        if self._recorder is None:
            raise InputError("this observation is over: answers() works once, and not after a failed block")
        answers = score_trace(trace.trace_generation(self._recorder, output), self._config)
        self._recorder = None
        return answers


@contextlib.contextmanager
def observe(model: Any, config: VAUQConfig | None = None) -> Iterator[Observation]:
    """Watch one `model.generate` call, made in this thread on a batch with no padding on the right.

    with uq.observe(model) as run:
        output = model.generate(**inputs, max_new_tokens=128)
    answers = run.answers(output)
    """
    anatomy = examine(model)
    config, layers = resolve(anatomy, config)
    run = Observation(Recorder(model, anatomy, Watch(layers)), config)
    assert run._recorder is not None
    try:
        with run._recorder.attached():
            yield run
    except BaseException:
        run._recorder = None
        raise


def generate(
    model: Any, inputs: Mapping[str, Any], config: VAUQConfig | None = None, **generate_kwargs: Any
) -> list[Answer]:
    """Generate and score. `inputs` is the processor's output, padded on either side."""
    with observe(model, config) as run:
        output = model.generate(**{**pad_left(inputs), **generate_kwargs})
    return run.answers(output)


def score(
    model: Any,
    inputs: Mapping[str, Any],
    answer_ids: Sequence[Sequence[int]],
    config: VAUQConfig | None = None,
) -> list[Answer]:
    """Score given answers, one list of token ids for each prompt. No end token is added."""
    anatomy = examine(model)
    config, layers = resolve(anatomy, config)
    inputs = pad_left(inputs)
    answers = trace.check_answers(anatomy, answer_ids, len(inputs["input_ids"]))
    return score_trace(
        trace.read_answers(trace.prefill(model, anatomy, inputs, Watch(layers)), answers), config
    )


def prepare(model: Any, config: VAUQConfig | None = None) -> None:
    """Make a model observable once it is compiled. Call it before `torch.compile`.

    It installs one hook, and a pool of fixed buffers that fills at the first observation of each batch
    size. Both are inert outside `observe`. A `config` is checked against the model now, and not remembered.
    """
    resolve(examine(model), config)
    compiled.prepare(model)
