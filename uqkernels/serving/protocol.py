"""Requests and errors in OpenAI's shapes."""

import logging
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from fastapi.responses import JSONResponse
from pydantic import BeforeValidator, ConfigDict, Field, ValidationError

from uqkernels.errors import UQKernelsError
from uqkernels.serving.uncertainty import ParameterError, RequestObject, Wanted, WantedField

# Parameters that we do not implement, with their default values, which are accepted.
_NEUTRAL: dict[str, list[Any]] = {
    "frequency_penalty": [0],
    "presence_penalty": [0],
    "logit_bias": [{}],
    "tools": [[]],
    "tool_choice": ["none", "auto"],
    "response_format": [{"type": "text"}],
    "modalities": [["text"]],
    "store": [False],
    "service_tier": ["auto", "default"],
}
_LABELS = {"user", "metadata", "safety_identifier", "prompt_cache_key"}  # they do not bear on the answer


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


class TextPart(RequestObject):
    type: Literal["text"]
    text: str


class ImageUrl(RequestObject):
    url: str
    detail: Literal["auto"] = "auto"  # the operator sets the resolution


class ImagePart(RequestObject):
    type: Literal["image_url"]
    image_url: ImageUrl


def _as_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class Message(RequestObject):
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[
        list[Annotated[TextPart | ImagePart, Field(discriminator="type")]],
        Field(min_length=1, fail_fast=True),
        BeforeValidator(_as_parts),
    ]
    # Clients send our own replies back as history.
    uncertainty: Any = None
    annotations: Any = None
    tool_calls: list[Any] = Field([], max_length=0)


class _Request(RequestObject):
    model: str | None = None
    messages: list[Message] = Field(min_length=1, fail_fast=True)
    uncertainty: WantedField = Wanted()


class ScoreRequest(_Request):
    answer: str


class StreamOptions(RequestObject):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class ChatRequest(_Request):
    model_config: ClassVar[ConfigDict] = ConfigDict(extra="allow")  # an upstream may know more parameters

    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    n: int = Field(1, ge=1)
    seed: int | None = None
    stop: Annotated[
        list[Annotated[str, Field(min_length=1, max_length=256)]],
        BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop),
    ] = Field([], max_length=4)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    def unhonoured(self) -> list[str]:
        """The parameters that we do not implement and that do not have their default value."""
        extras = (self.model_extra or {}).items()
        return [name for name, x in extras if name not in _LABELS and x not in _NEUTRAL.get(name, ())]


R = TypeVar("R", bound=_Request)


def parse(kind: type[R], body: bytes) -> R:
    """The request in `body`, or a 400 that names the first bad parameter. pydantic allows 200 levels of nesting."""
    try:
        return kind.model_validate_json(body)
    except ValidationError as invalid:
        raise ParameterError.of(invalid) from None
