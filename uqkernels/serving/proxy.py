"""Chat completions from an upstream engine, scored by our copy of the model.

Our prefill runs while the upstream generates, so that only the passes over the answer are left when it ends.
"""

import asyncio
import collections
import contextlib
import json
from collections.abc import AsyncIterator, Iterator
from typing import Any

import httpx
from fastapi.responses import JSONResponse, Response

from uqkernels.errors import UnsupportedError
from uqkernels.serving.completions import event_stream
from uqkernels.serving.gate import Exchange
from uqkernels.serving.intake import Conversation
from uqkernels.serving.protocol import ApiError, ChatRequest
from uqkernels.serving.scoring import Unscored
from uqkernels.serving.service import Service
from uqkernels.serving.uncertainty import Uncertainty, Wanted, with_score

# With these the upstream builds another prompt than ours.
_CHANGE_THE_PROMPT = {
    "tools", "functions", "documents", "chat_template", "chat_template_kwargs", "mm_processor_kwargs",
    "continue_final_message", "add_generation_prompt", "truncate_prompt_tokens", "reasoning_effort",
}  # fmt: skip
# Parts of a reply that the upstream takes out of its text. Without them, the text cannot be scored as generated.
_OUTSIDE_THE_TEXT = ("reasoning", "reasoning_content", "tool_calls")


@contextlib.contextmanager
def _upstream_errors() -> Iterator[None]:
    try:
        yield
    except httpx.TimeoutException:
        raise ApiError(504, "the upstream timed out", code="upstream_timeout") from None
    except httpx.HTTPError as error:
        raise ApiError(502, f"the upstream failed: {type(error).__name__}", code="upstream_error") from None
    except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError, AttributeError):
        raise ApiError(502, "the upstream's reply is not a chat completion", code="upstream_error") from None


def _relay(reply: httpx.Response) -> Response:
    headers = {name: reply.headers[name] for name in ("content-type", "retry-after") if name in reply.headers}
    return Response(reply.content, reply.status_code, headers)


class _Scorer:
    """Scores one request's answers. It starts the prefill when it is made."""

    def __init__(self, service: Service, request: ChatRequest, wanted: Wanted, conversation: Conversation) -> None:
        self._service, self._request, self.wanted, self._conversation = service, request, wanted, conversation
        self._prefill = asyncio.create_task(self._run_prefill())

    def cancel(self) -> None:
        self._prefill.cancel()

    async def _run_prefill(self) -> Any:
        """Returns the recorded prompt, or the exception that says why it could not be recorded."""
        if changed := sorted(_CHANGE_THE_PROMPT.intersection(self._request.unhonoured())):
            return UnsupportedError(f"{changed[0]} changes the upstream's prompt in a way that we cannot follow")
        try:
            return await self._service.worker.call(
                lambda: self._service.scoring.prefill(self._conversation, self.wanted)
            )
        except Exception as error:
            return error

    async def __call__(self, message: dict[str, Any], finish_reason: str | None, usage: Any) -> Uncertainty:
        service, conversation = self._service, self._conversation
        try:
            if outside := [name for name in _OUTSIDE_THE_TEXT if message.get(name)]:
                raise UnsupportedError(f"the upstream moved part of its answer into {outside[0]}")
            # "stop" does not tell an end token from a stop string.
            ended = finish_reason == "stop" and not self._request.stop
            content = message.get("content") or ""
            ids = await service.intake.reply_ids(conversation, content, ended)
            if isinstance(recorder := await self._prefill, Exception):
                raise recorder
            asked = self._request.max_completion_tokens or self._request.max_tokens
            unscored = Unscored(conversation, self.wanted, ids, content, ended, self._request.seed or 0, asked)
            found = await service.worker.call(lambda: service.scoring.given(recorder, unscored))
        except Exception as error:
            found = service.scoring.failed(error, self.wanted)
        theirs = (usage or {}).get("prompt_tokens")
        if theirs and theirs != conversation.length:
            found["warning"] = (
                f"the upstream counted {theirs} prompt tokens and we counted {conversation.length}: "
                "it saw another prompt or image resolution, so this score describes another input"
            )
        return found


