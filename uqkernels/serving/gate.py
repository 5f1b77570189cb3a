"""Middleware for the /v1 routes. It checks the key and the limits, and ends a request that must not go on.

That is one whose client has left or stopped reading, or one that is still running when a shutdown's time is up.
"""

import asyncio
import contextlib
import hmac
import re
import uuid
from collections.abc import AsyncIterator, Callable
from typing import NamedTuple

from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from uqkernels.serving.metrics import Metrics
from uqkernels.serving.protocol import ApiError, event, report
from uqkernels.serving.settings import Settings

EXCHANGE = "uqkernels.exchange"
_CLIENT_LEFT = 499
_REQUEST_ID = re.compile(r"[ -~]{1,512}")


class Exchange(NamedTuple):
    """A route finds this in its scope. `cleanup` runs when the response ends or the client leaves."""

    body: bytes
    cleanup: contextlib.AsyncExitStack


class Drain:
    """The deadline that all requests get once the server starts to shut down."""

    def __init__(self) -> None:
        self._when: float | None = None
        self._running: set[asyncio.Timeout] = set()

    @property
    def started(self) -> bool:
        return self._when is not None

    def start(self, seconds: float) -> None:
        self._when = asyncio.get_running_loop().time() + seconds
        for timeout in self._running:
            timeout.reschedule(self._when)

    @contextlib.asynccontextmanager
    async def deadline(self) -> AsyncIterator[None]:
        timeout = asyncio.timeout_at(self._when)
        try:
            async with timeout:
                self._running.add(timeout)
                yield
        except TimeoutError:
            if not timeout.expired():
                raise
            raise ApiError(503, "the server shut down before this request was answered", code="shutting_down") from None
        finally:
            self._running.discard(timeout)


class _Sender:
    """Sends one response, and notes how far it got. A client that takes nothing for `seconds` counts as gone."""

    def __init__(self, send: Send, seconds: int, request_id: str) -> None:
        self._send, self._seconds, self._request_id = send, seconds, request_id
        self.status: int | None = None
        self.is_stream = self.ended = self.stalled = False

    async def __call__(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            MutableHeaders(scope=message)["x-request-id"] = self._request_id
        try:
            async with asyncio.timeout(self._seconds):
                await self._send(message)
        except TimeoutError:
            self.stalled = True
            raise ClientDisconnect from None
        if message["type"] == "http.response.start":
            self.status = message["status"]
            self.is_stream = Headers(raw=message["headers"]).get("content-type", "").startswith("text/event-stream")
        self.ended = message["type"] == "http.response.body" and not message.get("more_body")

    async def fail(self, error: ApiError, scope: Scope, receive: Receive) -> None:
        """Tells the client of `error`: as the response, or as the last event of a stream that has begun."""
        with contextlib.suppress(ClientDisconnect):
            if self.status is None:
                await error.response()(scope, receive, self)
            elif self.is_stream and not self.ended:
                self.status = error.status
                await self({"type": "http.response.body", "body": event(error.body()) + event(None)})


class Gate:
    def __init__(
        self, app: ASGIApp, settings: Settings, metrics: Metrics, is_ready: Callable[[], bool], drain: Drain
    ) -> None:
        self._app, self._key, self._limits = app, settings.api_key, settings.limits
        self._metrics, self._is_ready, self._drain, self._held = metrics, is_ready, drain, 0
        metrics.held.set_function(lambda: self._held)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or not scope["path"].removeprefix(scope.get("root_path", "")).startswith("/v1"):
            return await self._app(scope, receive, send)
        given_id = Headers(scope=scope).get("x-request-id", "")
        request_id = given_id if _REQUEST_ID.fullmatch(given_id) else uuid.uuid4().hex
        sender = _Sender(send, self._limits.write_timeout, request_id)
        try:
            self._admit(Headers(scope=scope))
            async with contextlib.AsyncExitStack() as cleanup, self._drain.deadline():
                self._held += 1
                cleanup.callback(self._release)
                cleanup.enter_context(self._metrics.seconds.labels("request").time())
                scope[EXCHANGE] = Exchange(await self._body(Request(scope, receive)), cleanup)
                await self._until_client_leaves(scope, receive, sender)
        except ClientDisconnect:
            pass
        except Exception as error:
            if not sender.stalled:
                await sender.fail(report(error), scope, receive)
        finally:
            scope.pop(EXCHANGE, None)
            self._metrics.requests.labels(sender.status if sender.ended else _CLIENT_LEFT).inc()
        return None

    def _release(self) -> None:
        self._held -= 1

    def _too_large(self) -> ApiError:
        return ApiError(413, f"the request is over the limit of {self._limits.max_bytes} bytes")

    def _admit(self, headers: Headers) -> None:
        scheme, _, key = headers.get("authorization", "").partition(" ")
        if self._key and not (scheme.lower() == "bearer" and hmac.compare_digest(key.encode(), self._key.encode())):
            raise ApiError(401, "the API key is missing or wrong", code="invalid_api_key")
        if not self._is_ready():
            raise ApiError(503, "the server is warming up")
        if self._held >= self._limits.max_requests:
            raise ApiError(429, f"the server already holds {self._held} requests", code="rate_limit_exceeded")
        if int(headers.get("content-length", 0)) > self._limits.max_bytes:
            raise self._too_large()

    async def _body(self, request: Request) -> bytes:
        body = bytearray()
        try:
            async with asyncio.timeout(self._limits.read_timeout):
                async for piece in request.stream():
                    body += piece
                    if len(body) > self._limits.max_bytes:
                        raise self._too_large()
        except TimeoutError:
            raise ApiError(408, f"the request took over {self._limits.read_timeout} s to arrive") from None
        return bytes(body)

    async def _until_client_leaves(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def left() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        async def nothing_more() -> Message:
            return await asyncio.Future()

        route, watch = asyncio.ensure_future(self._app(scope, nothing_more, send)), asyncio.create_task(left())
        try:
            await asyncio.wait((route, watch), return_when=asyncio.FIRST_COMPLETED)
        finally:
            route.cancel()
            watch.cancel()
            await asyncio.wait((route, watch))
        if not route.cancelled():
            route.result()
