"""Chat completions from an upstream engine, scored by our copy of the model.

Our prefill runs while the upstream generates, so that only the passes over the answer are left when it ends.
"""

import asyncio
import collections
import contextlib
import itertools
import json
from collections.abc import AsyncIterator, Collection, Iterator
from typing import Any

import httpx
from fastapi.responses import JSONResponse, Response

from uqkernels.serving import resizing
from uqkernels.serving.abstaining import Hold, with_score
from uqkernels.serving.gate import Exchange
from uqkernels.serving.intake import Conversation, Prompt, data_url
from uqkernels.serving.messages import TextPart
from uqkernels.serving.options import ScoreOptions
from uqkernels.serving.protocol import ApiError, RelayedRequest, event_stream, parse
from uqkernels.serving.service import Service
from uqkernels.serving.upstream_answers import UpstreamChoice, UpstreamScorer

# Parameters that make a score exact and let us check it, with the fields that each adds to a reply.
_EVIDENCE = {"logprobs": ("logprobs",), "return_token_ids": ("token_ids", "prompt_token_ids")}
_ENDING = ("finish_reason", "stop_reason", "matched_stop")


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


def _prompt_ids(reply: dict[str, Any]) -> Any:
    """vLLM puts them in the reply, and SGLang in its choices."""
    return next(filter(None, (x.get("prompt_token_ids") for x in (reply, *(reply.get("choices") or ())))), None)


def _hide(reply: dict[str, Any], added: Collection[str]) -> None:
    """Takes out of a reply or a chunk what only our `added` parameters put there."""
    names = [name for parameter in added for name in _EVIDENCE[parameter]]
    for part in (reply, *(reply.get("choices") or ())):
        part.update({name: None for name in names if name in part})


