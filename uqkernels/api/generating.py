"""`uq.observe`, `uq.generate`, `uq.score` and `uq.prepare`."""

import contextlib
import functools
import os
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from uqkernels.errors import InputError
from uqkernels.hf import patching
from uqkernels.hf.loop.generating import generate_trace
from uqkernels.hf.models.anatomy import Anatomy, examine
from uqkernels.hf.models.inputs import batch_size, for_generation
from uqkernels.hf.models.loading import LoadedModel
from uqkernels.hf.models.photos import as_the_processor_saw
from uqkernels.hf.observe import compiled, tracing
from uqkernels.hf.observe.recorder import Recorder
from uqkernels.scoring.answer import Answer
from uqkernels.scoring.calibration import Calibration, as_calibration
from uqkernels.scoring.config import VAUQConfig, resolve
from uqkernels.scoring.plan import ScoringPlan
from uqkernels.scoring.second_look import look_again, require_second_look

if TYPE_CHECKING:
    from uqkernels.scoring.fields.shape import Shape

_Calibration = Calibration | str | os.PathLike[str] | None


def _plan(
    anatomy: Anatomy, config: VAUQConfig | None, calibration: _Calibration, processor: Any, claims: bool
) -> ScoringPlan:
    return ScoringPlan.make(
        anatomy, config, None if calibration is None else as_calibration(calibration), processor, claims
    )


def _pipeline_frames() -> int:
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
    return sum(name.startswith("transformers.pipelines.") for name in modules)


def _count_records(output: Any) -> int | None:
    """How many answers a pipeline's result holds, or None if `output` is no such thing."""
    if not isinstance(output, list):
        return 1 if isinstance(output, dict) and output.keys() & {"generated_text", "generated_token_ids"} else None
    counts = list(map(_count_records, output))
    return None if None in counts else sum(filter(None, counts))


