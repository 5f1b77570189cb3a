"""Rewrites what the chat route sends, as it is sent, into the reply to a Responses request."""

import json
import re
from collections.abc import Iterator

from starlette.datastructures import MutableHeaders
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from uqkernels.serving.protocol import ApiError
from uqkernels.serving.responses.reply import Reply
from uqkernels.serving.responses.request import RENAMED, Json, ResponsesRequest

# A proxy passes on a reply that wants no score without reading it, so it may have any shape.
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError)
_NESTING = re.compile(r"\.(function|allowed_tools)\b")  # levels that only the chat API has
_NOT_CHAT = ApiError(502, "the upstream's reply is not a chat completion", code="upstream_error")


class Translator:
    """An ASGI `send` for the chat route, in front of the client's own `send`."""

    def __init__(self, request: ResponsesRequest, send: Send) -> None:
        self._reply, self._send, self._unread = Reply(request), send, b""
        self._start: Message = {}
        self._is_stream = False

    async def __call__(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self._start = message
            self._is_stream = MutableHeaders(scope=message).get("content-type", "").startswith("text/event-stream")
            if self._is_stream:
                await self._send(message)
            return
        self._unread += message.get("body", b"")
        more = message.get("more_body", False)
        if self._is_stream:
            *lines, self._unread = self._unread.split(b"\n")
            await self._send({**message, "body": b"".join(map(self._events, lines))})
        elif not more:
            body = self._whole() if self._start["status"] == 200 else _renamed(self._unread)
            headers = MutableHeaders(scope=self._start)
            headers["content-length"] = str(len(body))
            if body is not self._unread:
                headers["content-type"] = "application/json"
            await self._send(self._start)
            await self._send({**message, "body": body})

    def _whole(self) -> bytes:
        try:
            completion = json.loads(self._unread)
            (choice,) = completion["choices"]
            choice["finish_reason"] = choice.get("finish_reason") or "stop"  # unlike a stream, it cannot break off
            for _ in (*self._reply.add(completion), *self._reply.end()):
                pass
        except _MALFORMED:
            self._start["status"] = _NOT_CHAT.status
            return json.dumps(_NOT_CHAT.body()).encode()
        return json.dumps(self._reply.response).encode()

    def _events(self, line: bytes) -> bytes:
        if line.startswith(b":"):  # a comment, which keeps a quiet connection open
            return line + b"\n\n"
        if not line.startswith(b"data:") or self._reply.response["status"] != "in_progress":
            return b""
        events = self._read(line.removeprefix(b"data:").strip())
        return "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events).encode()

    def _read(self, data: bytes) -> Iterator[Json]:
        try:
            if data == b"[DONE]":
                yield from self._reply.end()
            elif error := (chunk := json.loads(data)).get("error"):
                yield self._reply.fail(error if isinstance(error, dict) else {"message": str(error)})
            else:
                yield from self._reply.add(chunk)
        except _MALFORMED:
            yield self._reply.fail(_NOT_CHAT.body()["error"])


def _renamed(body: bytes) -> bytes:
    """An error, with its parameter named as the client knows it. An upstream's may have any other shape."""
    try:
        error = json.loads(body)["error"]
        first = error["param"].partition(".")[0]
        name = _NESTING.sub("", error["param"]) if first in ("tools", "tool_choice") else RENAMED[first]
        message = error["message"].replace(f"{error['param']}:", f"{name}:", 1)
    except _MALFORMED:
        return body
    return json.dumps({"error": {**error, "param": name, "message": message}}).encode()


def refusal(error: Exception) -> Response:
    """The reply to a Responses request that is refused before the chat route answers."""
    plain = ApiError.of(error).response()
    headers = {name: x for name, x in plain.headers.items() if name != "content-length"}
    return Response(_renamed(bytes(plain.body)), plain.status_code, headers)


class Translated(Response):
    """The chat route's response, for a route that called it directly."""

    def __init__(self, request: ResponsesRequest, chat: Response) -> None:
        super().__init__()
        self._request, self._chat = request, chat

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._chat(scope, receive, Translator(self._request, send))
