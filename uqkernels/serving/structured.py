"""Answers that must be JSON: `response_format`, and tool calls that the request forces.

The model writes one text, which is scored like any other. For a single function that text is its arguments. For a
choice among several it is `{"name": "f", "arguments": {...}}`. A `Writer` then puts its pieces where OpenAI does.
"""

import json
import re
import uuid
from dataclasses import dataclass
from typing import Any

from uqkernels.errors import InputError
from uqkernels.scoring.fields.loops import has_closed_loop
from uqkernels.scoring.fields.shape import Shape
from uqkernels.serving.parameters import ParameterError
from uqkernels.serving.protocol import ChatRequest, Function, NamedChoice
from uqkernels.serving.uncertainty import Uncertainty
from uqkernels.text.alignment import REASONING

_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}
_OTHER_KEYS = {"additionalProperties", "patternProperties", "$ref", "allOf", "anyOf", "oneOf"}  # these can allow some
_CALL_OPENING = re.compile(r'\s*\{"name": "([^"]*)", "arguments": ')  # as `Shape.of_call` spaces it
_ARGUMENTS = re.compile(r"arguments(?:\.|(?=\[))")  # the start of an argument's path within such a call


@dataclass(frozen=True)
class Structure:
    """The JSON that an answer must be. With `functions`, it is a call to one of them."""

    shape: Shape
    functions: tuple[Function, ...] = ()

    @classmethod
    def of(cls, request: ChatRequest) -> "Structure | None":
        """None for an answer in free text."""
        functions, form = _forced_functions(request), request.response_format
        if form.type == "json_schema" and form.json_schema is None:
            raise ParameterError("a response_format of json_schema needs its json_schema", "response_format")
        try:
            schemas = {own.name: _parameters(own) for own in functions}
            if len(functions) > 1:
                return cls(Shape.of_call(schemas), functions)
            if functions:
                return cls(Shape.of_any(schemas[functions[0].name]), functions)
            given = form.json_schema.schema_ if form.type == "json_schema" and form.json_schema else None
            return None if form.type == "text" else cls(Shape.of_any(given or {"type": "object"}))
        except InputError as error:
            raise ParameterError(str(error), "tools" if functions else "response_format") from None

    @property
    def tools(self) -> list[dict[str, Any]]:
        """The functions, as a chat template takes them."""
        return [{"type": "function", "function": own.model_dump(exclude_none=True)} for own in self.functions]

    def instruction(self) -> str:
        """What tells the model of the functions, if its chat template has no place for tools."""
        listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in self.tools)
        if len(self.functions) == 1:
            return f"Answer in JSON, with the arguments for this function:\n{listed}"
        return f"Answer in JSON, with the name and the arguments of one of these functions:\n{listed}"


def _parameters(function: Function) -> dict[str, Any]:
    """Clients describe a function that takes nothing by empty `properties`, which as a schema would allow any key."""
    given = function.parameters or {}
    lists_none = not given or (given.get("properties") == {} and not given.keys() & _OTHER_KEYS)
    return _NO_PARAMETERS if lists_none else given


def _forced_functions(request: ChatRequest) -> tuple[Function, ...]:
    functions, choice = {tool.function.name: tool.function for tool in request.tools}, request.tool_choice
    if isinstance(choice, NamedChoice):
        if choice.function.name not in functions:
            raise ParameterError("tool_choice names a function that is not among the tools", "tool_choice")
        return (functions[choice.function.name],)
    if choice == "required" and not functions:
        raise ParameterError("a tool_choice of required needs tools", "tool_choice")
    return tuple(functions.values()) if choice == "required" else ()


class Writer:
    """Turns one choice's text, as it arrives, into a message or the deltas of one.

    If the answer must be JSON and starts inside a model's reasoning (`thinking`), the reasoning goes to
    `reasoning_content`, since a client will parse the rest.
    """

    def __init__(self, structure: Structure | None, thinking: bool, streaming: bool) -> None:
        self._names = [own.name for own in structure.functions] if structure else []
        self._thinking, self._streaming = thinking and structure is not None, streaming
        self._is_json, self._text = structure is not None, ""
        self._waiting = ""  # text that has arrived and has not been sent
        self._start = 0  # how much text came before the content or the arguments
        self._name: str | None = None

    def add(self, text: str, last: bool = False, ended: bool = False) -> dict[str, Any]:
        """The fields that `text` adds. `last` says that no more will come, and `ended` that nothing was cut off."""
        self._text += text
        self._waiting += text
        fields = self._reasoning(last) if self._thinking else {}
        if self._thinking or not self._names:
            content = "" if self._thinking else self._take(len(self._waiting))
            return {**fields, "content": content} if content else fields
        return {**fields, **self._call(last, ended)}

    def finish_reason(self, reason: str, ended: bool) -> str:
        if self._is_json and has_closed_loop(self._text[self._start :]):  # the JSON is whole, but that value is not
            return "length"
        return "tool_calls" if self._name is not None and ended else reason

    def placed(self, found: Uncertainty) -> Uncertainty:
        """`found`, with its claims' offsets and its fields' paths counted from the content or the arguments."""
        found, start, among_several = dict(found), self._start, len(self._names) > 1

        def path(name: str) -> str:
            return name[opening.end() :] if among_several and (opening := _ARGUMENTS.match(name)) else name

        if found.get("claims"):
            found["claims"] = [
                {**own, "name": path(own["name"]), "start": own["start"] - start, "stop": own["stop"] - start}
                for own in found["claims"]
                if own["start"] >= start
            ]
        if found.get("fields") and among_several:
            found["fields"] = {path(name): own for name, own in found["fields"].items() if name != "name"}
        return found

    def _take(self, count: int) -> str:
        taken, self._waiting = self._waiting[:count], self._waiting[count:]
        return taken

    def _reasoning(self, last: bool) -> dict[str, Any]:
        before, closing, _ = self._waiting.partition(REASONING[1])
        certain = len(before) if closing or last else max(len(before) - len(REASONING[1]), 0)
        reasoning = self._take(certain + len(closing))[:certain]
        self._start, self._thinking = self._start + certain + len(closing), not closing
        return {"reasoning_content": reasoning} if reasoning else {}

    def _call(self, last: bool, ended: bool) -> dict[str, Any]:
        call: dict[str, Any] = {"function": {}}
        among_several = len(self._names) > 1
        if self._name is None:
            opening = _CALL_OPENING.match(self._waiting) if among_several else re.match(r"\s*(?=\S)", self._waiting)
            if opening is None:
                return {}
            self._name = opening[1] if among_several else self._names[0]
            self._start += len(self._take(opening.end()))
            call = {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": {"name": self._name}}
        # A last brace may be the one that closes the call, and is then no part of the arguments.
        held = among_several and self._waiting.endswith("}") and (ended or not last)
        arguments = call["function"]["arguments"] = self._take(len(self._waiting) - held)
        if not arguments and "id" not in call:
            return {}
        return {"tool_calls": [{"index": 0, **call} if self._streaming else call]}