class Proxy:
    def __init__(self, service: Service) -> None:
        settings, self._service = service.settings, service
        assert settings.upstream is not None
        self.client = httpx.AsyncClient(
            base_url=settings.upstream.rstrip("/").removesuffix("/v1") + "/v1",
            headers={"Authorization": f"Bearer {settings.upstream_key}"} if settings.upstream_key else None,
            timeout=settings.limits.upstream_timeout,
            limits=httpx.Limits(max_connections=None),  # the gate bounds them
        )

    async def models(self) -> Response:
        with _upstream_errors():
            return _relay(await self.client.get("models"))

    async def complete(self, request: ChatRequest, exchange: Exchange) -> Response:
        # Even for a request that wants no score: the limits and the listed hosts protect the upstream too.
        conversation = await self._service.read(request.messages)
        body, scorer = self._forwarded(request, exchange), None
        if request.uncertainty is not None:
            scorer = _Scorer(self._service, request, request.uncertainty, conversation)
            exchange.cleanup.callback(scorer.cancel)
        exchange.cleanup.enter_context(timer := contextlib.ExitStack())
        timer.enter_context(self._service.metrics.seconds.labels("upstream").time())
        with _upstream_errors():
            reply = await exchange.cleanup.enter_async_context(
                self.client.stream("POST", "chat/completions", json=body)
            )
            if reply.is_success and request.stream:
                return event_stream(self._chunks(reply, request, scorer, timer))
            await reply.aread()
            timer.close()
            if not reply.is_success or scorer is None:
                return _relay(reply)
            completion = reply.json()
            for choice in completion["choices"]:
                found = await scorer(choice["message"], choice.get("finish_reason"), completion.get("usage"))
                choice.update(with_score(choice, found))
            return JSONResponse(completion)

    def _forwarded(self, request: ChatRequest, exchange: Exchange) -> dict[str, Any]:
        body = json.loads(exchange.body)
        for part in (body, *body["messages"]):
            part.pop("uncertainty", None)
        if self._service.instruction:
            body["messages"][-1]["content"] = [part.model_dump() for part in request.messages[-1].content]
        if (system := self._service.loaded.system) and request.messages[0].role not in ("system", "developer"):
            body["messages"].insert(0, {"role": "system", "content": system})
        if request.stream:
            body["stream_options"] = {"include_usage": True}
        return body

    async def _chunks(
        self, reply: httpx.Response, request: ChatRequest, scorer: _Scorer | None, timer: contextlib.ExitStack
    ) -> AsyncIterator[dict[str, Any]]:
        """Tokens pass at once. Each `finish_reason` waits for the stream's end, where the token counts come."""
        messages: dict[int, dict[str, Any]] = collections.defaultdict(lambda: {"content": ""})
        held: dict[int, list[dict[str, Any]]] = collections.defaultdict(list)
        finished: dict[int, dict[str, Any]] = {}
        usage, hold = None, scorer is not None and scorer.wanted.abstain
        with _upstream_errors():
            async for line in reply.aiter_lines():
                data = line.removeprefix("data:").strip()
                if not line.startswith("data:") or data == "[DONE]":
                    continue
                chunk = json.loads(data)
                if chunk.get("error"):
                    yield chunk
                    return
                usage = chunk.pop("usage", None) or usage
                for choice in chunk.pop("choices", None) or ():
                    index, delta = choice.get("index", 0), choice.get("delta") or {}
                    messages[index]["content"] += delta.get("content") or ""
                    messages[index].update({name: True for name in _OUTSIDE_THE_TEXT if delta.get(name)})
                    if choice.get("finish_reason"):
                        finished[index] = {**chunk, "choices": [{**choice, "delta": {}, "logprobs": None}]}
                    if any(delta.values()) or choice.get("logprobs"):
                        held[index].append({**chunk, "choices": [{**choice, "finish_reason": None}]})
                    while held[index] and not hold:
                        yield held[index].pop(0)
        timer.close()
        if not finished or finished.keys() != messages.keys():
            raise ApiError(502, "the upstream's stream ended before its answer did", code="upstream_error")
        for index, last in finished.items():
            (choice,) = last["choices"]
            found = await scorer(messages[index], choice["finish_reason"], usage) if scorer else None
            choice.update(with_score(choice, found))
            if not (found and found.get("abstained")):
                for earlier in held[index]:
                    yield earlier
            yield last
        if request.stream_options.include_usage and usage:
            yield {**last, "choices": [], "usage": usage}
