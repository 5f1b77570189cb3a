"""The JSON that an answer must be, given as field names or as a JSON Schema.

shape = Shape.of(fields=["company", "total"])
shape.question()    # what to ask the model
shape.schema        # {"type": "object", "properties": {"company": {"type": "string"}, ...}, ...}
"""

import json
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from llguidance import LLMatcher

from uqkernels.errors import InputError

MAX_FIELDS = 256
MAX_SCHEMA_BYTES = 65_536
MAX_SCHEMA_DEPTH = 32
MAX_COUNT = 10_000  # for `minItems` and the like: the grammar grows with them
DOCUMENT_RESOLUTION = 1536  # at 512 pixels, SmolVLM reads almost no field of a receipt

# One line, spaced as `json.dumps` does it. With free white space a small model can write blank lines for ever.
_LAYOUT = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}
# What follows `\u`: four digits that are no surrogate, or a pair of surrogates.
_CODE_POINT = r"((?i:[0-9a-cef][0-9a-f]{3}|d[0-7][0-9a-f]{2})|(?i:d[89ab][0-9a-f]{2})\\u(?i:d[c-f][0-9a-f]{2}))"
_COUNTS = ("minItems", "maxItems", "minLength", "maxLength", "minProperties", "maxProperties")
_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_NESTED = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")


def document_resolution(processor: Any) -> int | None:
    """The `resolution` at which to read a document when the user gave none.

    SmolVLM is otherwise given one tile, which is too few pixels for small print. Other models get None, which
    leaves the image as large as their processor likes it.
    """
    return DOCUMENT_RESOLUTION if hasattr(getattr(processor, "image_processor", None), "max_image_size") else None


def answer_tokens(fields: int) -> int:
    """Tokens enough for a JSON object with a long line of text in each of so many fields."""
    return 32 + 64 * fields


