"""Scoring an answer that an upstream engine generated, and checking that it saw the input that we did."""

import asyncio
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from uqkernels.errors import UnsupportedError
from uqkernels.hf.observe.tracing import check_answers
from uqkernels.scoring.answer import Answer
from uqkernels.serving.calls import Received
from uqkernels.serving.intake import Conversation
from uqkernels.serving.options import ScoreOptions, asks_for_json, required_shape
from uqkernels.serving.protocol import RelayedRequest
from uqkernels.serving.resizing import ResizingCheck
from uqkernels.serving.scoring import Unscored
from uqkernels.serving.service import Service
from uqkernels.serving.uncertainty import Uncertainty, token_texts, with_warnings
from uqkernels.text.alignment import REASONING, align

# With these the upstream builds a prompt that we cannot, unless they have the value given here.
_CHANGE_THE_PROMPT: dict[str, Any] = {
    "functions": [], "documents": [], "chat_template": None, "mm_processor_kwargs": {}, "truncate_prompt_tokens": None,
    "continue_final_message": False, "add_generation_prompt": True, "add_special_tokens": False, "echo": False,
}  # fmt: skip
# Parts of a reply that the upstream takes out of its text. Without them, the text cannot be scored as generated.
_OUTSIDE_THE_TEXT = ("reasoning", "reasoning_content", "tool_calls")
# With these an engine rules tokens out before it takes its log-probabilities.
_CONSTRAINTS = ("structured_outputs", "guided_json", "guided_regex", "guided_choice", "guided_grammar", "regex", "ebnf")
# Some engines take their log-probabilities after these, unless they have one of the values given here.
_RESHAPE: dict[str, tuple[Any, ...]] = {
    "temperature": (0, 1), "repetition_penalty": (1,), "frequency_penalty": (0,), "presence_penalty": (0,),
    "logit_bias": ({},),
}  # fmt: skip
# How far a token's log-probability may be from the upstream's, in float32 and in 16 bits. See docs/proxy.md.
_TOLERANCE, _HALF_TOLERANCE = 0.005, 0.5


@dataclass
class UpstreamChoice:
    """All that the upstream has said of one choice. `add` takes the choice whole, or each of its chunks."""

    received: Received = field(default_factory=Received)
    outside: set[str] = field(default_factory=set)
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[dict[str, Any]] = field(default_factory=list)
    last: dict[str, Any] = field(default_factory=dict)  # the choice or chunk that has `finish_reason`

    def add(self, choice: Mapping[str, Any]) -> None:
        message = choice.get("message") or choice.get("delta") or {}
        self.received.add(choice)
        self.outside.update(name for name in _OUTSIDE_THE_TEXT if message.get(name))
        self.token_ids += choice.get("token_ids") or ()
        self.logprobs += (choice.get("logprobs") or {}).get("content") or ()
        if choice.get("finish_reason"):
            self.last = dict(choice)

    @property
    def stopped_by(self) -> int | str | None:
        """The token or the stop string that ended it, as vLLM or SGLang names it. vLLM names no ordinary end token."""
        return self.last.get("stop_reason", self.last.get("matched_stop"))

    def ended(self, has_stop: bool) -> bool:
        """Whether a token ended it. If the upstream does not say, a stop string of the request's may have."""
        if self.last.get("finish_reason") not in ("stop", "tool_calls"):
            return False
        is_known = "stop_reason" in self.last or self.stopped_by is not None
        return not isinstance(self.stopped_by, str) if is_known else not has_stop


