"""Tool calls that another engine has parsed out of an answer.

The model writes `{"name": "note", "arguments": {"total": 9}}` and the client gets `{"total": 9}`. So a value's path
and place differ between the two, and the function's name is no value at all.
"""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from uqkernels.claims.doubt import DoubtWeights, overall
from uqkernels.errors import InputError
from uqkernels.json_leaves import Leaf, find_leaves
from uqkernels.vauq.answer import Answer

_WRAPPER = re.compile(r"(\[\d+\])?\.?(?:arguments|parameters)(?![^.\[])")


@dataclass
class Received:
    """What a client has of one choice. `add` takes its message, or each of its deltas."""

    content: str = ""
    _arguments: dict[int, str] = field(default_factory=dict)

    def add(self, message: Mapping[str, Any]) -> None:
        self.content += message.get("content") or ""
        for place, call in enumerate(message.get("tool_calls") or ()):
            index, more = call.get("index", place), (call.get("function") or {}).get("arguments") or ""
            self._arguments[index] = self._arguments.get(index, "") + more

    @property
    def calls(self) -> list[str]:
        """The arguments of each call."""
        return list(self._arguments.values())

    @property
    def text(self) -> str:
        """What the claims' offsets index: the content, and then the arguments of each call."""
        return self.content + "".join(self.calls)


def _leaves(calls: Sequence[str]) -> Iterator[Leaf]:
    """With offsets into the joined `calls`. Several calls count as the items of one array."""
    before = 0
    for number, arguments in enumerate(calls):
        for path, start, stop, value in find_leaves(arguments, truncated=True):
            if len(calls) > 1:
                path = f"[{number}].{path}" if path[:1] not in ("", "[") else f"[{number}]{path}"
            yield Leaf(path, before + start, before + stop, value)
        before += len(arguments)


def as_arguments(paths: Collection[str], calls: Sequence[str]) -> dict[str, Leaf]:
    """From each of the `paths` in the model's text that is an argument, to the same value in `calls`."""
    leaves = list(_leaves(calls))
    wrapped = {path: (found[1] or "", path[found.end() :]) for path in paths if (found := _WRAPPER.match(path))}
    unwrapped = {
        path: place + rest if len(calls) > 1 else rest.removeprefix(".") for path, (place, rest) in wrapped.items()
    }
    for renamed in ({path: path for path in paths}, unwrapped):
        if list(renamed.values()) == [leaf.path for leaf in leaves]:
            return dict(zip(renamed, leaves, strict=True))
    raise InputError("the call's arguments are not JSON in the model's own text, so their tokens cannot be found")


def in_calls(answer: Answer, text: str, calls: Sequence[str], weights: DoubtWeights) -> Answer:
    """`answer` with `text`, which ends with the `calls`, as its text, and with their arguments as its only claims."""
    first, fields, claims = len(text) - sum(map(len, calls)), answer.fields, []
    for path, leaf in as_arguments(fields, calls).items():
        start, stop = first + leaf.start, first + leaf.stop
        # It is judged again, since a calibration knows fields by their names.
        claims.append(
            weights.judge(replace(fields[path], name=leaf.path, text=text[start:stop], start=start, stop=stop))
        )
    return replace(answer, text=text, claims=claims, doubt=overall(claims, answer.token_logprob))