@dataclass(frozen=True)
class Shape:
    """A checked JSON Schema, and its grammar for llguidance. Make one with `Shape.of` or `Shape.load`.

    `names` are the fields that it was made from, and empty if it was made from a schema.
    """

    schema: dict[str, Any] = field(compare=False)
    grammar: str = field(repr=False)
    names: tuple[str, ...] = ()

    @classmethod
    def of(cls, fields: Sequence[str] | None = None, schema: Mapping[str, Any] | None = None) -> "Shape":
        """From exactly one of `fields`, whose values are all strings, and `schema`."""
        if (fields is None) == (schema is None):
            raise InputError("give either fields or a schema" + ("" if fields is None else ", not both"))
        names = () if fields is None else _checked_names(fields)
        if names:
            schema = {"type": "object", "properties": {x: {"type": "string"} for x in names}, "required": list(names)}
        own = _checked_schema(schema)
        return cls(own, _grammar(*(_field_rules(names) if names else [_json_rule("answer", own)])), names)

    @classmethod
    def of_any(cls, schema: Mapping[str, Any]) -> "Shape":
        """From a schema that need name no field, such as `{"type": "object"}`."""
        own = _checked_schema(schema, needs_fields=False)
        return cls(own, _grammar(_json_rule("answer", own)))

    @classmethod
    def of_call(cls, functions: Mapping[str, Mapping[str, Any]]) -> "Shape":
        """`{"name": "f", "arguments": {...}}`, for any one of `functions`, which gives each name's schema.

        Each schema is a rule of its own, so that its `$ref`s keep their meaning.
        """
        schemas = [_checked_schema(schema, needs_fields=False) for schema in functions.values()]
        if len(json.dumps(schemas, ensure_ascii=False).encode()) > MAX_SCHEMA_BYTES:
            raise InputError(f"the schemas together are larger than {MAX_SCHEMA_BYTES:,} bytes")
        openings = (f'{{"name": {json.dumps(name)}, "arguments": ' for name in functions)
        calls = " | ".join(f'{json.dumps(text)} arguments{index} "}}"' for index, text in enumerate(openings))
        rules = (_json_rule(f"arguments{index}", schema) for index, schema in enumerate(schemas))
        return cls({"type": "object"}, _grammar(f"answer: {calls}", *rules))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Shape":
        """From a file that holds a JSON Schema."""
        try:
            with Path(path).open("rb") as file:
                content = file.read(16 * MAX_SCHEMA_BYTES + 1)  # room for indentation
        except OSError as error:
            raise InputError(f"cannot read the schema {path}: {error.strerror}") from None
        if len(content) > 16 * MAX_SCHEMA_BYTES:
            raise InputError(f"the schema {path} is larger than {MAX_SCHEMA_BYTES:,} bytes")
        try:
            schema = json.loads(content)
        except (ValueError, RecursionError) as error:
            raise InputError(f"the schema {path} is not valid JSON: {error}") from None
        return cls.of(schema=[] if schema is None else schema)  # type: ignore[arg-type]

    def missing(self, found: Collection[str]) -> list[str]:
        """The required fields at the top of the JSON that are not among the paths `found`."""
        required = self.schema.get("required", ())
        nested = [path for path in found if path not in required]  # a name may have a dot of its own
        starts = {name: (f"{name}.", f"{name}[", f"[{json.dumps(name)}]") for name in required if name not in found}
        return [name for name, start in starts.items() if not any(path.startswith(start) for path in nested)]

    def question(self, asked: str | None = None) -> str:
        """What to ask the model: the user's own words if there are any, and then which JSON is wanted."""
        lead = (asked or "").strip()
        if self.names:  # as plain questions, which is how models are taught to read documents
            return " ".join([lead, *(f"What is the {name}?" for name in self.names), "Answer in JSON."]).lstrip()
        lead = lead or "Read the document in the image."
        return f"{lead} Answer in JSON that follows this schema: {json.dumps(self.schema, ensure_ascii=False)}"

    @property
    def max_new_tokens(self) -> int:
        """A default limit on the answer's length."""
        return answer_tokens(len(self.names)) if self.names else 512


def fields_question(fields: Sequence[str] | None = None, schema: Mapping[str, Any] | None = None) -> str:
    """The question to put in the prompt when `uq.generate` is given these `fields` or this `schema`."""
    return Shape.of(fields, schema).question()


def first_line(message: str) -> str:
    """llguidance follows each error with the whole grammar."""
    return message.strip().partition("\n")[0][:300]


def _json_rule(name: str, schema: Mapping[str, Any]) -> str:
    schema = json.loads(json.dumps(schema))
    components = schema["components"] if isinstance(schema.get("components"), dict) else {}
    for part in [*_subschemas(schema), *_subschemas({"$defs": components.get("schemas")})]:
        if part.pop("nullable", None) is True or part.pop("x-nullable", None) is True:  # OpenAPI's way to allow null
            _allow_null(part)
    return f"{name}: %json {json.dumps({**schema, 'x-guidance': _LAYOUT}, ensure_ascii=False)}"


def _allow_null(schema: dict[str, Any]) -> None:
    """Where it can, it leaves the schema's parts in their places, since a `$ref` may point to one."""
    if isinstance(schema.get("type"), str) and not schema.keys() & {"enum", "const", "$ref", "anyOf", "oneOf", "allOf"}:
        schema["type"] = [schema["type"], "null"]
    else:
        rest = {key: schema.pop(key) for key in list(schema) if key not in ("$defs", "definitions", "components")}
        schema["anyOf"] = [rest, {"type": "null"}]


def _field_rules(names: Sequence[str]) -> list[str]:
    """An object of strings. It is written out so that it has all of JSON's escapes in an engine such as vLLM too."""
    keys = (f"{', ' if index else '{'}{json.dumps(name, ensure_ascii=False)}: " for index, name in enumerate(names))
    pairs = " ".join(f"{json.dumps(key, ensure_ascii=False)} STRING" for key in keys)
    return [f'answer: {pairs} "}}"', rf'STRING: /"([^"\\\x00-\x1f\x7f]|\\(["\\\/bfnrt]|u{_CODE_POINT}))*"/']


