"""Requests and errors in OpenAI's shapes."""

import json
import logging
from collections.abc import AsyncIterator
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from fastapi.responses import JSONResponse, StreamingResponse
from pydantic import BeforeValidator, ConfigDict, Field, PrivateAttr, ValidationError
from pydantic_core import from_json

from uqkernels.errors import UQKernelsError
from uqkernels.scoring.claims.questions import CAPTION
from uqkernels.serving.messages import Message, OpenObject
from uqkernels.serving.options import OptionsField, ScoreOptions, asks_for_json
from uqkernels.serving.parameters import ParameterError, RequestObject
from uqkernels.serving.settings import Limits
from uqkernels.serving.tool_choice import without_allowed_tools

# Parameters that we do not implement, with their default values, which are accepted.
_NEUTRAL: dict[str, list[Any]] = {
    "add_generation_prompt": [True],
    "continue_final_message": [False],
    "functions": [[]],
    "ignore_eos": [False],
    "min_tokens": [0],
    "modalities": [["text"]],
    "verbosity": ["medium"],
}
# These do not bear on the answer. A reply has at most one tool call, which suits either value of the last.
_LABELS = {
    "user", "metadata", "safety_identifier", "store", "service_tier", "prompt_cache_key", "prompt_cache_options",
    "prompt_cache_retention", "parallel_tool_calls",
}  # fmt: skip
_STRUCTURE_MARKS = 100_000  # the commas and opening brackets that a request may have, besides those in its prompt


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    @classmethod
    def of(cls, error: Exception) -> "ApiError":
        """The package's own errors mean a bad request. Any other is a 500, and its details stay in the log."""
        if isinstance(error, ApiError):
            return error
        if isinstance(error, UQKernelsError):
            return cls(400, str(error), error.param if isinstance(error, ParameterError) else None)
        return cls(500, f"the server failed with {type(error).__name__}")

    def body(self) -> dict[str, Any]:
        kinds = {401: "authentication_error", 429: "rate_limit_error"}
        kind = kinds.get(self.status, "server_error" if self.status >= 500 else "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> JSONResponse:
        return JSONResponse(self.body(), self.status, {"Retry-After": "1"} if self.status in (429, 503) else None)


def report(error: Exception, what: str = "a request failed") -> ApiError:
    """What the client is told about `error`. One that we did not expect is logged with its traceback."""
    reply = ApiError.of(error)
    if reply is not error and reply.status >= 500:
        logging.getLogger("uqkernels").error(what, exc_info=error)
    return reply


def event(chunk: dict[str, Any] | None) -> bytes:
    """A chunk as a server-sent event. None ends the stream."""
    return f"data: {'[DONE]' if chunk is None else json.dumps(chunk)}\n\n".encode()


def event_stream(chunks: AsyncIterator[dict[str, Any]]) -> StreamingResponse:
    async def events() -> AsyncIterator[bytes]:
        try:
            async for chunk in chunks:
                yield event(chunk)
        except Exception as error:  # the HTTP status has already been sent
            yield event(report(error).body())
        yield event(None)

    return StreamingResponse(events(), media_type="text/event-stream", headers={"Cache-Control": "no-cache"})


class Body(RequestObject):
    model: str | None = None
    uncertainty: OptionsField = ScoreOptions()
    _body: dict[str, Any] = PrivateAttr({})

    @property
    def body(self) -> dict[str, Any]:
        """The request's JSON, as it came."""
        return self._body


class CheckRequest(Body):
    """A text that somebody wrote about an `image`, or about several `images`. Each is an address or a data URL."""

    text: str = Field(pattern=r"\S")
    image: str | None = None
    images: list[str] = Field([], max_length=1024, fail_fast=True)
    second_look: bool = False

    def as_messages(self) -> list[Message]:
        if (self.image is None) == (not self.images):
            raise ParameterError("give either image or images", "image")
        parts = [{"type": "image_url", "image_url": {"url": url}} for url in self.images or [str(self.image)]]
        return [Message.model_validate({"role": "user", "content": [*parts, {"type": "text", "text": CAPTION}]})]


class _Request(Body):
    messages: list[Message] = Field(min_length=1, fail_fast=True)
    chat_template_kwargs: dict[str, Any] = Field({})
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None

    def template_args(self) -> dict[str, Any]:
        """For the chat template, which takes those that it knows. One with no levels of effort may have a switch."""
        effort = self.reasoning_effort
        implied = {} if effort is None else {"reasoning_effort": effort, "enable_thinking": effort != "none"}
        return {**implied, **self.chat_template_kwargs}


class ScoreRequest(_Request):
    answer: str


class StreamOptions(OpenObject):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class RelayedRequest(_Request):
    """A chat request, with only the parameters that a proxy must understand. The upstream judges the others."""

    model_config: ClassVar[ConfigDict] = ConfigDict(extra="allow")

    n: int = Field(1, ge=1)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()


class Function(OpenObject):
    name: str = Field(pattern=r"^[A-Za-z0-9_.:-]{1,128}$")
    description: str | None = None
    parameters: dict[str, Any] | None = None


class Tool(OpenObject):
    type: Literal["function"]
    function: Function


class NamedChoice(Tool):
    """A `tool_choice` that names a function."""


class JsonSchema(OpenObject):
    schema_: dict[str, Any] | None = Field(None, alias="schema")


class ResponseFormat(RequestObject):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class ChatRequest(RelayedRequest):
    """A chat request for our own model."""

    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1)  # 0 and -1 both mean all tokens
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    frequency_penalty: float = Field(0, ge=-2, le=2)
    presence_penalty: float = Field(0, ge=-2, le=2)
    logit_bias: dict[Annotated[str, Field(pattern="^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]] = Field(
        {}, max_length=1024
    )
    seed: int | None = None
    stop: Annotated[
        list[Annotated[str, Field(min_length=1, max_length=256)]],
        BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop),
    ] = Field([], max_length=32)
    skip_special_tokens: bool = True
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
    response_format: ResponseFormat = ResponseFormat(type="text")
    tools: list[Tool] = Field([], max_length=128, fail_fast=True)
    tool_choice: Literal["none", "auto", "required"] | NamedChoice = "auto"

    @property
    def may_be_json(self) -> bool:
        return asks_for_json(self.body)

    def unhonoured(self) -> list[str]:
        """The parameters that we do not implement and that do not have their default value."""
        extras = (self.model_extra or {}).items()
        return [name for name, x in extras if name not in _LABELS and x not in _NEUTRAL.get(name, ())]


R = TypeVar("R", bound=Body)


def parse(kind: type[R], body: bytes, limits: Limits) -> R:
    """The request in `body`, or a 400 that names the first bad parameter. pydantic allows 200 levels of nesting."""
    # Parsing takes time and memory for each JSON value, and there is at most one for each of these marks.
    most = _STRUCTURE_MARKS + 4 * (limits.max_prompt_tokens + limits.max_messages)
    if sum(map(body.count, (b",", b"[", b"{"))) > most:
        limit = f"the limit is {limits.max_messages} messages, and {most} commas and opening brackets in all"
        raise ApiError(400, f"the request has too many messages or other values: {limit}", "messages")
    return within_limits(kind, read_json(body), limits)


def within_limits(kind: type[R], given: Any, limits: Limits) -> R:
    """`parse` for JSON that has been read."""
    messages = given.get("messages") if isinstance(given, dict) else None
    if isinstance(messages, list) and len(messages) > limits.max_messages:
        raise ApiError(400, f"there are {len(messages)} messages, and the limit is {limits.max_messages}", "messages")
    try:
        given = without_allowed_tools(given) if issubclass(kind, RelayedRequest) else given
    except ParameterError:
        if kind is not RelayedRequest:  # an upstream may know tools that are not functions
            raise
    return validated(kind, given)


def read_json(body: bytes) -> Any:
    try:
        return from_json(body, allow_inf_nan=False)
    except ValueError as error:
        raise ApiError(400, f"the request is not JSON: {error}") from None


def validated(kind: type[R], given: Any) -> R:
    try:
        request = kind.model_validate(given)
    except ValidationError as invalid:
        raise ParameterError.of(invalid) from None
    request._body = given
    return request