async def _chunks_of(reply: httpx.Response) -> AsyncIterator[dict[str, Any]]:
    async for line in reply.aiter_lines():
        if line.startswith("data:") and (data := line.removeprefix("data:").strip()) != "[DONE]":
            yield json.loads(data)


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
        self._refused: set[tuple[str, bool]] = set()  # of `_EVIDENCE`, each with whether it was in a stream
        self._resizing = resizing.ResizingCheck(self._resizes_differently)

    async def models(self) -> Response:
        with _upstream_errors():
            return _relay(await self.client.get("models"))

    async def model(self, name: str) -> Response:
        """It comes from the list, since vLLM has no route for one model."""
        with _upstream_errors():
            if not (reply := await self.client.get("models")).is_success:
                return _relay(reply)
            for model in reply.json()["data"]:
                if model["id"] == name:
                    return JSONResponse(model)
        raise ApiError(404, "the upstream has no such model", "model", "model_not_found")

    async def complete(self, request: RelayedRequest, exchange: Exchange) -> Response:
        service, scorer = self._service, None
        arguments = {**({"tools": tools} if (tools := request.body.get("tools")) else {}), **request.template_args()}
        # Even for a request that wants no score: the limits and the listed hosts protect the upstream too.
        conversation = await service.read(Prompt(request.messages, arguments, request.uncertainty, for_upstream=True))
        if request.uncertainty is not None:
            scorer = UpstreamScorer(service, request, request.uncertainty, conversation, self._resizing)
            exchange.cleanup.callback(scorer.cancel)
        warnings = {"warnings": conversation.warnings} if conversation.warnings else {}
        exchange.cleanup.enter_context(timer := contextlib.ExitStack())
        timer.enter_context(service.metrics.seconds.labels("upstream").time())
        with _upstream_errors():
            reply, added = await self._send(self._forwarded(request, conversation), scorer is not None)
            exchange.cleanup.push_async_callback(reply.aclose)
            if reply.is_success and request.stream:
                return event_stream(_Stream(request, scorer, added, warnings).chunks(reply, timer))
            await reply.aread()
            timer.close()
            if not reply.is_success or not (scorer or warnings):
                return _relay(reply)
            completion = reply.json()
            prompt_ids, scores = _prompt_ids(completion), []
            for choice in completion["choices"]:
                (upstream := UpstreamChoice()).add({**choice, "message": choice["message"]})
                scores.append(await scorer(upstream, completion.get("usage"), prompt_ids) if scorer else None)
            _hide(completion, added)
            choices = list(map(with_score, completion["choices"], scores))
            return JSONResponse({**completion, "choices": choices, **warnings})

    async def _resizes_differently(self, model: str | None) -> bool:
        """False too if the upstream makes other tokens of the test picture, which each request shows for itself."""
        service, upstream, wanted, limits = (
            self._service,
            UpstreamChoice(),
            ScoreOptions(tokens=True),
            self._service.settings.limits,
        )
        options = {"model": model, "temperature": 0, "max_tokens": min(resizing.ANSWER_TOKENS, limits.max_tokens)}
        if service.sampling_defaults.get("repetition_penalty", 1) != 1:  # it would change the log-probabilities
            options["repetition_penalty"] = 1
        scores: list[dict[str, Any]] = []
        for picture in await asyncio.to_thread(resizing.pictures):
            image = {"type": "image_url", "image_url": {"url": await asyncio.to_thread(data_url, picture)}}
            messages = [{"role": "user", "content": [image, {"type": "text", "text": resizing.QUESTION}]}]
            request = parse(RelayedRequest, json.dumps({**options, "messages": messages}).encode(), limits)
            conversation = await service.read(Prompt(request.messages, {}, wanted, for_upstream=True))
            if not scores:
                reply, _ = await self._send(self._forwarded(request, conversation), scored=True)
                completion = json.loads(await reply.aread())
                upstream.add(completion["choices"][0])
                if (completion.get("usage") or {}).get("prompt_tokens") not in (None, conversation.length):
                    return False
            scorer = UpstreamScorer(service, request, wanted, conversation)
            scores.append(await scorer(upstream, None, None))
        ours, again = (score["token_logprob"] for score in scores)
        gaps = await service.worker.call(lambda: scorer.gaps(upstream, scores[0]["token_ids"], ours))
        return resizing.differs(gaps, [abs(a - b) for a, b in zip(ours, again, strict=True)])

    async def _send(self, body: dict[str, Any], scored: bool) -> tuple[httpx.Response, list[str]]:
        """The upstream's reply, still unread, and the parameters of `_EVIDENCE` that we added to the request.

        Some engines refuse a parameter that they lack. If the request succeeds without one, it is not sent again.
        """
        stream, asked = bool(body.get("stream")), {*filter(body.get, _EVIDENCE)}
        asked |= {"logprobs"} if body.get("top_logprobs") else set()
        extras = [name for name in _EVIDENCE if scored and name not in asked and (name, stream) not in self._refused]
        added = list(extras)
        while True:
            request = self.client.build_request("POST", "chat/completions", json={**body, **dict.fromkeys(added, True)})
            reply = await self.client.send(request, stream=True)
            if reply.is_success:
                self._refused.update((name, stream) for name in extras if name not in added)
            if not added or reply.status_code not in (400, 422):
                return reply, added
            await reply.aclose()
            added.pop()

    def _forwarded(self, request: RelayedRequest, conversation: Conversation) -> dict[str, Any]:
        """The request as it came, with the server's own prompt settings, and with the images that we score."""
        service, attachments = self._service, itertools.count()
        body = {name: x for name, x in request.body.items() if name != "uncertainty"}
        body["messages"] = []
        for given, message in zip(request.body["messages"], request.messages, strict=True):
            body["messages"].append(sent := {name: x for name, x in given.items() if name != "uncertainty"})
            if isinstance(given.get("content"), str):
                sent["content"] = "".join(part.text for part in message.content if isinstance(part, TextPart))
            elif given.get("content"):
                sent["content"] = []
                for raw, part in zip(given["content"], message.content, strict=True):
                    if isinstance(part, TextPart):  # it may have gained a calibration's instruction
                        sent["content"].append({**raw, "text": part.text})
                    elif part.type != "refusal" and (urls := conversation.stand_ins.get(next(attachments))):
                        sent["content"] += [{"type": "image_url", "image_url": {"url": url}} for url in urls]
                    else:
                        sent["content"].append(raw)
        if (system := service.loaded.system) and request.messages[0].role not in ("system", "developer"):
            body["messages"].insert(0, {"role": "system", "content": system})
        if service.loaded.template_args:
            body["chat_template_kwargs"] = {**service.loaded.template_args, **request.template_args()}
        if (temperature := service.scoring.policy.temperature(body.get("temperature"))) is not None:
            body["temperature"] = temperature
        if request.stream and request.uncertainty is not None:
            body["stream_options"] = {**(body.get("stream_options") or {}), "include_usage": True}
        return body


