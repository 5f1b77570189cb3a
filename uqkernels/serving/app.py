"""The HTTP routes of `uqkernels serve`."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

from fastapi import FastAPI, Request
from fastapi.responses import HTMLResponse, JSONResponse, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from uqkernels.errors import UQKernelsError
from uqkernels.hf.models.loading import LoadedModel
from uqkernels.serving import completions
from uqkernels.serving.gate import EXCHANGE, Exchange, Gate
from uqkernels.serving.intake import Prompt
from uqkernels.serving.options import ScoreOptions
from uqkernels.serving.protocol import (
    ApiError,
    ChatRequest,
    CheckRequest,
    RelayedRequest,
    ScoreRequest,
    parse,
    within_limits,
)
from uqkernels.serving.proxy import Proxy
from uqkernels.serving.responses.request import ResponsesRequest
from uqkernels.serving.responses.sending import Translated, refusal
from uqkernels.serving.scoring import Unscored
from uqkernels.serving.service import Service
from uqkernels.serving.settings import Settings
from uqkernels.serving.uncertainty import with_warnings
from uqkernels.view.render import asking_page


def create_app(loaded: LoadedModel, settings: Settings) -> FastAPI:
    service, created, limits = Service(loaded, settings), int(time.time()), settings.limits
    proxy = Proxy(service) if settings.upstream else None

    @contextlib.asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        async with service.running(), proxy.client if proxy else contextlib.nullcontext():
            yield

    app = FastAPI(lifespan=lifespan, openapi_url=None)
    app.state.service = service
    app.add_middleware(
        Gate, settings=settings, metrics=service.metrics, is_ready=lambda: service.ready, drain=service.drain
    )

    @app.exception_handler(HTTPException)
    async def no_such_route(_: Request, error: HTTPException) -> Response:
        return ApiError(error.status_code, error.detail).response()

    @app.get("/")
    async def page() -> Response:
        html, policy = asking_page(bool(settings.api_key), limits.max_bytes, limits.max_images)
        headers = {"Content-Security-Policy": f"{policy}; frame-ancestors 'none'", "X-Content-Type-Options": "nosniff"}
        return HTMLResponse(html, headers=headers)

    async def complete(request: RelayedRequest, exchange: Exchange) -> Response:
        request.uncertainty = service.scoring.policy.resolve(request.uncertainty, request.body)
        if request.n > limits.max_batch:
            raise ApiError(400, f"n is {request.n}, and the limit is {limits.max_batch}", "n")
        if isinstance(request, ChatRequest):
            return await completions.complete(service, request, exchange)
        assert proxy is not None
        return await proxy.complete(request, exchange)

    chat_kind = RelayedRequest if proxy else ChatRequest

    @app.post("/v1/chat/completions")
    async def chat(http: Request) -> Response:
        exchange = http.scope[EXCHANGE]
        return await complete(await asyncio.to_thread(parse, chat_kind, exchange.body, limits), exchange)

    @app.post("/v1/responses")
    async def responses(http: Request) -> Response:
        exchange = http.scope[EXCHANGE]
        try:
            request = await asyncio.to_thread(parse, ResponsesRequest, exchange.body, limits)
            as_chat = await asyncio.to_thread(lambda: within_limits(chat_kind, request.as_chat(), limits))
            return Translated(request, await complete(as_chat, exchange))
        except (ApiError, UQKernelsError) as error:
            return refusal(error)

    async def given(model: str | None, prompt: Prompt, foreign: bool) -> Response:
        """Scores `prompt.answer`."""
        scoring, wanted, text = service.scoring, prompt.wanted or ScoreOptions(), prompt.answer or ""
        if proxy is None:
            service.check_model(model)
        conversation = await service.read(prompt)
        ids = await service.intake.reply_ids(conversation, text)
        unscored = Unscored(conversation, wanted, ids, text, ended=True, foreign=foreign, own_words=False)
        found = await service.worker.call(
            lambda: scoring.given(scoring.prefill(conversation, wanted), unscored), conversation.size
        )
        counts = {"prompt_tokens": conversation.length, "completion_tokens": len(ids)}
        usage, found = {**counts, "total_tokens": sum(counts.values())}, with_warnings(found, conversation.warnings)
        kind = "check" if foreign else "score"
        return JSONResponse({"object": kind, "model": service.name, "uncertainty": found, "usage": usage})

    @app.post("/v1/score")
    async def score(http: Request) -> Response:
        request = await asyncio.to_thread(parse, ScoreRequest, http.scope[EXCHANGE].body, limits)
        wanted = service.scoring.policy.resolve(request.uncertainty)
        prompt = Prompt(request.messages, request.template_args(), wanted, request.answer)
        return await given(request.model, prompt, foreign=False)

    @app.post("/v1/check")
    async def check(http: Request) -> Response:
        request = await asyncio.to_thread(parse, CheckRequest, http.scope[EXCHANGE].body, limits)
        asked = request.uncertainty or ScoreOptions()
        if asked.abstain:
            raise ApiError(400, "a text to check has no risk to abstain by", "uncertainty.abstain")
        asked = asked.model_copy(update={"claims": True, "second_look": asked.second_look or request.second_look})
        wanted = service.scoring.policy.resolve(asked)
        return await given(request.model, Prompt(request.as_messages(), {}, wanted, request.text), foreign=True)

    listed = {x: {"id": x, "object": "model", "created": created, "owned_by": "uqkernels"} for x in service.names}

    @app.get("/v1/models")
    async def models() -> Response:
        return await proxy.models() if proxy else JSONResponse({"object": "list", "data": list(listed.values())})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        if proxy:
            return await proxy.model(name)
        service.check_model(name)
        return JSONResponse(listed[name])

    def probe(holds: Callable[[], bool]) -> Callable[[], Awaitable[Any]]:
        async def route() -> Response:
            return JSONResponse({"ok": holds()}, 200 if holds() else 503)

        return route

    app.get("/health")(probe(service.is_alive))
    app.get("/ready")(probe(lambda: service.ready and service.is_alive()))

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return app
