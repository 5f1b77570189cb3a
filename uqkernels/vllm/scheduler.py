"""vLLM's scheduler, with one more kind of step: a side pass for requests that have ended.

A request that wants a score keeps its blocks when it ends, and its last output waits. Its job goes to the scoring
thread, each of whose passes becomes a step of no tokens. When the result is back, the blocks are freed and the output
goes on its way.
"""

from dataclasses import dataclass, field
from typing import Any

import msgspec
import pydantic
import torch
from vllm.multimodal.utils import strip_covered_mm_data
from vllm.tokenizers import cached_tokenizer_from_config
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler as SyncScheduler
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs
from vllm.v1.engine.detokenizer import IncrementalDetokenizer
from vllm.v1.request import RequestStatus

from uqkernels.errors import UnsupportedError
from uqkernels.vllm import versions
from uqkernels.vllm.jobs import Job, Order, Result, reason
from uqkernels.vllm.scoring_thread import ScoringThread
from uqkernels.vllm.settings import KEY, EngineSettings, require_plugins
from uqkernels.vllm.side_pass import SidePass

_ANSWERED = (RequestStatus.FINISHED_STOPPED, RequestStatus.FINISHED_LENGTH_CAPPED, RequestStatus.FINISHED_REPETITION)
_MOST_STEPS_WAITED = 8
_IDLE_SECONDS = 0.005  # the longest that an engine with nothing else to do listens for scoring and not for requests


class ScoreStep(SchedulerOutput):
    """A step of no tokens, which the model runner never sees."""

    side_pass: SidePass


@dataclass
class _Scored:
    """A request that wants a score, from its arrival until the score leaves."""

    request: Any
    order: Order
    text: Any = None  # a detokenizer, for a request with stop strings
    stop: str | None = None
    surplus: int = 0  # the tokens that speculation added after that stop string
    job: Job | None = None
    error: str | None = None
    last_output: Any = field(default=None, repr=False)


def _order_of(request: Any) -> Order | None:
    given = ((request.sampling_params and request.sampling_params.extra_args) or {}).get(KEY)
    try:
        return None if given is None else Order.model_validate(given)
    except pydantic.ValidationError:  # it is none of our front end's, so nobody waits for a score
        return None


def _image_columns(request: Any) -> list[int]:
    columns = []
    for feature in request.mm_features:
        if feature.modality not in ("image", "video"):
            raise UnsupportedError(f"a prompt with {feature.modality} cannot be scored")
        place = feature.mm_position
        own = torch.arange(place.offset, place.offset + place.length)
        columns += (own if place.is_embed is None else own[place.is_embed]).tolist()
    return sorted(columns)


def _split(output: EngineCoreOutput, held: int) -> tuple[EngineCoreOutput | None, EngineCoreOutput]:
    """A request's last output as two: the tokens that can go now, and an ending with the last `held` tokens."""
    ids, logprobs, sent = output.new_token_ids, output.new_logprobs, len(output.new_token_ids) - held
    if not sent or (held and (output.new_sampling_mask is not None or output.routed_experts is not None)):
        return None, output
    now = msgspec.structs.replace(
        output, new_token_ids=ids[:sent], new_logprobs=logprobs and logprobs.slice_request(0, sent),
        finish_reason=None, stop_reason=None, spec_decode_metrics=None,
    )  # fmt: skip
    return now, EngineCoreOutput(
        request_id=output.request_id, new_token_ids=ids[sent:],
        new_logprobs=logprobs.slice_request(sent, held) if logprobs and held else None,
        finish_reason=output.finish_reason, stop_reason=output.stop_reason,
        trace_headers=output.trace_headers, spec_decode_metrics=output.spec_decode_metrics,
    )  # fmt: skip


