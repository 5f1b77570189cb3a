"""A model's chat template: a conversation as text, and a given answer as the tokens that would have been generated.

Many templates write a past answer differently from how they open a new one. LLaVA-OneVision's puts a space after
"assistant" only in past turns, and Qwen3.5's opens a new answer with `<think>`. So the prompt always comes from the
template's own opening, and a past turn is read only to learn what goes before and after an answer's text.
"""

import functools
import itertools
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jinja2
from PIL import Image
from torch.utils._pytree import tree_leaves
from transformers.utils.chat_template_utils import _get_template_variables

from uqkernels.errors import InputError, UnsupportedError
from uqkernels.text.alignment import REASONING

_TEXT_OF = {"system": "system prompt", "user": "question", "assistant": "answer"}
_OPENING, _CLOSING = REASONING
_MARK = "\ue000answer\ue000"  # private-use characters, which no template changes
# transformers gives these to every template itself.
_RESERVED = {"messages", "add_generation_prompt", "continue_final_message", "chat_template", "tokenize"}


class Turn(NamedTuple):
    """One message. `extra` holds any other keys that the template should see, such as `name` or `tool_calls`."""

    role: str
    parts: Sequence[str | Image.Image]
    extra: Mapping[str, Any] | None = None


_ANY_QUESTION = (Turn("user", ["Why?"]),)


def control_tokens(tokenizer: Any) -> re.Pattern[str]:
    """Matches the special tokens, which must not come from a user's or a model's text."""
    tokens = (token.content for token in tokenizer.added_tokens_decoder.values() if token.special)
    return re.compile("|".join(map(re.escape, tokens)) or "(?!)")


def template_variables(processor: Any) -> frozenset[str]:
    """The names that the processor's chat template reads and that a user may set, such as `enable_thinking`."""
    template = getattr(processor, "chat_template", None)
    template = template.get("default") if isinstance(template, dict) else template
    if not template or not hasattr(processor, "tokenizer"):
        return frozenset()
    return _get_template_variables(template) - _RESERVED - set(processor.tokenizer.SPECIAL_TOKENS_ATTRIBUTES)


def has_reasoning(answer: str, ended: bool) -> bool:
    """Whether a thinking model's answer holds its reasoning. One that was cut off may hold nothing else."""
    return _CLOSING in answer or answer.lstrip().startswith(_OPENING) or not ended