class _Stream:
    """Passes a stream's tokens on at once. Each `finish_reason` waits for its end, where the token counts come."""

    def __init__(
        self, request: RelayedRequest, scorer: UpstreamScorer | None, added: Collection[str], warnings: dict[str, Any]
    ) -> None:
        self._options, self._scorer, self._added, self._warnings = request.stream_options, scorer, added, warnings
        self._received: dict[int, UpstreamChoice] = collections.defaultdict(UpstreamChoice)
        self._held = Hold[dict[str, Any]](scorer is not None and scorer.wanted.abstain)
        self._endings: dict[int, dict[str, Any]] = {}
        self._counts: dict[str, Any] = {}  # the last chunk that had `usage`
        self._prompt_ids: Any = None

    async def chunks(self, reply: httpx.Response, timer: contextlib.ExitStack) -> AsyncIterator[dict[str, Any]]:
        with _upstream_errors():
            async for chunk in _chunks_of(reply):
                if chunk.get("error"):
                    yield chunk
                    return
                for passed in self._take({**chunk, **self._warnings}):
                    yield passed
                self._warnings = {}
        timer.close()
        if not self._received or not all(upstream.last for upstream in self._received.values()):
            raise ApiError(502, "the upstream's stream ended before its answer did", code="upstream_error")
        if self._scorer is None:
            return
        for index, ending in self._endings.items():
            found = await self._scorer(self._received[index], self._counts.get("usage"), self._prompt_ids)
            for earlier in self._held.release(index, found):
                yield earlier
            yield {**ending, "choices": [with_score(ending["choices"][0], found)]}
        if self._options.include_usage and self._counts:
            yield {**self._counts, "choices": []}

    def _take(self, chunk: dict[str, Any]) -> Iterator[dict[str, Any]]:
        """Notes what `chunk` says, and yields what the client may have of it now."""
        for choice in (choices := chunk.get("choices") or ()):
            self._received[choice.get("index", 0)].add(choice)
        if self._scorer is None:
            yield chunk
            return
        self._prompt_ids = self._prompt_ids or _prompt_ids(chunk)
        _hide(chunk, self._added)
        if chunk.get("usage"):
            self._counts = dict(chunk)
            if not self._options.continuous_usage_stats:
                del chunk["usage"]
        for choice in choices:
            index, is_last = choice.get("index", 0), bool(choice.get("finish_reason"))
            if is_last:
                ending = {
                    "index": index,
                    "delta": {},
                    "logprobs": None,
                    **{x: choice[x] for x in _ENDING if x in choice},
                }
                self._endings[index] = {**chunk, "choices": [ending]}
                choice = {**choice, **{name: None for name in _ENDING if name in choice}}
                others = (x for name, x in choice.items() if name not in ("index", "delta"))
                if not any((*others, *(choice.get("delta") or {}).values())):
                    continue
            yield from self._held.add(index, {**chunk, "choices": [choice]})
