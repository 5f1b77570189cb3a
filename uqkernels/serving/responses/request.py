"""A request to `/v1/responses`, and the chat request that means the same."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, ConfigDict, Field

from uqkernels.serving.messages import OpenObject
from uqkernels.serving.parameters import ParameterError
from uqkernels.serving.protocol import Body, Function

Json = dict[str, Any]
# The chat route's parameters, under the names that they have here.
RENAMED = {
    "messages": "input",
    "max_completion_tokens": "max_output_tokens",
    "response_format": "text.format",
    "reasoning_effort": "reasoning.effort",
    "verbosity": "text.verbosity",
}
_NEED_STORAGE = ("previous_response_id", "conversation", "prompt", "background")
_NO_EFFECT = ("store", "service_tier", "stream_options", "max_tool_calls", "prompt_cache_options")


class _Text(OpenObject):
    type: Literal["input_text", "output_text"]
    text: str

    def as_chat(self) -> Json:
        return {"type": "text", "text": self.text}


class _Refusal(OpenObject):
    type: Literal["refusal"]
    refusal: str

    def as_chat(self) -> Json:
        return {"type": "text", "text": self.refusal}


class _Image(OpenObject):
    type: Literal["input_image"]
    image_url: str

    def as_chat(self) -> Json:
        return {"type": "image_url", "image_url": {"url": self.image_url}}


class _File(OpenObject):
    type: Literal["input_file"]
    file_data: str

    def as_chat(self) -> Json:
        return {"type": "file", "file": {"file_data": self.file_data}}


_Content = Annotated[
    list[Annotated[_Text | _Refusal | _Image | _File, Field(discriminator="type")]],
    Field(fail_fast=True),
    BeforeValidator(lambda given: [{"type": "input_text", "text": given}] if isinstance(given, str) else given),
]


class _Message(OpenObject):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: _Content


class _Call(OpenObject):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


class _CallResult(OpenObject):
    type: Literal["function_call_output"]
    call_id: str
    output: _Content


class _Thought(OpenObject):
    text: str


class _Reasoning(OpenObject):
    type: Literal["reasoning"]
    content: list[_Thought] = Field([], fail_fast=True)


def _typed(item: Any) -> Any:
    """A message and a reference to a stored item may both leave out their type."""
    if not isinstance(item, dict) or item.get("type") is not None:
        return item
    return {**item, "type": "item_reference" if "id" in item and "content" not in item else "message"}


_Item = Annotated[
    Annotated[_Message | _Call | _CallResult | _Reasoning, Field(discriminator="type")], BeforeValidator(_typed)
]


class _OnlyFunctions(OpenObject):
    type: Literal["function"]


class _Tool(Function, _OnlyFunctions):
    """Its `type` is checked first, so that a built-in tool is refused for that, and not for having no name."""

    strict: bool | None = None


class _Format(OpenObject):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str = "answer"
    schema_: Json | None = Field(None, alias="schema")
    strict: bool | None = None

    def as_chat(self) -> Json:
        details = self.model_dump(by_alias=True, exclude={"type"}, exclude_none=True)
        return {"type": self.type, **({"json_schema": details} if self.type == "json_schema" else {})}


class _TextOptions(OpenObject):
    format: _Format | None = None
    verbosity: str | None = None


class _ReasoningOptions(OpenObject):
    effort: str | None = None


class ResponsesRequest(Body):
    """Parameters that are not listed here, such as `temperature` or `seed`, go on to the chat route to be judged."""

    model_config: ClassVar[ConfigDict] = ConfigDict(extra="allow")

    input: Annotated[
        list[_Item],
        Field(min_length=1, fail_fast=True),
        BeforeValidator(lambda given: [{"role": "user", "content": given}] if isinstance(given, str) else given),
    ]
    instructions: str | None = None
    max_output_tokens: int | None = None
    text: _TextOptions = _TextOptions()
    reasoning: _ReasoningOptions = _ReasoningOptions()
    tools: list[_Tool] = Field([], max_length=128, fail_fast=True)
    tool_choice: Any = None
    include: list[str] = Field([], fail_fast=True)
    top_logprobs: int = 0
    metadata: dict[str, str] = Field({})
    truncation: Literal["disabled"] = "disabled"
    n: Literal[1] = 1
    stream: bool = False

    def as_chat(self) -> Json:
        extras = self.model_extra or {}
        for name in filter(extras.get, _NEED_STORAGE):
            raise ParameterError(f"{name}: nothing is stored here, so send the whole conversation as the input", name)
        for name in filter(extras.__contains__, RENAMED):
            raise ParameterError(f"this route takes {RENAMED[name]} in place of {name}", RENAMED[name])
        logprobs = bool(self.top_logprobs) or "message.output_text.logprobs" in self.include
        tools = [
            {"type": "function", "function": x.model_dump(exclude={"type"}, exclude_none=True)} for x in self.tools
        ]
        chat = {
            **{name: x for name, x in extras.items() if name not in (*_NEED_STORAGE, *_NO_EFFECT)},
            "model": self.model,
            "messages": self._messages(),
            "uncertainty": self.body.get("uncertainty"),
            "max_completion_tokens": self.max_output_tokens,
            "response_format": self.text.format and self.text.format.as_chat(),
            "verbosity": self.text.verbosity,
            "reasoning_effort": self.reasoning.effort,
            "tools": tools or None,
            "tool_choice": None if self.tool_choice == "auto" and not tools else _chat_choice(self.tool_choice),
            **({"logprobs": True, "top_logprobs": self.top_logprobs} if logprobs else {}),
            **({"stream": True, "stream_options": {"include_usage": True}} if self.stream else {}),
        }
        return {name: x for name, x in chat.items() if x is not None}

    def _messages(self) -> list[Json]:
        """The items of one reply, which are its reasoning, its text and its calls, become one message."""
        messages: list[Json] = [{"role": "system", "content": self.instructions}] if self.instructions else []

        def reply() -> Json:
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": []})
            return messages[-1]

        for item in self.input:
            if isinstance(item, _Reasoning):
                reply()["reasoning"] = "".join(part.text for part in item.content)
            elif isinstance(item, _Call):
                function = {"name": item.name, "arguments": item.arguments}
                reply().setdefault("tool_calls", []).append(
                    {"id": item.call_id, "type": "function", "function": function}
                )
            elif isinstance(item, _CallResult):
                parts = [part.as_chat() for part in item.output]
                messages.append({"role": "tool", "tool_call_id": item.call_id, "content": parts})
            elif item.role == "assistant":
                reply()["content"] += [part.as_chat() for part in item.content]
            else:
                messages.append({"role": item.role, "content": [part.as_chat() for part in item.content]})
        # Some chat templates read a message's first part, and a reply that only calls a function has none.
        return [{**message, "content": message["content"] or ""} for message in messages]


def _chat_choice(choice: Any) -> Any:
    """The chat API nests what this one lists beside `type`. Anything malformed is left for that route to refuse."""
    if not isinstance(choice, dict):
        return choice
    if choice.get("type") == "allowed_tools" and isinstance(choice.get("tools"), list):
        allowed = {"mode": choice.get("mode"), "tools": list(map(_chat_choice, choice["tools"]))}
        return {"type": "allowed_tools", "allowed_tools": allowed}
    return (
        {"type": "function", "function": {"name": choice.get("name")}} if choice.get("type") == "function" else choice
    )
