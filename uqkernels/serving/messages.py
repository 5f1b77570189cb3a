"""A request's messages, as clients send them, and as the turns that a chat template takes.

Clients send replies back as history, with whatever keys a server or their own library added. So a key that we do not
know is ignored here, unlike among a request's parameters.
"""

import contextlib
import json
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, ClassVar, Literal

from PIL import Image
from pydantic import BeforeValidator, ConfigDict, Field

from uqkernels.hf.models.chat import Turn
from uqkernels.serving.parameters import RequestObject


class OpenObject(RequestObject):
    model_config: ClassVar[ConfigDict] = ConfigDict(extra="ignore")


class TextPart(OpenObject):
    type: Literal["text"]
    text: str


class RefusalPart(OpenObject):
    type: Literal["refusal"]
    refusal: str


class ImageUrl(OpenObject):
    url: str
    detail: Literal["auto", "low", "high", "original"] = "auto"  # it has no effect: the operator sets the resolution


class ImagePart(OpenObject):
    type: Literal["image_url"]
    image_url: ImageUrl

    @property
    def url(self) -> str:
        return self.image_url.url


class VideoPart(OpenObject):
    type: Literal["video_url"]
    video_url: ImageUrl

    @property
    def url(self) -> str:
        return self.video_url.url


class File(OpenObject):
    file_data: str  # there are no uploads, so a `file_id` will not do


class FilePart(OpenObject):
    type: Literal["file"]
    file: File

    @property
    def url(self) -> str:
        data = self.file.file_data
        return data if data[:5].lower() == "data:" else f"data:;base64,{data}"


Attachment = ImagePart | VideoPart | FilePart


class Call(OpenObject):
    name: str
    arguments: str = "{}"

    def parsed(self) -> dict[str, Any]:
        """As templates take a call, with its arguments as an object."""
        with contextlib.suppress(ValueError, RecursionError):
            return {"name": self.name, "arguments": json.loads(self.arguments or "{}")}
        return {"name": self.name, "arguments": self.arguments}


class ToolCall(OpenObject):
    id: str = ""
    function: Call


def _as_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class Message(OpenObject):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Annotated[
        list[Annotated[TextPart | RefusalPart | Attachment, Field(discriminator="type")]],
        Field(fail_fast=True),
        BeforeValidator(_as_parts),
    ] = Field([])
    name: str | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] = Field([], fail_fast=True)
    tool_call_id: str | None = None

    @property
    def is_tool_result(self) -> bool:
        return self.role in ("tool", "function")

    @property
    def attachments(self) -> list[Attachment]:
        return [part for part in self.content if isinstance(part, Attachment)]

    @property
    def characters(self) -> int:
        """The length of all of its text that a template may show."""
        texts = [part.text if isinstance(part, TextPart) else getattr(part, "refusal", "") for part in self.content]
        texts += [call.id + call.function.name + call.function.arguments for call in self.tool_calls]
        others = (self.name, self.refusal, self.reasoning or self.reasoning_content, self.tool_call_id)
        return sum(map(len, texts)) + sum(len(text or "") for text in others)

    def turn(self, pages: Iterator[Sequence[Image.Image]]) -> Turn:
        """`pages` gives the images of each attachment in turn."""
        parts: list[str | Image.Image] = []
        for part in self.content:
            if isinstance(part, Attachment):
                parts += next(pages)
            else:
                parts.append(part.text if isinstance(part, TextPart) else part.refusal)
        reasoning = self.reasoning or self.reasoning_content
        extra = {
            "name": self.name,
            "reasoning": reasoning,
            "reasoning_content": reasoning,
            "tool_calls": [{"id": x.id, "type": "function", "function": x.function.parsed()} for x in self.tool_calls],
            "tool_call_id": self.tool_call_id,
        }
        role = "system" if self.role == "developer" else "tool" if self.is_tool_result else self.role
        return Turn(role, parts or [self.refusal or ""], {key: x for key, x in extra.items() if x} or None)


def tools_as_text(turns: Sequence[Turn]) -> list[Turn]:
    """For a template that knows no tools: a call becomes the assistant's text, and its result the user's."""
    plain: list[Turn] = []
    after_result = False
    for role, parts, extra in turns:
        others = dict(extra or {})
        calls = [json.dumps(call["function"], ensure_ascii=False) for call in others.pop("tool_calls", ())]
        turn = Turn("user" if role == "tool" else role, [*parts, "\n".join(calls)] if calls else parts, others or None)
        if after_result and turn.role == "user":  # some templates insist that the two sides take turns
            turn = Turn("user", [*plain.pop().parts, "\n", *parts])
        plain.append(turn)
        after_result = role == "tool"
    return plain
