"""A `tool_choice` of `allowed_tools`, which is the same as offering fewer tools."""

from typing import Any, Literal

from pydantic import Field, ValidationError

from uqkernels.serving.messages import OpenObject
from uqkernels.serving.parameters import ParameterError


class _Name(OpenObject):
    name: str


class _Named(OpenObject):
    function: _Name


class _Allowed(OpenObject):
    mode: Literal["auto", "required"]
    tools: list[_Named] = Field(min_length=1, fail_fast=True)


class _Choice(OpenObject):
    allowed_tools: _Allowed


class _Request(OpenObject):
    tools: list[_Named] = Field(fail_fast=True)
    tool_choice: _Choice


def without_allowed_tools(body: Any) -> Any:
    """A chat request's JSON, with only the tools that it allows, and their mode as its `tool_choice`."""
    choice = body.get("tool_choice") if isinstance(body, dict) else None
    if not isinstance(choice, dict) or choice.get("type") != "allowed_tools":
        return body
    try:
        request = _Request.model_validate(body)
    except ValidationError as invalid:
        raise ParameterError.of(invalid) from None
    allowed = request.tool_choice.allowed_tools
    offered = {tool.function.name: given for tool, given in zip(request.tools, body["tools"], strict=True)}
    names = dict.fromkeys(tool.function.name for tool in allowed.tools)
    if not names.keys() <= offered.keys():
        raise ParameterError("tool_choice allows a function that is not among the tools", "tool_choice")
    return {**body, "tools": [offered[name] for name in names], "tool_choice": allowed.mode}
