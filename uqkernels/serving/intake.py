"""From a request's messages to the model's inputs. Every limit is checked before the work that it bounds."""

import asyncio
import base64
import copy
import io
import json
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from PIL import Image
from torch import Tensor

from uqkernels.errors import InputError
from uqkernels.files.images import is_plain
from uqkernels.hf.models.chat import Turn
from uqkernels.hf.models.loading import LoadedModel
from uqkernels.hf.models.scaling import FittedPrompt, encode_within
from uqkernels.serving.attachments import Attached, read_attachments
from uqkernels.serving.fetching import Fetcher
from uqkernels.serving.messages import ImagePart, Message, tools_as_text
from uqkernels.serving.options import ScoreOptions
from uqkernels.serving.policy import Policy
from uqkernels.serving.protocol import ApiError
from uqkernels.serving.settings import Settings
from uqkernels.serving.threads import end_own_team
from uqkernels.text.alignment import opens_reasoning

_READ_BY_ALL = (b"\xff\xd8", b"\x89PNG", b"RIFF", b"GIF8")  # how JPEG, PNG, WebP and GIF files start
_CHARACTERS_PER_TOKEN = 32  # more than any real text averages, so longer text is refused without tokenising it
_DROPPED = Image.new("RGB", (1, 1))  # it keeps the place of a photo that nothing will look at again

T = TypeVar("T")


@dataclass(frozen=True)
class Prompt:
    """What a request asks to have encoded.

    Attributes:
        answer: the answer that will be scored, if the request gives it.
        for_upstream: another engine generates, so the prompt must be the one that it makes of these messages.
    """

    messages: list[Message]
    template_args: Mapping[str, Any]
    wanted: ScoreOptions | None
    answer: str | None = None
    for_upstream: bool = False


@dataclass(frozen=True)
class Conversation:
    """An encoded prompt. A decoded photo is large, so `turns` keeps it only if a view or a method will need it.

    Attributes:
        inputs: the processor's output, for a batch of this one alone.
        changes: the settings of `LoadedModel` that are not the server's own, such as a lower resolution.
        thinking: the prompt ends by opening a model's reasoning.
        warnings: what the client should know of how its prompt was made.
        stand_ins: for an upstream, the data URLs that must replace an attachment, by its index among them all.
        mismatch: why an upstream's prompt will not be this one, if we know that.
    """

    turns: list[Turn]
    inputs: Any
    changes: Mapping[str, Any] = field(default_factory=dict)
    thinking: bool = False
    warnings: Sequence[str] = ()
    stand_ins: Mapping[int, list[str]] = field(default_factory=dict)
    mismatch: str | None = None

    @property
    def length(self) -> int:
        return self.inputs["input_ids"].shape[1]

    @property
    def images(self) -> list[Image.Image]:
        return [part for turn in self.turns for part in turn.parts if isinstance(part, Image.Image)]

    @property
    def size(self) -> int:
        """The bytes that it holds. Pillow stores an RGB pixel in four."""
        tensors = sum(x.nbytes for x in self.inputs.values() if isinstance(x, Tensor))
        return tensors + sum(4 * image.width * image.height for image in self.images)

    def made_by(self, loaded: LoadedModel) -> LoadedModel:
        """The server's model, with the settings under which this prompt was made."""
        return replace(loaded, **self.changes) if self.changes else loaded


def _leaving_no_threads(work: Callable[..., T], *args: Any) -> T:
    try:
        return work(*args)
    finally:
        end_own_team()


def data_url(image: Image.Image) -> str:
    image.save(file := io.BytesIO(), "PNG", compress_level=1)
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()


def _too_long(what: str, limit: int, param: str = "messages") -> ApiError:
    return ApiError(400, f"{what}: the limit is {limit} tokens", param, "context_length_exceeded")


