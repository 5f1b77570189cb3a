"""From a request's messages to the model's inputs. Every limit is checked before the work that it bounds."""

import asyncio
import base64
import copy
import io
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import httpx
from PIL import Image

from uqkernels.errors import InputError
from uqkernels.hf.models.loading import LoadedModel, Turn
from uqkernels.images import read_image
from uqkernels.serving.protocol import ApiError, ImagePart, Message
from uqkernels.serving.settings import Settings

_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")  # some of Pillow's other readers run outside programs
_CHARACTERS_PER_TOKEN = 32  # more than any real text averages, so longer text is refused without tokenising it


@dataclass(frozen=True)
class Conversation:
    turns: list[Turn]
    inputs: Any  # the processor's output, for a batch of this one alone

    @property
    def length(self) -> int:
        return self.inputs["input_ids"].shape[1]

    @property
    def images(self) -> list[Image.Image]:
        return [part for turn in self.turns for part in turn.parts if isinstance(part, Image.Image)]


def _on_new_thread(work: Callable[..., Conversation], *args: Any) -> Conversation:
    """Runs `work` on a thread that then ends, and its OpenMP threads with it.

    While a second team of OpenMP threads exists, even an idle one, libgomp makes the model's team sleep between
    operators where it would otherwise spin. That makes decoding on a CPU a sixth slower.
    """
    with ThreadPoolExecutor(1, "uqkernels-images") as thread:
        return thread.submit(work, *args).result()


class Intake:
    """Reads requests, on a thread and with a tokenizer of its own, since threads cannot share a fast tokenizer."""

    def __init__(self, loaded: LoadedModel, settings: Settings) -> None:
        self._loaded = replace(loaded, processor=copy.deepcopy(loaded.processor))
        self._settings, self._limits = settings, settings.limits
        self._thread = ThreadPoolExecutor(1, "uqkernels-intake")
        self._client = httpx.AsyncClient(timeout=None, headers={"Accept-Encoding": "identity"})
        text = loaded.model.config.get_text_config(decoder=True)
        self.context: int = getattr(text, "max_position_embeddings", None) or 2**31

    async def close(self) -> None:
        await self._client.aclose()
        self._thread.shutdown(cancel_futures=True)

    async def read(self, messages: list[Message]) -> Conversation:
        if messages[-1].role != "user":
            raise ApiError(400, "the last message must be the user's", "messages")
        parts = [part for message in messages for part in message.content]
        urls = [part.image_url.url for part in parts if isinstance(part, ImagePart)]
        if len(urls) > self._limits.max_images:
            raise ApiError(400, f"there are {len(urls)} images, and the limit is {self._limits.max_images}", "messages")
        size = sum(len(getattr(part, "text", "")) + _CHARACTERS_PER_TOKEN for part in parts)
        if size > self._limits.max_prompt_tokens * _CHARACTERS_PER_TOKEN:
            raise self._too_long("the prompt is too long", self._limits.max_prompt_tokens)
        files = [await self._bytes(url) for url in urls]
        return await asyncio.wrap_future(self._thread.submit(_on_new_thread, self._encode, messages, files))

    async def reply_ids(self, conversation: Conversation, answer: str, ended: bool = True) -> list[int]:
        limit = min(self._limits.max_tokens + 1, self.context - conversation.length)
        if len(answer) <= limit * _CHARACTERS_PER_TOKEN:
            job = self._thread.submit(self._loaded.reply_ids, conversation.turns, answer, ended)
            if len(ids := await asyncio.wrap_future(job)) <= limit:
                return ids
        raise self._too_long("the answer is too long", limit, "answer")

    def _too_long(self, what: str, limit: int, param: str = "messages") -> ApiError:
        return ApiError(400, f"{what}: the limit is {limit} tokens", param, "context_length_exceeded")

    async def _bytes(self, url: str) -> bytes:
        if url[:5].lower() == "data:":
            kind, _, data = url.partition(",")
            try:
                if kind.lower().endswith(";base64"):
                    return base64.b64decode(data)
            except ValueError:
                pass
            raise ApiError(400, "an image's data URL must hold base64", "messages")
        try:
            address = httpx.URL(url)
            if address.scheme not in ("http", "https") or address.netloc.decode() not in self._settings.image_hosts:
                raise ApiError(400, "an image must be a data URL, or on a host that this server lists", "messages")
            async with asyncio.timeout(self._limits.read_timeout):
                return await self._fetch(address)
        except (httpx.HTTPError, httpx.InvalidURL, TimeoutError, ValueError) as error:
            raise ApiError(400, f"cannot fetch an image: {type(error).__name__}", "messages") from None

    async def _fetch(self, address: httpx.URL) -> bytes:
        # No redirect is followed, since it could leave the listed hosts.
        async with self._client.stream("GET", address) as response:
            if response.status_code != 200:
                raise ApiError(400, f"cannot fetch an image: its host answered {response.status_code}", "messages")
            data = bytearray()
            async for piece in response.aiter_raw():
                data += piece
                if len(data) > self._limits.max_bytes:
                    raise ApiError(413, f"an image is over the limit of {self._limits.max_bytes} bytes", "messages")
            return bytes(data)

    def _encode(self, messages: list[Message], files: list[bytes]) -> Conversation:
        images, room = [], self._limits.max_pixels
        for number, file in enumerate(files, 1):
            images.append(image := read_image(io.BytesIO(file), f"image {number}", room, _FORMATS))
            room -= image.width * image.height
        left = iter(images)
        turns = [
            Turn(
                "system" if message.role == "developer" else message.role,
                [next(left) if isinstance(part, ImagePart) else part.text for part in message.content],
            )
            for message in messages
        ]
        if self._settings.calibration is not None and turns[0].role == "system":
            self._settings.calibration.adopt("system", "".join(map(str, turns[0].parts)))
        try:
            conversation = Conversation(turns, self._loaded.encode([turns]))
        except ValueError as error:  # such as a processor's limit on an image's shape
            raise InputError(str(error)) from None
        limit = min(self._limits.max_prompt_tokens, self.context - 1)
        if conversation.length > limit:
            raise self._too_long(f"the prompt has {conversation.length} tokens", limit)
        return conversation
