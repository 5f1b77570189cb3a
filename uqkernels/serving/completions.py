"""Chat completions from our own copy of the model."""

import json
import random
import time
import uuid
from collections.abc import AsyncIterator
from typing import Any

from fastapi.responses import JSONResponse, Response, StreamingResponse

from uqkernels.serving.batch import Delta, Finish
from uqkernels.serving.decoding import Choice, Sampling
from uqkernels.serving.gate import Exchange
from uqkernels.serving.protocol import ApiError, ChatRequest, report
from uqkernels.serving.service import Service
from uqkernels.serving.uncertainty import with_score
from uqkernels.serving.worker import Generation


def event_stream(chunks: AsyncIterator[dict[str, Any]]) -> StreamingResponse:
    async def lines() -> AsyncIterator[str]:
        try:
            async for chunk in chunks:
                yield f"data: {json.dumps(chunk)}\n\n"
        except Exception as error:  # the HTTP status has already been sent
            yield f"data: {json.dumps(report(error).body())}\n\n"
        yield "data: [DONE]\n\n"

    return StreamingResponse(lines(), media_type="text/event-stream", headers={"Cache-Control": "no-cache"})


def _check(service: Service, request: ChatRequest) -> int | None:
    """Refuses what we cannot honour, and returns the limit on tokens that the request asks for."""
    limits = service.settings.limits
    service.check_model(request.model)
    for name in request.unhonoured():
        raise ApiError(400, f"{name[:200]}: this parameter is not supported", name[:200], "unsupported_parameter")
    if request.top_logprobs and not request.logprobs:
        raise ApiError(400, "top_logprobs needs logprobs to be true", "top_logprobs")
    name = "max_completion_tokens" if request.max_completion_tokens else "max_tokens"
    if (asked := getattr(request, name)) is not None and asked > limits.max_tokens:
        raise ApiError(400, f"{name} is {asked}, and the limit is {limits.max_tokens}", name)
    return asked


def _sampling(service: Service, request: ChatRequest, max_tokens: int) -> Sampling:
    """What the request leaves out comes from the checkpoint's generation settings."""
    own = service.loaded.model.generation_config
    temperature, top_p = (own.temperature or 1.0, own.top_p or 1.0) if own.do_sample else (0.0, 1.0)
    return Sampling(
        max_tokens,
        temperature if request.temperature is None else request.temperature,
        top_p if request.top_p is None else request.top_p,
        tuple(request.stop),
        request.top_logprobs if request.logprobs else None,
    )


class _Reply:
    def __init__(self, job: Generation, request: ChatRequest, model: str) -> None:
        self._job, self._request = job, request
        self._head = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}

    def _usage(self) -> dict[str, int]:
        prompt, completion = self._job.conversation.length, sum(len(choice.ids) for choice in self._job.choices)
        return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}

    async def _updates(self, key: str, hold: bool) -> AsyncIterator[dict[str, Any]]:
        """Entries of `choices`, with their text under `key`. With `hold`, each choice comes once, whole."""
        held: dict[int, list[Delta]] = {choice.index: [] for choice in self._job.choices}
        while held:
            event: Delta | Finish = await self._job.mailbox.receive()
            if isinstance(event, Finish):
                deltas, reason, uncertainty = held.pop(event.choice), event.reason, event.uncertainty
            elif hold:
                held[event.choice].append(event)
                continue
            else:
                deltas, reason, uncertainty = [event], None, None
            message = {"role": "assistant"} if key == "message" else {}
            if deltas or hold:
                message["content"] = "".join(delta.text for delta in deltas)
            shown = self._request.logprobs and "content" in message
            logprobs = {"content": [entry for delta in deltas for entry in delta.logprobs]} if shown else None
            choice = {"index": event.choice, key: message, "logprobs": logprobs, "finish_reason": reason}
            yield with_score(choice, uncertainty)

    async def whole(self) -> dict[str, Any]:
        choices = sorted([x async for x in self._updates("message", hold=True)], key=lambda choice: choice["index"])
        return {**self._head, "object": "chat.completion", "choices": choices, "usage": self._usage()}

    async def chunks(self) -> AsyncIterator[dict[str, Any]]:
        head, wanted, opened = {**self._head, "object": "chat.completion.chunk"}, self._job.wanted, set()
        async for update in self._updates("delta", hold=bool(wanted and wanted.abstain)):
            if update["index"] not in opened:
                opened.add(update["index"])
                update["delta"]["role"] = "assistant"
            yield {**head, "choices": [update]}
        if self._request.stream_options.include_usage:  # only on request: empty choices break many clients
            yield {**head, "choices": [], "usage": self._usage()}


async def complete(service: Service, request: ChatRequest, exchange: Exchange) -> Response:
    asked = _check(service, request)
    conversation = await service.read(request.messages)
    max_tokens = min(asked or service.settings.limits.max_tokens, service.intake.context - conversation.length)
    sampling, seeds = _sampling(service, request, max_tokens), random.Random(request.seed)
    choices = [Choice(index, sampling, seeds.getrandbits(64)) for index in range(request.n)]
    job = Generation(conversation, choices, request.uncertainty)
    exchange.cleanup.callback(service.worker.cancel, job)
    service.worker.submit(job)
    reply = _Reply(job, request, service.name)
    return event_stream(reply.chunks()) if request.stream else JSONResponse(await reply.whole())