class UpstreamScorer:
    """Scores one request's answers. It starts the prefill when it is made."""

    def __init__(
        self,
        service: Service,
        request: RelayedRequest,
        wanted: ScoreOptions,
        conversation: Conversation,
        resizing: ResizingCheck | None = None,
    ) -> None:
        self._resizing = resizing if any(message.attachments for message in request.messages) else None
        self._service, self._body, self.wanted, self._conversation = service, request.body, wanted, conversation
        self._prefill = asyncio.create_task(self._run_prefill())

    def cancel(self) -> None:
        self._prefill.cancel()

    async def _run_prefill(self) -> Any:
        """Returns the recorded prompt, or the exception that says why it could not be recorded."""
        service, conversation = self._service, self._conversation
        if changed := [name for name, x in _CHANGE_THE_PROMPT.items() if self._body.get(name) not in (None, x)]:
            return UnsupportedError(f"{changed[0]} changes the upstream's prompt in a way that we cannot follow")
        if conversation.mismatch:
            return UnsupportedError(conversation.mismatch)
        try:
            return await service.worker.call(
                lambda: service.scoring.prefill(conversation, self.wanted), conversation.size
            )
        except Exception as error:
            return error

    async def __call__(self, upstream: UpstreamChoice, usage: Any, prompt_ids: Any) -> Uncertainty:
        """`usage` and `prompt_ids` are the upstream's, or None."""
        service, conversation = self._service, self._conversation
        try:
            if isinstance(prefill := await self._prefill, Exception):
                raise prefill
            ended = upstream.ended(bool(self._body.get("stop")))
            (ids,) = check_answers(prefill.engine.anatomy, [await self._answer_ids(upstream, ended)], 1)
            found = await service.worker.call(
                lambda: service.scoring.given(prefill, self._unscored(upstream, ids, ended))
            )
        except Exception as error:
            found = service.scoring.failed(error, self.wanted)
        others = [*conversation.warnings, *service.scoring.policy.warnings(self._body)]
        amiss = self._prompt_warnings(usage, prompt_ids)
        is_exact = service.loaded.model.dtype == torch.float32 and self._has_raw_logprobs(upstream)
        if self._resizing and upstream.logprobs and not (amiss or is_exact or "error" in found):
            amiss = await self._resizing.warnings(self._body.get("model"))
        return with_warnings(found, [*amiss, *others])

    async def _answer_ids(self, upstream: UpstreamChoice, ended: bool) -> list[int]:
        intake = self._service.intake
        if upstream.token_ids:
            return intake.within_limit(self._conversation, upstream.token_ids)
        if upstream.outside:
            raise UnsupportedError(f"the upstream moved part of its answer into {min(upstream.outside)}")
        ids = await intake.reply_ids(self._conversation, upstream.received.content, ended)
        return [*ids[:-1], upstream.stopped_by] if ended and isinstance(upstream.stopped_by, int) else ids

    def _unscored(self, upstream: UpstreamChoice, ids: list[int], ended: bool) -> Unscored:
        """This runs on the model's thread, since it uses that thread's tokenizer."""
        unsent = 0
        if upstream.token_ids and isinstance(
            stop := upstream.stopped_by, str
        ):  # the tokens then spell the stop string too
            text = align(self._service.loaded.tokenizer, ids, keep=REASONING).text
            unsent = len(text) - text.rfind(stop) if stop in text else 0
        seed, limit = self._body.get("seed"), self._body.get("max_completion_tokens") or self._body.get("max_tokens")
        return Unscored(
            self._conversation, self.wanted, ids, upstream.received.text, ended,
            seed if isinstance(seed, int) else 0, limit if isinstance(limit, int) else None, unsent,
            required_shape(self._body), lambda answer: self._logprob_warnings(upstream, answer),
            upstream.received.calls,
        )  # fmt: skip

    def _prompt_warnings(self, usage: Any, prompt_ids: Any) -> list[str]:
        theirs, ours = (usage or {}).get("prompt_tokens"), self._conversation.length
        if theirs and theirs != ours:
            return [
                f"the upstream counted {theirs} prompt tokens and we counted {ours}: "
                "it saw another prompt or image resolution, so this score describes another input"
            ]
        if prompt_ids and prompt_ids != self._conversation.inputs["input_ids"][0].tolist():
            return ["the upstream's prompt has other tokens than ours, so this score describes another input"]
        return []

    def _has_raw_logprobs(self, upstream: UpstreamChoice) -> bool:
        """Whether the upstream's log-probabilities are the model's own, which ours are."""
        if asks_for_json(self._body) or any(map(self._body.get, _CONSTRAINTS)):
            return False
        if "stop_reason" in upstream.last:  # vLLM takes them before any temperature or penalty
            return True
        body = {**self._service.sampling_defaults, **{name: x for name, x in self._body.items() if x is not None}}
        return all(body.get(name) in (None, *neutral) for name, neutral in _RESHAPE.items())

    def gaps(self, upstream: UpstreamChoice, token_ids: Sequence[int], ours: Sequence[float]) -> list[float]:
        """How far our log-probabilities are from the upstream's, where they can be compared. For the model's thread."""
        if not self._has_raw_logprobs(upstream):
            return []
        entries = upstream.logprobs
        if not upstream.token_ids and len(token_ids) - len(entries) not in (0, 1):  # ours are tokenised again
            texts = zip(entries, token_texts(self._service.loaded.tokenizer, token_ids), strict=False)
            entries = [
                x for x, _ in itertools.takewhile(lambda x: str(x[0].get("token")).strip() == x[1].strip(), texts)
            ]
        pairs = zip((entry.get("logprob") for entry in entries), ours, strict=False)
        return [abs(x - y) for x, y in pairs if isinstance(x, int | float) and x > -9999]

    def _logprob_warnings(self, upstream: UpstreamChoice, answer: Answer) -> list[str]:
        gap = max(self.gaps(upstream, answer.token_ids, answer.token_logprob), default=0.0)
        if gap <= (_TOLERANCE if self._service.loaded.model.dtype == torch.float32 else _HALF_TOLERANCE):
            return []
        return [
            f"a token's log-probability differs from the upstream's by {gap:.3f}: it resized the image differently, "
            "or has another prompt, precision or weights, so this score describes another input"
        ]
