"""The plugin for vLLM's OpenAI server: `uncertainty` on the chat and Responses routes, `/v1/score` and `/v1/check`.

vLLM loads it only if `VLLM_PLUGINS` names it.
"""

import contextlib
import functools
from collections.abc import AsyncIterator
from typing import Any

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse
from pydantic import ValidationError
from vllm import SamplingParams
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest

from uqkernels.errors import UQKernelsError
from uqkernels.serving.calls import Received
from uqkernels.serving.options import ScoreOptions, read_options, required_shape
from uqkernels.serving.parameters import ParameterError
from uqkernels.serving.protocol import CheckRequest
from uqkernels.vllm.checkpoint import Checkpoint
from uqkernels.vllm.inbox import Inbox
from uqkernels.vllm.server import replies
from uqkernels.vllm.server.chat_requests import Prompter
from uqkernels.vllm.server.describing import Describer, ReplyContext
from uqkernels.vllm.server.middleware import RouteGuard
from uqkernels.vllm.settings import KEY


class Plugin:
    name, required_tasks = KEY, ("generate",)

    def attach_router(self, app: FastAPI) -> None:
        app.add_middleware(RouteGuard)

        @app.post("/v1/score")
        async def score(http: Request) -> JSONResponse:
            return _response(await self._routes.given(await http.body(), check=False))

        @app.post("/v1/check")
        async def check(http: Request) -> JSONResponse:
            return _response(await self._routes.given(await http.body(), check=True))

    async def init_state(self, engine_client: Any, state: Any, args: Any) -> None:
        self._routes = _Routes(engine_client, state.openai_serving_chat)


class _ScoreRequest(ChatCompletionRequest):
    answer: str


def _response(reply: dict[str, Any]) -> JSONResponse:
    return JSONResponse(reply, reply["error"]["code"] if "error" in reply else 200)


def _as_score_request(check: CheckRequest) -> _ScoreRequest:
    """A text to check is scored as the answer to a request for a description."""
    options = (check.uncertainty or ScoreOptions()).model_dump(exclude_unset=True)
    if options.get("abstain"):
        raise ParameterError("a text to check has no risk to abstain by", "uncertainty.abstain")
    options.update(claims=True, second_look=check.second_look or options.get("second_look", False))
    return _ScoreRequest(
        model=check.model, messages=[own.model_dump(exclude_unset=True) for own in check.as_messages()],
        answer=check.text, uncertainty=options,
    )  # fmt: skip


class _Routes:
    """Takes the place of `chat.create_chat_completion`, which it calls."""

    def __init__(self, engine: Any, chat: Any) -> None:
        checkpoint = Checkpoint(engine.vllm_config)
        self._engine, self._chat, self._inbox = engine, chat, Inbox.of(engine)
        self._describer = Describer(checkpoint)
        self._policy = self._describer.policy
        self._prompter = Prompter(checkpoint, self._policy, chat)
        self._create, chat.create_chat_completion = chat.create_chat_completion, self.create

    def _refusal(self, error: UQKernelsError) -> Any:
        return self._chat.create_error_response(str(error), param=getattr(error, "param", None))

    def _wanted(self, request: Any, body: dict[str, Any]) -> ScoreOptions | None:
        wanted = read_options(request.model_extra.pop("uncertainty", None))
        if wanted is not None and wanted.second_look:
            raise ParameterError("a second look needs the images, which vLLM does not keep", "uncertainty.second_look")
        wanted = self._policy.resolve(wanted, body)
        if wanted is not None and request.use_beam_search:
            raise ParameterError("a beam search cannot be scored: send uncertainty: false with it", "use_beam_search")
        return wanted

    async def create(self, request: Any, raw_request: Any = None) -> Any:
        body = request.model_dump(exclude_unset=True, exclude={"messages", "tools"})
        try:
            wanted = self._wanted(request, body)
            self._prompter.adapt(request)
            photos = self._prompter.photos(request) if wanted and wanted.view else []
        except UQKernelsError as error:
            return self._refusal(error)
        request.temperature = self._policy.temperature(request.temperature)
        if wanted is None:
            return await self._create(request, raw_request)
        order, results = self._inbox.order(claims=wanted.needs_claims, methods=wanted.methods)
        request.vllm_xargs = {**(request.vllm_xargs or {}), **order}
        warnings = [*self._policy.warnings(body), *self._prompter.warnings(request)]
        forcing = request.model_dump(by_alias=True, include={"response_format", "tools", "tool_choice"})
        context = ReplyContext(wanted, photos, warnings, required_shape(forcing))
        describe = functools.partial(self._describer.choice, results, context)
        reply = await self._create(request, raw_request)
        if isinstance(reply, AsyncIterator):
            return replies.add_to_stream(reply, describe, hold=wanted.abstain)
        if hasattr(reply, "choices"):
            await replies.add_to_reply(reply, describe)
        return reply

    async def given(self, body: bytes, check: bool) -> dict[str, Any]:
        """The JSON of the reply to `/v1/score` or `/v1/check`, which has an `error` if the request is refused."""
        try:
            if check:
                return await self._score(_as_score_request(CheckRequest.model_validate_json(body)), check)
            return await self._score(_ScoreRequest.model_validate_json(body), check)
        except ValidationError as invalid:
            return self._refusal(ParameterError.of(invalid)).model_dump()
        except UQKernelsError as error:
            return self._refusal(error).model_dump()

    async def _score(self, request: Any, check: bool) -> dict[str, Any]:
        wanted = self._wanted(request, {}) or ScoreOptions(methods=[])
        self._prompter.adapt(request)
        photos = self._prompter.photos(request) if wanted.view else []
        name = "text" if check else "answer"
        given = self._prompter.given_answer(request, name)
        # From here on the prompt must reach the engine, whose cache of images is in step with the renderer's.
        rendered = await self._chat.render_chat_request(request)
        if hasattr(rendered, "error"):
            return rendered.model_dump()
        (prompt,) = rendered[1]
        prompt["prompt_token_ids"] = given.prompt(prompt["prompt_token_ids"])
        order, results = self._inbox.order(
            claims=wanted.needs_claims, methods=wanted.methods, answer=given.token_ids, truncated=False, check=check
        )
        adapter = self._chat._maybe_get_adapters(request, supports_default_mm_loras=True)
        outputs = self._engine.generate(
            prompt, SamplingParams(max_tokens=1, temperature=0, extra_args=order), f"score-{order[KEY]['ticket']}",
            lora_request=adapter,
        )  # fmt: skip
        async with contextlib.aclosing(outputs):
            async for _ in outputs:
                pass
        if "error" in results[0]:
            raise ParameterError(results[0]["error"], name)
        context = ReplyContext(wanted, photos, self._prompter.warnings(request))
        found = await self._describer.choice(results, context, 0, Received(request.answer))
        counts = {"prompt_tokens": len(prompt["prompt_token_ids"]), "completion_tokens": len(given.token_ids)}
        usage = {**counts, "total_tokens": sum(counts.values())}
        kind = "check" if check else "score"
        return {"object": kind, "model": self._chat.models.model_name(adapter), "uncertainty": found, "usage": usage}
