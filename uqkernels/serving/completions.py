"""Chat completions from our own copy of the model."""

import random
import time
import uuid
from collections.abc import AsyncIterator
from typing import Any

from fastapi.responses import JSONResponse, Response

from uqkernels.serving.abstaining import Hold, with_score
from uqkernels.serving.answering import Delta, Finish
from uqkernels.serving.decoding import Choice, Sampling
from uqkernels.serving.gate import Exchange
from uqkernels.serving.intake import Prompt
from uqkernels.serving.messages import TextPart
from uqkernels.serving.protocol import ApiError, ChatRequest, event_stream
from uqkernels.serving.sampling import Penalties
from uqkernels.serving.service import Service
from uqkernels.serving.structured import Structure, Writer
from uqkernels.serving.uncertainty import with_warnings
from uqkernels.serving.worker import Generation
from uqkernels.text.alignment import REASONING

_TOOLS_UNUSED = 'the model was not shown the tools: it calls one only if tool_choice is "required" or names one'


def _check(service: Service, request: ChatRequest) -> None:
    """Refuses what we cannot honour."""
    service.check_model(request.model)
    for name in request.unhonoured():
        raise ApiError(400, f"{name[:200]}: this parameter is not supported", name[:200], "unsupported_parameter")
    if request.top_logprobs and not request.logprobs:
        raise ApiError(400, "top_logprobs needs logprobs to be true", "top_logprobs")
    size = service.loaded.model.config.get_text_config(decoder=True).vocab_size
    if any(int(token) >= size for token in request.logit_bias):
        raise ApiError(400, f"logit_bias has a token id outside the vocabulary of {size}", "logit_bias")


def _prompt(service: Service, request: ChatRequest, structure: Structure | None) -> Prompt:
    """The functions of a forced call go in the chat template's place for tools, or else after the last message."""
    arguments = request.template_args()
    if structure is not None and structure.functions:
        if "tools" in service.loaded.template_variables:
            arguments["tools"] = structure.tools
        else:
            request.messages[-1].content.append(TextPart(type="text", text=f"\n{structure.instruction()}"))
    return Prompt(request.messages, arguments, request.uncertainty)


def _sampling(service: Service, request: ChatRequest, room: int, is_json: bool) -> Sampling:
    """What the request leaves out comes from the checkpoint's generation settings. `room` is the context left."""
    asked = {name: getattr(request, name) for name in ("top_k", "top_p", "min_p", "repetition_penalty")}
    asked["temperature"] = service.scoring.policy.temperature(request.temperature)
    own = service.sampling_defaults | {name: x for name, x in asked.items() if x is not None}
    bias = {int(token): value for token, value in request.logit_bias.items()}
    special = () if request.skip_special_tokens else service.special_tokens
    return Sampling(
        min(request.max_completion_tokens or request.max_tokens or room, service.settings.limits.max_tokens, room),
        own.pop("temperature"),
        penalties=Penalties(own.pop("repetition_penalty"), request.frequency_penalty, request.presence_penalty, bias),
        filters=own,
        stop=tuple(request.stop),
        top_logprobs=request.top_logprobs if request.logprobs else None,
        keep=(*special, REASONING[1]) if is_json else special,  # a `Writer` finds the JSON after that marker
    )


class _Reply:
    def __init__(self, service: Service, request: ChatRequest, job: Generation, structure: Structure | None) -> None:
        self._job, self._request = job, request
        self._head = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": service.name}
        self._writers = [Writer(structure, job.conversation.thinking, request.stream) for _ in job.choices]
        self._about_the_score = [*job.conversation.warnings, *service.scoring.policy.warnings(request.body)]
        tools_unused = request.tools and request.tool_choice == "auto"
        warnings = [*self._about_the_score, *([_TOOLS_UNUSED] if tools_unused else [])]
        self._warnings = {"warnings": warnings} if warnings else {}

    def _usage(self) -> dict[str, Any]:
        prompt, completion = self._job.conversation.length, sum(len(choice.ids) for choice in self._job.choices)
        counts = {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
        return {**counts, "prompt_tokens_details": {"cached_tokens": self._job.cached_tokens}}

    def _entry(self, key: str, index: int, deltas: list[Delta], finish: Finish | None) -> dict[str, Any]:
        """An entry of `choices`, with what `deltas` say under `key`."""
        writer, ended = self._writers[index], finish is not None and self._job.choices[index].ended
        message = writer.add("".join(delta.text for delta in deltas), finish is not None, ended)
        if key == "message":
            message = {"role": "assistant", "content": None if "tool_calls" in message else "", **message}
        elif deltas and not message:
            message = {"content": ""}
        shown = self._request.logprobs and (deltas or key == "message")
        logprobs = {"content": [entry for delta in deltas for entry in delta.logprobs]} if shown else None
        reason = finish and writer.finish_reason(finish.reason, ended)
        found = (
            finish and finish.uncertainty and with_warnings(writer.placed(finish.uncertainty), self._about_the_score)
        )
        return with_score({"index": index, key: message, "logprobs": logprobs, "finish_reason": reason}, found)

    async def _entries(self, key: str, hold: bool) -> AsyncIterator[dict[str, Any]]:
        """The entries as they come. With `hold`, each choice comes once, whole."""
        held, waiting = Hold[Delta](hold), len(self._job.choices)
        while waiting:
            event: Delta | Finish = await self._job.mailbox.receive()
            if isinstance(event, Finish):
                waiting -= 1
                yield self._entry(key, event.choice, held.release(event.choice, event.uncertainty), event)
            elif passing := held.add(event.choice, event):
                yield self._entry(key, event.choice, passing, None)

    async def whole(self) -> dict[str, Any]:
        choices = sorted([x async for x in self._entries("message", hold=True)], key=lambda choice: choice["index"])
        return {**self._head, "object": "chat.completion", "choices": choices, "usage": self._usage(), **self._warnings}

    async def chunks(self) -> AsyncIterator[dict[str, Any]]:
        head, wanted = {**self._head, "object": "chat.completion.chunk"}, self._job.wanted
        options, opened = self._request.stream_options, set[int]()
        async for entry in self._entries("delta", hold=bool(wanted and wanted.abstain)):
            chunk = {**head, "choices": [entry], **({} if opened else self._warnings)}
            if entry["index"] not in opened:
                opened.add(entry["index"])
                entry["delta"]["role"] = "assistant"
            yield {**chunk, "usage": self._usage()} if options.continuous_usage_stats else chunk
        if options.include_usage:  # only on request: empty choices break many clients
            yield {**head, "choices": [], "usage": self._usage()}


async def complete(service: Service, request: ChatRequest, exchange: Exchange) -> Response:
    _check(service, request)
    structure = await service.intake.call(Structure.of, request) if request.may_be_json else None
    conversation = await service.read(_prompt(service, request, structure))
    sampling = _sampling(service, request, service.intake.context - conversation.length, structure is not None)
    seeds, prompt_ids = random.Random(request.seed), conversation.inputs["input_ids"][0]
    choices = [Choice(index, sampling, seeds.getrandbits(64), prompt_ids) for index in range(request.n)]
    shape = structure.shape if structure else None
    job = Generation(conversation, choices, request.uncertainty, shape, size=conversation.size)
    exchange.cleanup.callback(service.worker.cancel, job)
    service.worker.submit(job)
    reply = _Reply(service, request, job, structure)
    return event_stream(reply.chunks()) if request.stream else JSONResponse(await reply.whole())