@dataclass(frozen=True)
class ChatTemplate:
    """The template of `processor`, with a default `system` prompt and the template's own `arguments`.

    With `skip_reasoning`, a thinking model's prompt ends with an empty block of reasoning, so the answer comes next.
    """

    processor: Any
    system: str | None = None
    arguments: Mapping[str, Any] = field(default_factory=dict)
    skip_reasoning: bool = False

    @functools.cached_property
    def _control_token(self) -> re.Pattern[str]:
        return control_tokens(self.processor.tokenizer)

    def _check(self, what: str, value: Any, allowed: Collection[str] = ()) -> None:
        """Refuse a control token in any string of `value`, its dictionaries' keys included."""
        for leaf in tree_leaves(value, lambda x: isinstance(x, Mapping)):
            if isinstance(leaf, Mapping):
                self._check(what, list(leaf.items()), allowed)
            elif isinstance(leaf, str):
                for found in self._control_token.findall(leaf):
                    if found not in allowed:
                        raise InputError(f"the {what} holds {found}, which this model reads as a control token")

    def _message(self, turn: Turn) -> dict[str, Any]:
        text = "".join(part for part in turn.parts if isinstance(part, str))  # joined, as the template will join them
        allowed = REASONING if turn.role == "assistant" else ()
        self._check(_TEXT_OF.get(turn.role, f"{turn.role} message"), [text, turn.extra], allowed)
        content = [{"type": "text", "text": x} if isinstance(x, str) else {"type": "image"} for x in turn.parts]
        return {**(turn.extra or {}), "role": turn.role, "content": content}

    def _render(self, turns: Sequence[Turn], open_answer: bool) -> str:
        if not getattr(self.processor, "chat_template", None):
            raise UnsupportedError("this model has no chat template to put a question in")
        if self.system and turns[0].role != "system":
            turns = [Turn("system", [self.system]), *turns]
        messages = list(map(self._message, turns))
        for name, value in self.arguments.items():
            self._check(f"template argument {name}", value)
        try:
            return self.processor.apply_chat_template(messages, add_generation_prompt=open_answer, **self.arguments)
        except (jinja2.TemplateError, TypeError) as error:  # a TypeError is from an argument of the wrong type
            raise InputError(f"this model's chat template refuses the conversation: {error}") from None

    def _around_answer(self, turns: Sequence[Turn], later: Sequence[Turn] = ()) -> tuple[str, str]:
        """The text before and after an answer to `turns`, when that answer is a past turn."""
        before, found, after = self._render([*turns, Turn("assistant", [_MARK]), *later], False).rpartition(_MARK)
        return (before, after) if found else ("", "")  # a template for one turn only shows no answers

    def _lead(self, turns: Sequence[Turn], prompt: str) -> str:
        """What the model writes between `prompt` and the first word of an answer that has no reasoning."""
        before, _ = self._around_answer(turns)
        lead = before[len(before.rstrip()) :] if not prompt[-1:].isspace() else ""
        if before.startswith(prompt):
            lead = before[len(prompt) :]
        return f"\n{_CLOSING}\n\n" if prompt.rstrip().endswith(_OPENING) and _CLOSING not in lead else lead

    def prompt(self, turns: Sequence[Turn]) -> str:
        """The conversation, up to where the model's answer begins."""
        prompt = self._render(turns, True)
        lead = self._lead(turns, prompt) if self.skip_reasoning else ""
        return prompt + lead if _CLOSING in lead else prompt

    def _ids(self, text: str) -> list[int]:
        return self.processor.tokenizer(text, add_special_tokens=False, verbose=False).input_ids

    def _ids_after(self, context: str, text: str) -> list[int]:
        """The tokens of `text`, given that `context` is already tokens."""
        # The second is for white space that would merge across the join. Alone, `text` might gain a leading space.
        for start in (context, self.processor.tokenizer.eos_token or ""):
            known, whole = self._ids(start), self._ids(start + text)
            if whole[: len(known)] == known:
                return whole[len(known) :]
        return self._ids(text)

    def closing_ids(self, ends: Sequence[int], turns: Sequence[Turn] = _ANY_QUESTION) -> list[int]:
        """The tokens with which the model ends its turn. `ends` are those at which generation is set to stop."""
        tokenizer = self.processor.tokenizer
        special = {*ends, *(index for index, token in tokenizer.added_tokens_decoder.items() if token.special)}
        after = self._ids_after(".", self._around_answer(turns)[1])
        first = next((index for index, token in enumerate(after) if token in special), None)
        if first is not None:  # Aya closes its response, and then its turn
            run = itertools.takewhile(lambda index: after[index] in special, range(first, len(after)))
            return after[: 1 + next((index for index in run if after[index] in ends), first)]
        # GLM has no closing token: it stops at the one that opens the user's next turn.
        opener = self._ids_after(".", self._around_answer(turns, _ANY_QUESTION)[1].lstrip())[:1]
        default = list(ends[:1]) or [token for token in [tokenizer.eos_token_id] if token is not None]
        return opener if opener and opener[0] in ends else default

    def reply_ids(self, turns: Sequence[Turn], answer: str, ends: Sequence[int], ended: bool = True) -> list[int]:
        """`answer` as the tokens that follow `prompt(turns)`, with the turn's end token if it `ended`."""
        if not (answer := answer.strip()):
            raise InputError("the answer is empty")
        self._check("answer", answer, REASONING)
        prompt = self.prompt(turns)
        lead = self._lead(turns, prompt)
        if _CLOSING in lead and has_reasoning(answer, ended):
            lead = ""
        if prompt.rstrip().endswith(_OPENING):
            answer = answer.removeprefix(_OPENING).lstrip()
        return self._ids_after(prompt, lead + answer) + (self.closing_ids(ends, turns) if ended else [])
