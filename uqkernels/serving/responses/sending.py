"""Rewrites what the chat route sends, as it is sent, into the reply to a Responses request."""

import json
from collections.abc import Iterable

from starlette.datastructures import MutableHeaders
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from uqkernels.serving.responses.reply import Reply
from uqkernels.serving.responses.request import RENAMED, Json, ResponsesRequest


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
            MutableHeaders(scope=self._start)["content-length"] = str(len(body))
            await self._send(self._start)
            await self._send({**message, "body": body})

    def _whole(self) -> bytes:
        for _ in (*self._reply.add(json.loads(self._unread)), *self._reply.end()):
            pass
        return json.dumps(self._reply.response).encode()

    def _events(self, line: bytes) -> bytes:
        if line.startswith(b":"):  # a comment, which keeps a quiet connection open
            return line + b"\n\n"
        if not line.startswith(b"data:") or self._reply.response["status"] != "in_progress":
            return b""
        events: Iterable[Json]
        if (data := line.removeprefix(b"data:").strip()) == b"[DONE]":
            events = self._reply.end()
        elif error := (chunk := json.loads(data)).get("error"):
            events = [self._reply.fail(error if isinstance(error, dict) else {"message": str(error)})]
        else:
            events = self._reply.add(chunk)
        return "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events).encode()


def _renamed(body: bytes) -> bytes:
    """An error, with its parameter named as the client knows it. An upstream's may have any other shape."""
    try:
        error = json.loads(body)["error"]
        name = RENAMED[error["param"].partition(".")[0]]
        message = error["message"].replace(f"{error['param']}:", f"{name}:", 1)
    except (ValueError, LookupError, TypeError, AttributeError):
        return body
    return json.dumps({"error": {**error, "param": name, "message": message}}).encode()


class Translated(Response):
    """The chat route's response, for a route that called it directly."""

    def __init__(self, request: ResponsesRequest, chat: Response) -> None:
        super().__init__()
        self._request, self._chat = request, chat

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._chat(scope, receive, Translator(self._request, send))
