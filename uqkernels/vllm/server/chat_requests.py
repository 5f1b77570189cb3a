"""What our settings change in a request to vLLM's server, before vLLM makes its prompt."""

import base64
from typing import Any, NamedTuple

from rapidfuzz.distance import Prefix

from uqkernels.errors import UnsupportedError
from uqkernels.hf.models.chat import Turn
from uqkernels.serving.parameters import ParameterError
from uqkernels.serving.policy import Policy
from uqkernels.vllm.checkpoint import Checkpoint

_CHARACTERS_PER_TOKEN = 32  # more than any real text averages, so longer text is refused without tokenising it
_ANY_QUESTION = [Turn("user", ["Why?"])]


class GivenAnswer(NamedTuple):
    """An answer's tokens. If it has no reasoning, a thinking model's prompt must end in `closed` and not `opened`."""

    token_ids: list[int]
    opened: list[int]
    closed: list[int]

    def prompt(self, ids: list[int]) -> list[int]:
        kept = len(ids) - len(self.opened)
        return [*ids[:kept], *self.closed] if ids[kept:] == self.opened else ids


def _parts(message: dict[str, Any]) -> list[Any]:
    """A message's content as a list that can be changed in place. pydantic may have left an iterator there."""
    content = message.get("content") or []
    message["content"] = [{"type": "text", "text": content}] if isinstance(content, str) else list(content)
    message["content"] = [{"type": "text", "text": x} if isinstance(x, str) else x for x in message["content"]]
    return message["content"]


def _texts(message: dict[str, Any]) -> list[dict[str, Any]]:
    return [part for part in _parts(message) if isinstance(part.get("text"), str)]


class Prompter:
    """`chat` is the object behind vLLM's chat route."""

    def __init__(self, checkpoint: Checkpoint, policy: Policy, chat: Any) -> None:
        self._loaded, self._policy, self._chat, self._longest = checkpoint.loaded, policy, chat, checkpoint.max_length
        if isinstance(self._loaded.resolution, int) and "size" not in checkpoint.image_options:
            raise UnsupportedError(
                f"vLLM's server cannot scale images to a resolution of {self._loaded.resolution}: use native, and "
                "limit their size with --mm-processor-kwargs"
            )

    def _template_args(self, request: Any) -> dict[str, Any]:
        given = self._chat._effective_chat_template_kwargs(request)
        return dict(self._loaded.with_template_args({x: y for x, y in given.items() if y is not None}).template_args)

    def adapt(self, request: Any) -> None:
        """Adds the system prompt, the template's arguments and the instruction. A calibration refuses any others."""
        loaded, messages = self._loaded, request.messages
        if not all(isinstance(message, dict) for message in messages):  # vLLM's type also lets in Harmony's messages
            raise ParameterError("each message needs a role", "messages")
        if loaded.template_args:
            request.chat_template_kwargs = {**loaded.template_args, **(request.chat_template_kwargs or {})}
        has_system = bool(messages) and messages[0].get("role") in ("system", "developer")
        if self._policy.calibration is not None and messages:
            self._policy.check_template_args(self._template_args(request))
            if has_system:
                self._policy.check_system("".join(part["text"] for part in _texts(messages[0])))
            if messages[-1].get("role") == "user" and (texts := _texts(messages[-1])):
                texts[-1]["text"] = self._policy.instructed(texts[-1]["text"])
        if loaded.system and not has_system:
            messages.insert(0, {"role": "system", "content": loaded.system})

    def warnings(self, request: Any) -> list[str]:
        """vLLM's own parameters that take a request outside the calibration."""
        names = ("mm_processor_kwargs", "media_io_kwargs", "chat_template", "truncate_prompt_tokens")
        changed = [name for name in names if getattr(request, name, None)] if self._policy.calibration else []
        return [f"the calibration was not fitted with this request's {name}" for name in changed]

    def photos(self, request: Any) -> list[bytes]:
        """The request's images, for a view. vLLM does not keep those that it fetches."""
        images = [part["image_url"] for own in request.messages for part in _parts(own) if "image_url" in part]
        urls = [image.get("url") if isinstance(image, dict) else image for image in images]
        try:
            if not request.mm_processor_kwargs and all(str(url).startswith("data:") for url in urls):
                return [base64.b64decode(str(url).partition(",")[2]) for url in urls]
        except ValueError:
            pass
        raise ParameterError("a view needs images in data URLs, and no mm_processor_kwargs", "uncertainty.view")

    def given_answer(self, request: Any, name: str) -> GivenAnswer:
        """`name` is the parameter in which the client sent it."""
        if len(request.answer) > self._longest * _CHARACTERS_PER_TOKEN:
            raise ParameterError(f"the {name} is too long: the limit is {self._longest} tokens", name)
        if not request.answer.strip():
            raise ParameterError(f"the {name} is empty", name)
        if not request.messages or request.messages[-1].get("role") == "assistant":
            raise ParameterError("the last message must be the user's, or a tool's result", "messages")
        plain = self._loaded.with_template_args(self._template_args(request))
        loaded = plain.for_answer(request.answer)
        opened, closed = (
            own.tokenizer(own.chat.prompt(_ANY_QUESTION), add_special_tokens=False).input_ids for own in (plain, loaded)
        )
        same = Prefix.similarity(opened, closed)
        return GivenAnswer(loaded.reply_ids(_ANY_QUESTION, request.answer), opened[same:], closed[same:])
