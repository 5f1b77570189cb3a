"""Tool calls that another engine has parsed out of an answer.

The model writes `{"name": "note", "arguments": {"total": 9}}` and the client gets `{"total": 9}`. So a value's path
and place differ between the two, and the function's name is no value at all.
"""

import contextlib
import json
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from uqkernels.errors import InputError
from uqkernels.scoring.answer import Answer
from uqkernels.scoring.claims.claim import Claim
from uqkernels.scoring.claims.doubt import DoubtWeights, overall
from uqkernels.scoring.fields.shape import Shape
from uqkernels.scoring.parts import Part
from uqkernels.text.json_leaves import Leaf, find_leaves

_BARE = re.compile(r"(?:\[\d+\])?")
_WRAPPED = re.compile(_BARE.pattern + r"\.?(?:arguments|parameters)(?=[.\[])")


@dataclass
class Received:
    """What a client has of one choice. `add` takes the choice whole, or each of its chunks."""

    content: str = ""
    _arguments: dict[int, str] = field(default_factory=dict)

    def add(self, choice: Mapping[str, Any]) -> None:
        message = choice.get("message") or choice.get("delta") or {}
        self.content += message.get("content") or ""
        for place, call in enumerate(message.get("tool_calls") or ()):
            index = place if choice.get("message") else call.get("index") or 0
            more = (call.get("function") or {}).get("arguments") or ""
            self._arguments[index] = self._arguments.get(index, "") + more

    @property
    def calls(self) -> list[str]:
        """The arguments of each call."""
        return list(self._arguments.values())

    @property
    def text(self) -> str:
        """What the claims' offsets index: the content, and then the arguments of each call."""
        return self.content + "".join(self.calls)


def _values(calls: Sequence[str], cut_off: bool) -> Iterator[list[Leaf]]:
    """The complete values of each call, with offsets into the joined `calls`."""
    before = 0
    for number, arguments in enumerate(calls, 1):
        try:
            leaves = find_leaves(arguments, truncated=True)
        except InputError:
            if arguments.strip() and not (cut_off and number == len(calls)):
                raise
            leaves = []
        yield [own._replace(start=before + own.start, stop=before + own.stop) for own in leaves if own.path]
        before += len(arguments)


def _objects(paths: Collection[str]) -> list[dict[str, str]]:
    """Each object of the model's that may be a call's arguments, as a map from its inner paths to the whole ones."""
    objects: dict[str, dict[str, str]] = defaultdict(dict)
    for opening in (_WRAPPED, _BARE):
        for path in paths:
            if found := opening.match(path):
                objects[found[0]][path[found.end() :].removeprefix(".")] = path
    return list(objects.values())


def _spells(text: str, value: Any) -> bool:
    """A parser may write a value anew, with other escapes. `text` has no quotes around it, unless it is empty."""
    with contextlib.suppress(ValueError):
        return bool(json.loads(f'"{text}"' if isinstance(value, str) and value else text) == value)
    return False


def as_arguments(written: Mapping[str, Claim | Part], calls: Sequence[str], cut_off: bool) -> dict[str, Leaf]:
    """From the path of each `written` value that is an argument, to the same value in `calls`.

    Several calls count as the items of one array. Each takes the first object that has all its paths and values.
    """
    unused, pairs = _objects(written), {}
    for number, leaves in enumerate(_values(calls, cut_off)):
        if not leaves:
            continue
        for own in unused:
            if all(x.path in own and _spells(written[own[x.path]].text, x.value) for x in leaves):
                break
        else:
            raise InputError("a call's arguments cannot be found as JSON in the model's own text")
        unused.remove(own)
        for leaf in leaves:
            item = f"[{number}]{leaf.path}" if leaf.path.startswith("[") else f"[{number}].{leaf.path}"
            pairs[own[leaf.path]] = leaf._replace(path=item) if len(calls) > 1 else leaf
    return pairs


def in_calls(answer: Answer, text: str, calls: Sequence[str], weights: DoubtWeights, shape: Shape | None) -> Answer:
    """`answer` with `text`, which ends with the `calls`, as its text, and with their arguments as its only claims."""
    first, fields, cut_off, claims = len(text) - sum(map(len, calls)), answer.fields, bool(answer.truncated), []
    for path, leaf in as_arguments(fields, calls, cut_off).items():
        start, stop = first + leaf.start, first + leaf.stop
        # It is judged again, since a calibration knows fields by their names.
        claims.append(
            weights.judge(replace(fields[path], name=leaf.path, text=text[start:stop], start=start, stop=stop))
        )
    lacking = shape is not None and any(shape.missing([x.path for x in own]) for own in _values(calls, cut_off))
    return replace(answer, text=text, claims=claims, doubt=1.0 if lacking else overall(claims, answer.token_logprob))