class _Scoring(SyncScheduler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        versions.check()
        super().__init__(*args, **kwargs)
        require_plugins(self.vllm_config)
        managers = self.kv_cache_manager.coordinator.single_type_managers
        if any(manager.get_num_skipped_tokens(self.max_model_len) for manager in managers):
            raise UnsupportedError(
                "cannot score with a cache that frees the keys outside a sliding window: pass "
                "--disable-hybrid-kv-cache-manager, or a --max-model-len that is no longer than the window"
            )
        self._max_rows = EngineSettings.read(self.vllm_config).rows(self.vllm_config)
        self._tokenizer = cached_tokenizer_from_config(self.vllm_config.model_config)
        self._scored: dict[str, _Scored] = {}
        self._ended: list[str] = []  # those whose last output is being made
        self._jobs: dict[str, Job] = {}  # those that wait for the scoring thread
        self._steps_waited = 0  # by the first of those
        self._thread = ScoringThread(self.vllm_config)

    def add_request(self, request: Any) -> None:
        if request.request_id not in self.requests and (order := _order_of(request)) is not None:
            self._scored[request.request_id] = _Scored(request, order)
        super().add_request(request)

    def _preempt_request(self, request: Any, timestamp: float, drop_stale_output: bool = False) -> None:
        # Otherwise a token that is still in flight could end the request when it has no blocks left to score from.
        super()._preempt_request(request, timestamp, drop_stale_output or request.request_id in self._scored)

    def _update_request_with_output(self, request: Any, *args: Any, **kwargs: Any) -> tuple[list[int], bool]:
        """Also looks for stop strings. The front end, which usually does, would abort the request and its score."""
        ids, stopped = super()._update_request_with_output(request, *args, **kwargs)
        scored = self._scored.get(request.request_id)
        if scored is None or not request.sampling_params.stop or scored.error:
            return ids, stopped
        try:
            scored.text = scored.text or IncrementalDetokenizer.from_new_request(self._tokenizer, request)
            scored.stop = scored.text.update(list(ids), request.status == RequestStatus.FINISHED_STOPPED)
        except Exception as error:
            scored.error = reason(error)
        if scored.stop is None:
            return ids, stopped
        scored.surplus = request.num_output_tokens - scored.text.num_output_tokens()
        if not stopped:  # the front end reads the last token only under this status, and then reports a stop
            request.status = RequestStatus.FINISHED_LENGTH_CAPPED
        return ids, True

    def _free_request(self, request: Any, delay_free_blocks: bool = False) -> Any:
        scored = self._scored.get(request.request_id)
        if scored is not None and request.status not in _ANSWERED:
            del self._scored[request.request_id]
        elif scored is not None:
            self._ended.append(request.request_id)
            try:
                scored.job = None if scored.error else self._job(scored)
            except Exception as error:
                scored.error = reason(error)
            delay_free_blocks |= scored.job is not None
        return super()._free_request(request, delay_free_blocks)

    def _job(self, scored: _Scored) -> Job:
        request, given = scored.request, scored.order.answer
        if request.prompt_embeds is not None or request.resumable:
            raise UnsupportedError("a prompt that is streamed, or given as embeddings, cannot be scored")
        prompt, uses_mrope = request.prompt_token_ids, self.vllm_config.model_config.uses_mrope
        cut_off = scored.stop is not None or request.status != RequestStatus.FINISHED_STOPPED
        job = Job(
            scored.order,
            list(prompt),
            given or list(request.output_token_ids[: request.num_output_tokens - scored.surplus]),
            _image_columns(request),
            self.kv_cache_manager.get_block_ids(request.request_id),
            strip_covered_mm_data(request.mm_features, len(prompt), uses_mrope=True) if uses_mrope else [],
            scored.order.truncated if given else cut_off,
            None if given else scored.stop,
            request.lora_request,
        )
        if request.num_computed_tokens < job.cached:
            raise UnsupportedError("the request ended while it was preempted, so its keys are gone")
        if job.image_end == len(prompt):
            raise UnsupportedError("a prompt that ends in an image token cannot be scored: put text after the image")
        if job.rows > self._max_rows:
            raise UnsupportedError(
                f"the answer and the text after the last image are {job.rows} tokens, and this engine scores at most "
                f"{self._max_rows}: raise its max_rows"
            )
        return job

    def has_requests(self) -> bool:
        return bool(self._jobs or self._thread.jobs) or super().has_requests()

    def _should_score(self) -> bool:
        """Jobs wait a few steps for others to join them, but only while a request that wants a score is running."""
        return bool(self._jobs) and (
            self._steps_waited >= _MOST_STEPS_WAITED
            or sum(job.rows for job in self._jobs.values()) >= self._max_rows
            or not any(request.request_id in self._scored for request in self.running)
        )

    def _patience(self) -> float | None:
        """How many seconds this step may wait for the scoring thread. None is for as long as that takes."""
        # With an external launcher each rank has a scheduler of its own, and their steps must not depend on timing.
        in_step = self.parallel_config.distributed_executor_backend == "external_launcher"
        if in_step or any(job.order.timed for job in self._thread.jobs.values()):
            return None
        return 0 if self.get_num_unfinished_requests() else _IDLE_SECONDS

    def schedule(self, *args: Any, **kwargs: Any) -> SchedulerOutput:
        if not self._thread.jobs and self._should_score():
            self._thread.start(self._jobs)
            self._jobs, self._steps_waited = {}, 0
        if not self._thread.jobs or (side_pass := self._thread.next_pass(self._patience())) is None:
            self._steps_waited += bool(self._jobs)
            return super().schedule(*args, **kwargs)
        step = ScoreStep.make_empty()
        step.side_pass = side_pass
        return step

    def update_from_output(self, scheduler_output: Any, model_runner_output: Any) -> dict[int, EngineCoreOutputs]:
        if isinstance(scheduler_output, ScoreStep):
            self._thread.launched(model_runner_output.outcome)
            return {}
        results = self._thread.take_results()
        for name in results:  # first, so that this step's metrics count the blocks as free
            self._free_blocks(self._scored[name].request)
        batches = super().update_from_output(scheduler_output, model_runner_output)
        if self._ended:
            ended, self._ended = set(self._ended), []
            for batch in batches.values():
                sent = (self._hold(own) if own.request_id in ended else own for own in batch.outputs)
                batch.outputs = [own for own in sent if own is not None]
        for name, result in results.items():
            scored = self._scored[name]
            batch = batches.setdefault(scored.request.client_index, EngineCoreOutputs(outputs=[]))
            batch.outputs.append(self._with_result(scored.last_output, result))
        return batches

    def shutdown(self) -> None:
        self._thread.stop()
        super().shutdown()

    def _hold(self, output: EngineCoreOutput) -> EngineCoreOutput | None:
        """Queues the job of a request that has ended. Returns what can be sent before its score."""
        scored = self._scored[output.request_id]
        if scored.job is None:
            return self._with_result(output, {"error": scored.error})
        # The front end ends a request when it sees a stop string, and leaves a stop token out of the text only if
        # the output that holds it is the last.
        stopped = scored.stop is not None or scored.request.status == RequestStatus.FINISHED_STOPPED
        now, scored.last_output = _split(output, scored.surplus + stopped)
        self._jobs[output.request_id] = scored.job
        return now

    def _with_result(self, output: EngineCoreOutput, result: Result) -> EngineCoreOutput:
        """`kv_transfer_params` is the one field of an output that takes any data. `Inbox` empties it again."""
        output.kv_transfer_params = {KEY: {**result, "ticket": self._scored.pop(output.request_id).order.ticket}}
        return output


class _AsyncScoring(_Scoring, AsyncScheduler):
    pass


class Scheduler:
    """For `--scheduler-cls`. It extends whichever scheduler vLLM would have chosen."""

    def __new__(cls, vllm_config: Any, **options: Any) -> Any:
        kind = _AsyncScoring if vllm_config.scheduler_config.async_scheduling else _Scoring
        return kind(vllm_config=vllm_config, **options)