class Intake:
    """Reads requests, on a thread and with a tokenizer of its own, since threads cannot share a fast tokenizer."""

    def __init__(self, loaded: LoadedModel, settings: Settings, policy: Policy) -> None:
        self._loaded = replace(loaded, processor=copy.deepcopy(loaded.processor))
        self._policy, self._limits, self._fetcher = policy, settings.limits, Fetcher(settings)
        self._thread = ThreadPoolExecutor(1, "uqkernels-intake")
        text = loaded.model.config.get_text_config(decoder=True)
        self.context: int = getattr(text, "max_position_embeddings", None) or 2**31

    async def close(self) -> None:
        await self._fetcher.close()
        self._thread.shutdown(wait=False, cancel_futures=True)

    async def call(self, work: Callable[..., T], *args: Any) -> T:
        return await asyncio.wrap_future(self._thread.submit(work, *args))

    async def files(self, prompt: Prompt) -> list[bytes]:
        """Makes the checks that cost nothing, and returns each attachment as it was sent."""
        messages, limits = prompt.messages, self._limits
        if not (prompt.for_upstream or messages[-1].role == "user" or messages[-1].is_tool_result):
            raise ApiError(400, "the last message must be the user's, or a tool's result", "messages")
        attachments = [part for message in messages for part in message.attachments]
        if len(attachments) > limits.max_images:
            raise ApiError(
                400, f"there are {len(attachments)} images, and the limit is {limits.max_images}", "messages"
            )
        size = sum(
            own.characters + _CHARACTERS_PER_TOKEN * (len(own.content) + len(own.tool_calls)) for own in messages
        )
        size += len(json.dumps(prompt.template_args, ensure_ascii=False))
        if size > limits.max_prompt_tokens * _CHARACTERS_PER_TOKEN:
            raise _too_long("the prompt is too long", limits.max_prompt_tokens)
        return [await self._fetcher.get(part.url) for part in attachments]

    async def encode(self, prompt: Prompt, files: list[bytes]) -> Conversation:
        return await self.call(_leaving_no_threads, self._encode, prompt, files)

    async def reply_ids(self, conversation: Conversation, answer: str, ended: bool = True) -> list[int]:
        """The tokens of an answer that came as text."""
        if len(answer) > self._answer_limit(conversation) * _CHARACTERS_PER_TOKEN:
            raise _too_long("the answer is too long", self._answer_limit(conversation), "answer")
        ids = await self.call(conversation.made_by(self._loaded).reply_ids, conversation.turns, answer, ended)
        return self.within_limit(conversation, ids)

    def within_limit(self, conversation: Conversation, answer_ids: list[int]) -> list[int]:
        if len(answer_ids) > self._answer_limit(conversation):
            raise _too_long("the answer is too long", self._answer_limit(conversation), "answer")
        return answer_ids

    def _answer_limit(self, conversation: Conversation) -> int:
        return min(self._limits.max_tokens + 1, self.context - conversation.length)

    def _fit(self, loaded: LoadedModel, turns: list[Turn]) -> FittedPrompt:
        limit = min(self._limits.max_prompt_tokens, self.context - 1)
        try:
            fitted = encode_within(loaded, turns, limit)
        except ValueError as error:  # such as a processor's limit on an image's shape
            raise InputError(str(error)) from None
        if fitted.tokens > limit:
            raise _too_long(f"the prompt has {fitted.tokens} tokens", limit)
        return fitted

    def _encode(self, prompt: Prompt, files: list[bytes]) -> Conversation:
        attached = read_attachments(files, self._limits)
        left = iter(attached.pages)
        turns = [message.turn(left) for message in prompt.messages]
        if turns[0].role == "system":
            self._policy.check_system("".join(map(str, turns[0].parts)))
        loaded = self._loaded.with_template_args(prompt.template_args)
        self._policy.check_template_args(loaded.template_args)
        loaded = loaded if prompt.answer is None else loaded.for_answer(prompt.answer)
        if not prompt.for_upstream and "tool_calls" not in str(loaded.processor.chat_template):
            turns = tools_as_text(turns)
        mismatch = None
        try:
            fitted = self._fit(loaded, turns)
        except InputError as error:
            if not prompt.for_upstream or (plain := tools_as_text(turns)) == turns:
                raise
            # The upstream may have a template that takes tools. Its prompt must still be within our limits.
            fitted, mismatch = self._fit(loaded, plain), str(error)

        if not (prompt.wanted and (prompt.wanted.view or prompt.wanted.methods or prompt.wanted.second_look)):
            turns = [own._replace(parts=[x if isinstance(x, str) else _DROPPED for x in own.parts]) for own in turns]
        settings = {name: getattr(fitted.loaded, name) for name in ("resolution", "template_args", "skip_reasoning")}
        return Conversation(
            turns,
            fitted.inputs,
            changes={name: x for name, x in settings.items() if x != getattr(self._loaded, name)},
            thinking=opens_reasoning(loaded.tokenizer, fitted.inputs["input_ids"][0, -16:].tolist()),
            warnings=[*attached.notes, *([fitted.note] if fitted.note else [])],
            stand_ins=_stand_ins(prompt, files, attached, fitted) if prompt.for_upstream else {},
            mismatch=mismatch,
        )


def _stand_ins(prompt: Prompt, files: list[bytes], attached: Attached, fitted: FittedPrompt) -> dict[int, list[str]]:
    """An upstream must see what we score. So it gets as PNG images what we scaled, and what it may not read."""
    attachments = (part for message in prompt.messages for part in message.attachments)
    return {
        index: [data_url(fitted.loaded.fit(page) if fitted.note else page) for page in own]
        for index, (part, file, own) in enumerate(zip(attachments, files, attached.pages, strict=True))
        if fitted.note
        or attached.scaled
        or not (isinstance(part, ImagePart) and file.startswith(_READ_BY_ALL) and is_plain(file))
    }