class Observation:
    """What `observe` yields."""

    def __init__(self, model: Any, anatomy: Anatomy, plan: ScoringPlan) -> None:
        self._model, self._anatomy, self._plan = model, anatomy, plan
        self._exact = plan.config.replay == "exact"
        self._recorder: Recorder | None = self._new_recorder()
        self._attachment = contextlib.ExitStack()
        self._from_pipeline: list[Answer] = []
        self._outer_frames = _pipeline_frames()  # the block itself may be inside a pipeline of the user's

    def _new_recorder(self) -> Recorder:
        exact = self._exact and bool(self._plan.config.mask_ratio)
        return Recorder(self._model, self._anatomy, self._plan.spec, exact=exact)

    def _score(self, recorder: Recorder, output: Any) -> list[Answer]:
        return self._plan.score(tracing.trace_generation(recorder, output, self._exact), own_words=True)

    def _on_generate(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A pipeline calls `generate` once for each batch and keeps the tokens, so each call is scored as it ends."""
        if self._recorder is None or self._recorder.started or _pipeline_frames() <= self._outer_frames:
            if self._from_pipeline:
                raise InputError("an observe block watches one generate() call or a pipeline: open a new block")
            return original(*args, **kwargs)
        self._attachment.close()
        with (recorder := self._new_recorder()).attached():
            output = original(*args, **kwargs)
        self._from_pipeline += self._score(recorder, output)
        return output

    def answers(self, output: Any) -> list[Answer]:
        """Score what `generate` or a pipeline returned, and release the cache. Call it once."""
        if self._recorder is None:
            raise InputError("this observation is over: answers() works once, and not after a failed block")
        answers = self._from_pipeline or self._score(self._recorder, output)
        if self._from_pipeline and _count_records(output) != len(self._from_pipeline):
            raise InputError(f"answers() takes all that the pipeline returned in this block: {len(answers)} results")
        self._recorder = None
        return answers


@contextlib.contextmanager
def observe(
    model: Any,
    config: VAUQConfig | None = None,
    *,
    calibration: _Calibration = None,
    processor: Any = None,
    claims: bool = False,
) -> Iterator[Observation]:
    """Watch one `model.generate` call, made in this thread on a batch with no padding on the right.

    with uq.observe(model) as run:
        output = model.generate(**inputs, max_new_tokens=128)
    answers = run.answers(output)

    Args:
        model: the model, or an "image-text-to-text" pipeline. Around a pipeline, `answers` takes what that returned.
        calibration: a `Calibration` or its file's path. Each answer gets a `risk`, under the fitted settings.
        processor: the model's processor. Each answer gets its `text`.
        claims: also find each answer's claims, and give each a `doubt`. This needs `processor`.
    """
    if any(kind.__module__ == "transformers.pipelines.base" for kind in type(model).__mro__):
        model, processor = model.model, processor or model.processor or model.tokenizer
    anatomy = examine(model)
    run = Observation(model, anatomy, _plan(anatomy, config, calibration, processor, claims))
    assert run._recorder is not None
    try:
        with run._attachment, patching.override(anatomy.model, "generate", run._on_generate):
            run._attachment.enter_context(run._recorder.attached())
            yield run
    except BaseException:
        run._recorder = None
        raise


def generate(
    model: Any,
    inputs: Mapping[str, Any],
    config: VAUQConfig | None = None,
    *,
    calibration: _Calibration = None,
    processor: Any = None,
    claims: bool = False,
    fields: Sequence[str] | None = None,
    schema: Mapping[str, Any] | None = None,
    second_look: bool = False,
    images: Sequence[Any] | None = None,
    **generate_kwargs: Any,
) -> list[Answer]:
    """Generate and score. `inputs` is the processor's output, padded on either side. The rest is as for `observe`.

    The answers are those of `model.generate(**inputs, **generate_kwargs)`. They are written on our own decode loop
    wherever that knows the model and the options.

    Args:
        fields: names. The answer is then a JSON object with a string for each, and `Answer.fields` has their doubts.
            This needs `processor`, and implies `claims`. `uq.fields_question` words the question for the prompt.
        schema: the same for any JSON Schema, in place of `fields`.
        second_look: test each borderline object or field again, on an enlarged crop. This implies `claims`.
        images: for `second_look`, each prompt's image or list of images, as `uq.heatmap` takes them.
    """
    shape = None
    if fields is not None or schema is not None:
        # Imported here, so that `make gpu-check` can score on a machine that has no llguidance.
        from uqkernels.scoring.fields.constraint import generate_options
        from uqkernels.scoring.fields.shape import Shape

        if not hasattr(getattr(processor, "tokenizer", processor), "decode"):
            raise InputError("fields= and schema= need processor=, the model's processor")
        shape = Shape.of(fields, schema)
        claims, generate_kwargs = True, generate_options(model, processor, shape, generate_kwargs)
    again = _second_look(model, inputs, calibration, processor, images) if second_look else list
    finish = start_scoring(model, inputs, config, calibration, processor, claims or second_look, generate_kwargs)
    return again([doubting_missing_fields(answer, shape) for answer in finish()])


def _second_look(
    model: Any, inputs: Mapping[str, Any], calibration: _Calibration, processor: Any, images: Sequence[Any] | None
) -> Callable[[list[Answer]], list[Answer]]:
    """Refuses now what it cannot do, and returns the function that takes the second look."""
    if processor is None or not isinstance(images, list | tuple) or len(images) != batch_size(inputs):
        raise InputError("second_look=True needs processor=, and images=: a list with each prompt's image or images")
    loaded, photos = LoadedModel(model, processor, "native"), [as_the_processor_saw(processor, own) for own in images]
    require_second_look(loaded, None if calibration is None else as_calibration(calibration))
    return lambda found: [look_again(loaded, photos[i * len(photos) // len(found)], x) for i, x in enumerate(found)]


def start_scoring(
    model: Any,
    inputs: Mapping[str, Any],
    config: VAUQConfig | None,
    calibration: _Calibration,
    processor: Any,
    claims: bool,
    generate_kwargs: Mapping[str, Any],
) -> Callable[[], list[Answer]]:
    """Generates, and returns the function that scores, so that the two can be timed apart."""
    anatomy = examine(model)
    plan = _plan(anatomy, config, calibration, processor, claims)
    exact, masks = plan.config.replay == "exact", bool(plan.config.mask_ratio)
    arguments = {**for_generation(anatomy, inputs), **generate_kwargs}
    return functools.partial(
        plan.score, generate_trace(model, anatomy, plan.spec, exact, masks, **arguments), own_words=True
    )


def doubting_missing_fields(answer: Answer, shape: "Shape | None") -> Answer:
    """An answer that lacks a required field, as a cut-off one may, has a doubt of 1."""
    return replace(answer, doubt=1.0) if shape is not None and shape.missing(answer.fields) else answer


def score(
    model: Any,
    inputs: Mapping[str, Any],
    answer_ids: Sequence[Sequence[int]],
    config: VAUQConfig | None = None,
    *,
    calibration: _Calibration = None,
    processor: Any = None,
    claims: bool = False,
    second_look: bool = False,
    images: Sequence[Any] | None = None,
) -> list[Answer]:
    """Score given answers, one list of token ids for each prompt. No end token is added."""
    anatomy = examine(model)
    again = _second_look(model, inputs, calibration, processor, images) if second_look else list
    plan = _plan(anatomy, config, calibration, processor, claims or second_look)
    inputs = for_generation(anatomy, inputs)
    answers = tracing.check_answers(anatomy, answer_ids, batch_size(inputs))
    return again(plan.score(tracing.read_answers(tracing.record_prompts(model, anatomy, inputs, plan.spec), answers)))


def prepare(model: Any, config: VAUQConfig | None = None) -> None:
    """Make a model observable once it is compiled. Call it before `torch.compile`. `generate` needs neither.

    It installs one hook, and a pool of fixed buffers that fills at the first observation of each batch
    size. Both are inert outside `observe`. A `config` is checked against the model now, and not remembered.
    """
    resolve(examine(model), config)
    compiled.prepare(model)
