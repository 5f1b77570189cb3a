"""Putting a score into a reply, and keeping back an answer whose score abstains."""

from collections.abc import Mapping
from typing import Any, Generic, TypeVar

from uqkernels.serving.uncertainty import Uncertainty

_ABSTENTION = "The answer was withheld, because it is too likely to be wrong."


_WITHHELD_UNSCORED = "The answer was withheld, because it could not be scored."

Piece = TypeVar("Piece")


def with_score(choice: Mapping[str, Any], found: Uncertainty | None) -> dict[str, Any]:
    """An entry of a reply's `choices`, with the score in its `message`, or in its `delta` if it ends a stream.

    If the score abstains, the entry loses all that would give the answer away: its content, tool calls and
    log-probabilities, and any fields of an engine's own.
    """
    key = "message" if "message" in choice else "delta"
    if found is None:
        return dict(choice)
    if not found.get("abstained"):
        return {
            **choice,
            key: {**choice[key], "uncertainty": found},
            "logprobs": _beside(choice.get("logprobs"), found),
        }
    refusal = _WITHHELD_UNSCORED if "error" in found else _ABSTENTION
    reason = choice.get("finish_reason")
    return {
        **dict.fromkeys(choice),
        "index": choice.get("index", 0),
        key: {"role": "assistant", "content": None, "refusal": refusal, "uncertainty": found},
        "logprobs": _beside(None, found),
        "finish_reason": "stop" if reason == "tool_calls" else reason,
    }


def _beside(logprobs: Any, found: Uncertainty) -> dict[str, Any]:
    """A choice's `logprobs` with a copy of the score. It is the one object of a choice that LangChain keeps whole."""
    given = logprobs if isinstance(logprobs, dict) else {"content": [], "refusal": None}
    return {**given, "uncertainty": {name: x for name, x in found.items() if name != "view"}}


class Hold(Generic[Piece]):
    """Keeps back the pieces of each choice of a stream until its score is known, if the choice may yet abstain."""

    def __init__(self, holds: bool) -> None:
        self._holds = holds
        self._held: dict[int, list[Piece]] = {}

    def add(self, choice: int, piece: Piece) -> list[Piece]:
        """What may be sent now: `piece`, or nothing."""
        if self._holds:
            self._held.setdefault(choice, []).append(piece)
        return [] if self._holds else [piece]

    def release(self, choice: int, found: Uncertainty | None) -> list[Piece]:
        """What was kept back of a choice that has its score. It is dropped if the score abstains."""
        held = self._held.pop(choice, [])
        return [] if found and found.get("abstained") else held