def _grammar(*rules: str) -> str:
    """From rules in Lark's notation, of which one is named `answer`."""
    # A reply may open with a space, or with the blank line that follows a model's reasoning.
    grammar = LLMatcher.grammar_from_lark("\n".join(["start: /[ \\n]{1,2}/? answer", *rules]))
    if problem := LLMatcher.validate_grammar(grammar):
        raise InputError(f"the schema cannot be used: {first_line(problem)}")
    return grammar


def _checked_names(fields: Sequence[str]) -> tuple[str, ...]:
    if not isinstance(fields, list | tuple) or not all(isinstance(name, str) and name.strip() for name in fields):
        raise InputError('fields must be a list of names, such as ["company", "total"]')
    if not 1 <= len(fields) <= MAX_FIELDS:
        raise InputError(f"there must be from 1 to {MAX_FIELDS} fields, not {len(fields):,}")
    if sentence := next((name for name in fields if "," in name or name.endswith("?")), None):
        raise InputError(f"{sentence!r} does not look like one field's name: give each name apart, and no question")
    if twice := next((name for name in fields if fields.count(name) > 1), None):
        raise InputError(f"the field {twice!r} is named twice")
    return tuple(fields)


def _subschemas(schema: Any, depth: int = 0) -> Iterator[dict[str, Any]]:
    if depth > MAX_SCHEMA_DEPTH:
        raise InputError(f"the schema is nested more than {MAX_SCHEMA_DEPTH} deep")
    if isinstance(schema, dict):
        yield schema
        inner = [own for key in _BY_NAME if isinstance(schema.get(key), dict) for own in schema[key].values()]
        for key in _NESTED:
            inner += schema[key] if isinstance(schema.get(key), list) else [schema[key]] if key in schema else []
        for own in inner:
            yield from _subschemas(own, depth + 1)


def _checked_schema(given: Any, needs_fields: bool = True) -> dict[str, Any]:
    """A copy of `given` whose objects have only the keys that it lists."""
    if not isinstance(given, Mapping):
        raise InputError('a schema must be a JSON object, such as {"type": "object", "properties": {...}}')
    try:
        text = json.dumps(dict(given), allow_nan=False, ensure_ascii=False).encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"the schema is not JSON: {error}") from None
    if len(text) > MAX_SCHEMA_BYTES:
        raise InputError(f"the schema is larger than {MAX_SCHEMA_BYTES:,} bytes")
    schema = json.loads(text)
    parts = list(_subschemas(schema))
    for part in parts:
        if not str(part.get("$ref", "#")).startswith("#"):
            raise InputError(f"the schema refers to {part['$ref']!r}, and may refer only to parts of itself")
        if key := next((x for x in _COUNTS if isinstance(part.get(x), int | float) and part[x] > MAX_COUNT), None):
            raise InputError(f"the schema's {key} may be at most {MAX_COUNT:,}")
    objects = [part for part in parts if isinstance(part.get("properties"), dict) and part["properties"]]
    if needs_fields and not objects:
        raise InputError('the schema names no field: it needs an object with "properties"')
    if "properties" in schema:
        schema.setdefault("type", "object")
    # JSON Schema allows keys that it does not list, and a model would invent some. Where an object is put together
    # from several parts, closing each part would rule out the keys of the others, so such a schema is left alone.
    merged = any("allOf" in x for x in parts) or any({"anyOf", "oneOf", "$ref"} & x.keys() for x in objects)
    for part in [] if merged else objects:
        required = part.get("required")
        if not isinstance(required, list) or all(name in list(part["properties"]) for name in required):
            part.setdefault("additionalProperties", False)
    return schema
