"""A request's `uncertainty` options, and what the rest of a chat request means for its score."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, PrivateAttr, ValidationError

from uqkernels.scoring.fields.shape import Shape
from uqkernels.serving.parameters import ParameterError, RequestObject


class ScoreOptions(RequestObject):
    """The request's `uncertainty` object."""

    tokens: bool = False
    claims: bool = False
    fields: bool = False
    view: bool = False
    abstain: bool = False
    second_look: bool = False
    methods: bool | Annotated[list[str], Field(max_length=64, fail_fast=True)] = False  # true for all that are offered
    _by_default: bool = PrivateAttr(False)  # the request did not itself ask for its claims

    @property
    def needs_claims(self) -> bool:
        return self.claims or self.fields or self.view or self.second_look


# The type of a request's `uncertainty` field, in which true means the defaults and false means no score.
OptionsField = Annotated[ScoreOptions | None, BeforeValidator(lambda x: {} if x is True else None if x is False else x)]


def read_options(given: Any) -> ScoreOptions | None:
    """The options in the JSON value of a request's `uncertainty`. It is None if the request wants no score."""
    if given is False:
        return None
    try:
        return ScoreOptions.model_validate({} if given is None or given is True else given)
    except ValidationError as invalid:
        raise ParameterError.of(invalid, "uncertainty") from None


def asks_for_json(body: Mapping[str, Any]) -> bool:
    """Whether a chat request, given as its JSON, makes the answer JSON: by `response_format` or a forced tool call."""
    form, choice = body.get("response_format"), body.get("tool_choice")
    formatted = isinstance(form, Mapping) and form.get("type") in ("json_object", "json_schema")
    return formatted or choice == "required" or (isinstance(choice, Mapping) and choice.get("type") == "function")


def required_shape(body: Mapping[str, Any]) -> Shape | None:
    """The fields that a chat request requires of the answer's JSON, by `response_format` or by naming a function."""
    schema = ((body.get("response_format") or {}).get("json_schema") or {}).get("schema")
    if isinstance(choice := body.get("tool_choice"), Mapping) and "function" in choice:
        functions = (tool.get("function") or {} for tool in body.get("tools") or ())
        schema = next((x.get("parameters") for x in functions if x.get("name") == choice["function"]["name"]), None)
    required = schema.get("required") if isinstance(schema, Mapping) else None
    return Shape({"required": [x for x in required if isinstance(x, str)]}, "") if isinstance(required, list) else None
