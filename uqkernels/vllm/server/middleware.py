"""Middleware for vLLM's server, which sees to it that no route skips a score without saying so."""

import asyncio
import contextlib
import json
from typing import Any

from starlette.datastructures import MutableHeaders
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from uqkernels.errors import UQKernelsError
from uqkernels.serving.parameters import ParameterError
from uqkernels.serving.protocol import ApiError, read_json, validated
from uqkernels.serving.responses.request import ResponsesRequest
from uqkernels.serving.responses.sending import Translator, refusal
from uqkernels.serving.tool_choice import without_allowed_tools

_CHAT, _RESPONSES = "/v1/chat/completions", "/v1/responses"
_INVOCATIONS = "/invocations"  # SageMaker's route, which is the chat route if the request has messages
# vLLM's other routes that write an answer.
_UNSCORED = (
    "/v1/completions",
    "/v1/chat/completions/batch",
    "/v1/messages",
    "/v1/systemone",
    "/cohere/v2/chat",
    "/inference/v1/generate",
)


class RouteGuard:
    """A Responses request goes to the chat route, which is the scored one, unless it wants no score.

    The other routes refuse a request that asks for a score, and mark the rest with `x-uncertainty: unscored`.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope.get("path", "").removeprefix(scope.get("root_path", ""))
        if scope.get("method") != "POST" or path not in (_CHAT, _RESPONSES, _INVOCATIONS, *_UNSCORED):
            return await self._app(scope, receive, send)
        try:
            body = await Request(scope, receive).body()
            if path != _CHAT or b"allowed_tools" in body:  # so that a usual chat request is parsed only once
                scope, body, send = await asyncio.to_thread(_redirected, path, scope, body, send)
        except ClientDisconnect:
            return None
        except (ApiError, UQKernelsError) as error:
            response = refusal(error) if path == _RESPONSES else ApiError.of(error).response()
            return await response(scope, receive, send)
        waiting: list[Message] = [{"type": "http.request", "body": body}]

        async def body_first() -> Message:
            return waiting.pop() if waiting else await receive()

        return await self._app(scope, body_first, send)


def _redirected(path: str, scope: Scope, body: bytes, send: Send) -> tuple[Scope, bytes, Send]:
    given: Any = None
    with contextlib.suppress(ValueError, RecursionError):
        given = read_json(body) if path == _RESPONSES else json.loads(body)  # ours refuses NaN and deep nesting
    if not isinstance(given, dict):  # vLLM says what is wrong with it
        return scope, body, send
    wanted = given.get("uncertainty")
    unscored = path in _UNSCORED or (path == _INVOCATIONS and "messages" not in given)
    if unscored and wanted is not None and wanted is not False:
        raise ParameterError(f"{path} gives no score: use {_CHAT} or {_RESPONSES}", "uncertainty")
    if unscored or (path == _RESPONSES and wanted is False):
        return scope, body, _marking(send)
    scope = dict(scope)
    if path == _RESPONSES:
        request = validated(ResponsesRequest, given)
        given, send = request.as_chat(), Translator(request, send)
        scope["path"] = scope["path"].removesuffix(_RESPONSES) + _CHAT
        scope["raw_path"] = scope["path"].encode()
    body = json.dumps(without_allowed_tools(given)).encode()
    MutableHeaders(scope=scope)["content-length"] = str(len(body))
    return scope, body, send


def _marking(send: Send) -> Send:
    async def marked(message: Message) -> None:
        if message["type"] == "http.response.start":
            MutableHeaders(scope=message)["x-uncertainty"] = "unscored"
        await send(message)

    return marked
