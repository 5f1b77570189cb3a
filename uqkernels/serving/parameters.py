"""How the JSON of a request is read, and how a bad parameter is named."""

import re
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from pydantic_core import ErrorDetails

from uqkernels.errors import InputError

# How pydantic labels a member of a union, in the path to an error.
_TYPE_NAME = re.compile(r"_?[A-Z]\w*|[a-z-]+\[.*\]|bool|int|float|str")


_TAGGED_LISTS = ("input", "content", "output")  # there, the label after an index is the member's `type`


class ParameterError(InputError):
    """A bad request. `param` is the path of the parameter at fault, as OpenAI's errors give it."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param

    @classmethod
    def of(cls, invalid: ValidationError, *within: str) -> "ParameterError":
        """Names the first bad parameter. It repeats neither its value nor the names of our types."""

        def path(error: ErrorDetails) -> list[str]:
            loc = error["loc"]
            tags = {n + 2 for n, key in enumerate(loc[:-1]) if key in _TAGGED_LISTS and isinstance(loc[n + 1], int)}
            keys = [*within, *(str(key) for n, key in enumerate(loc) if n not in tags)]
            own = keys[-1:] if error["type"] == "extra_forbidden" else []  # the client's word, whatever it looks like
            return [key for key in keys[: len(keys) - len(own)] if not _TYPE_NAME.fullmatch(key)] + own

        errors = invalid.errors(include_input=False)
        first = path(errors[0])
        # Each member of a union has an error. The one that got furthest into the value is what the client meant.
        error = max((x for x in errors if path(x)[: len(first)] == first), key=lambda x: len(path(x)))
        param = ".".join(path(error))[:200] or None
        causes = {"extra_forbidden": "this parameter is not supported", "model_type": "Input should be an object"}
        cause = causes.get(error["type"], error["msg"][:200])
        return cls(f"{param}: {cause}" if param else cause, param)


class RequestObject(BaseModel):
    """A JSON object in a request. Types are strict, an unknown key is refused, and a null is the same as no value."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        return {name: x for name, x in given.items() if x is not None} if isinstance(given, dict) else given
