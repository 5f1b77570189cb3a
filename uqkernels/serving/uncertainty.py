"""A request's `uncertainty` options, and the `uncertainty` object of its reply.

Every engine serves these from this one module, which therefore imports no web framework and none of our batching:

    policy = Policy(calibration)
    wanted = policy.resolve(read_wanted(body.get("uncertainty")), body)     # None for no score
    ...
    found = policy.describe(answer, wanted, content, tokenizer, weights)    # or failed(reason, wanted)
    choice = with_score(choice, found)
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PrivateAttr, ValidationError, model_validator
from pydantic_core import ErrorDetails

from uqkernels.api.generating import doubting_missing_fields
from uqkernels.errors import InputError
from uqkernels.scoring.answer import Answer
from uqkernels.scoring.calibration import Calibration
from uqkernels.scoring.claims.doubt import DoubtWeights
from uqkernels.scoring.fields.loops import ends_in_loop, looped_fields
from uqkernels.scoring.fields.shape import Shape
from uqkernels.scoring.parts import Parts
from uqkernels.serving.calls import as_arguments, in_calls
from uqkernels.serving.claims import field_claim, in_content
from uqkernels.text.alignment import REASONING, TextStream

SCORES = ("vauq", "entropy", "image_information")
GREEDY_BELOW = 1e-4  # a lower temperature means greedy search
_PER_TOKEN = ("token_ids", "token_entropy", "token_logprob", "token_masked_entropy", "token_masked_logprob")
_ABSTENTION = "The answer was withheld, because it is too likely to be wrong."
_WITHHELD_UNSCORED = "The answer was withheld, because it could not be scored."
# Options that change which token a greedy search picks, each with the value that changes nothing.
_PENALTIES = {"frequency_penalty": 0, "presence_penalty": 0, "repetition_penalty": 1, "logit_bias": {}}
# How pydantic labels a member of a union, in the path to an error.
_TYPE_NAME = re.compile(r"_?[A-Z]\w*|[a-z-]+\[.*\]|bool|int|float|str")
_TAGGED_LISTS = ("input", "content", "output")  # there, the label after an index is the member's `type`

Uncertainty = dict[str, Any]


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


class Wanted(RequestObject):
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
WantedField = Annotated[Wanted | None, BeforeValidator(lambda x: {} if x is True else None if x is False else x)]


def read_wanted(given: Any) -> Wanted | None:
    """The options in the JSON value of a request's `uncertainty`. It is None if the request wants no score."""
    if given is False:
        return None
    try:
        return Wanted.model_validate({} if given is None or given is True else given)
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


@dataclass(frozen=True)
class Policy:
    """What a server's settings mean for each request.

    Attributes:
        methods: the names of the other methods that a request may ask for.
        views: whether this server can draw an answer as HTML.
        claims: whether a reply has claims unless its request turns them off.
        repetition_penalty: the checkpoint's own, under which a calibration's answers were generated.
    """

    calibration: Calibration | None = None
    methods: tuple[str, ...] = ()
    views: bool = True
    repetition_penalty: float = 1.0
    claims: bool = True

    def resolve(
        self, wanted: Wanted | None, body: Mapping[str, Any] | None = None, second_look: bool = False
    ) -> Wanted | None:
        """`wanted`, with its defaults filled in for the chat request `body`. What cannot be given is refused.

        `methods` becomes a list of names, and an answer that must be JSON gets `fields` unless they are turned off.
        `second_look` says whether this route can take one.
        """
        if wanted is None:
            return None
        if wanted.abstain and (self.calibration is None or self.calibration.threshold is None):
            raise ParameterError("abstaining needs a server whose calibration has a threshold", "uncertainty.abstain")
        if wanted.view and not self.views:
            raise ParameterError("this engine cannot draw a view: use --engine transformers", "uncertainty.view")
        if wanted.second_look and not second_look:
            raise ParameterError("only /v1/score and /v1/check can take a second look", "uncertainty.second_look")
        asked = self.methods if wanted.methods is True else wanted.methods or ()
        if wanted.methods and not (self.methods and set(self.methods) >= set(asked)):
            offered = ", ".join(self.methods) or "none, since it was started without --methods"
            raise ParameterError(f"ask only for the methods that this server offers: {offered}", "uncertainty.methods")
        fields = wanted.fields if "fields" in wanted.model_fields_set else asks_for_json(body or {})
        said = "claims" in wanted.model_fields_set
        claims = wanted.claims if said else self.claims or wanted.second_look
        resolved = wanted.model_copy(
            update={"claims": claims, "fields": fields, "methods": [x for x in self.methods if x in asked]}
        )
        resolved._by_default = not said
        return resolved

    def instructed(self, question: str) -> str:
        """The text of the last question, with the calibration's instruction after it, as when it was fitted."""
        instruction = self.calibration.settings["instruction"] if self.calibration else None
        return f"{question}\n{instruction}" if instruction and not question.endswith(instruction) else question

    def check_system(self, text: str) -> None:
        """Refuses a system prompt other than the one that the calibration was fitted with."""
        if self.calibration is not None:
            self.calibration.adopt("system", text)

    def check_template_args(self, arguments: Mapping[str, Any]) -> None:
        """Refuses arguments for the chat template, the server's own included, that the calibration was not fitted with.

        The functions of a forced call are no setting: they are part of the question.
        """
        if self.calibration is not None:
            self.calibration.adopt("template_args", {x: y for x, y in arguments.items() if x != "tools"} or None)

    def temperature(self, asked: float | None) -> float | None:
        """The temperature to use. None leaves it to the checkpoint, which a calibrated server never does."""
        return 0.0 if asked is None and self.calibration is not None else asked

    def warnings(self, body: Mapping[str, Any]) -> list[str]:
        """What the chat request `body` does that the calibration's guarantee does not cover."""
        if self.calibration is None:
            return []
        samples = (body.get("temperature") or 0) >= GREEDY_BELOW and body.get("top_k") != 1
        fitted = {**_PENALTIES, "repetition_penalty": self.repetition_penalty}
        changed = [name for name, neutral in fitted.items() if body.get(name) not in (None, neutral)]
        if not samples and not changed:
            return []
        how = "was sampled" if samples else f"was generated with {changed[0]}"
        return [f"this answer {how}, and the calibration holds only for plain greedy answers"]

    def describe(
        self,
        answer: Answer,
        wanted: Wanted,
        content: str,
        tokenizer: Any,
        weights: DoubtWeights | None = None,
        view: Callable[[Answer], str] | None = None,
        shape: Shape | None = None,
        calls: Sequence[str] = (),
    ) -> Uncertainty:
        """The `uncertainty` object of a scored answer, which must have its claims if `wanted.needs_claims`.

        Args:
            content: the text that the client has, which the claims' offsets index.
            weights: those that judged the answer's claims. `fields` and `calls` need them.
            view: draws an answer as HTML, for `view`.
            shape: the JSON that the answer had to be.
            calls: the arguments of the tool calls that another engine parsed out of it. `content` ends with them.
        """
        found: Uncertainty = {name: getattr(answer, name) for name in SCORES}
        if answer.risk is not None:
            found["risk"] = answer.risk
        if wanted.abstain and self.calibration is not None:
            found["abstained"] = self.calibration.abstains(answer)
            if found["abstained"]:  # its tokens, claims, fields and view would give the answer away
                return found
        if wanted.tokens:
            found.update({name: getattr(answer, name) for name in _PER_TOKEN})
            found["token_text"] = token_texts(tokenizer, answer.token_ids)
        if wanted.fields:
            assert weights is not None
            found.update(_fields(answer, tokenizer, weights, calls))
        if wanted.claims or wanted.view:
            try:
                answer = _placed(answer, content, calls, weights, shape)
            except InputError as error:
                answer = replace(answer, text=content, claims=[], doubt=None)
                found["warning"] = f"there are no claims: {error}"
        # With no image, only the words' own probability is left to judge by, which says little.
        if wanted.claims and (answer.image_attention or not wanted._by_default):
            claims = None if answer.doubt is None else [claim.to_json() for claim in answer.claims or ()]
            found.update(doubt=answer.doubt, claims=claims, doubt_weights=answer.doubt_weights)
            found.update({"unchecked": None, "cleaned": None} if claims is None else answer.beside_claims())
        if wanted.view:
            assert view is not None
            found["view"] = view(answer)
        return with_warnings(found, [f"the value of {path} ends in a loop" for path in looped_fields(answer)])


def token_texts(tokenizer: Any, ids: Sequence[int]) -> list[str]:
    """The characters that each token completes, so that joined they are the answer. An end token has none."""
    stream = TextStream(tokenizer, keep=REASONING)
    texts = [stream.add(token) for token in ids]
    return [*texts[:-1], texts[-1] + stream.finish()] if texts else []


def _placed(
    answer: Answer, text: str, calls: Sequence[str], weights: DoubtWeights | None, shape: Shape | None
) -> Answer:
    if not calls:
        return doubting_missing_fields(in_content(answer, text), shape)
    assert weights is not None
    return in_calls(answer, text, calls, weights, shape)


def _fields(answer: Answer, tokenizer: Any, weights: DoubtWeights, calls: Sequence[str]) -> Uncertainty:
    try:
        parts = Parts(answer, tokenizer).fields()
        shown = {path: (path, part.text) for path, part in parts.items()}
        if calls:
            text, pairs = "".join(calls), as_arguments(parts, calls, bool(answer.truncated))
            shown = {path: (leaf.path, text[leaf.start : leaf.stop]) for path, leaf in pairs.items()}
    except InputError as error:
        return {"fields": None, "fields_error": str(error)}
    fields = {}
    for path, (name, text) in shown.items():
        claim = weights.judge(replace(field_claim(answer, path, parts[path], weights), name=name))
        claim = replace(claim, doubt=1.0, doubtful=True) if ends_in_loop(text) else claim
        scores = {score: getattr(parts[path], score) for score in SCORES}
        fields[name] = {"text": text, **scores, "doubt": claim.doubt, "doubtful": claim.doubtful}
    return {"fields": fields}


def failed(reason: str, wanted: Wanted) -> Uncertainty:
    """Null scores, with the reason. A request that asked to abstain does, since its answer has no guarantee."""
    found: Uncertainty = {**dict.fromkeys(SCORES), "error": reason}
    if wanted.claims:
        found.update(doubt=None, claims=None, unchecked=None, cleaned=None)
    if wanted.fields:
        found.update(fields=None, fields_error=reason)
    if wanted.methods and isinstance(wanted.methods, list):
        found.update(methods=dict.fromkeys(wanted.methods), method_errors=dict.fromkeys(wanted.methods, reason))
    return {**found, "abstained": True} if wanted.abstain else found


def with_warnings(found: Uncertainty, warnings: Sequence[str]) -> Uncertainty:
    """`found`, with `warnings` added to its `warning`, which is one string."""
    every = [text for text in (found.get("warning"), *warnings) if text]
    return {**found, "warning": "; ".join(every)} if every else found


def with_score(choice: Mapping[str, Any], found: Uncertainty | None) -> dict[str, Any]:
    """An entry of a reply's `choices`, with the score in its `message`, or in its `delta` if it ends a stream.

    If the score abstains, the entry loses all that would give the answer away: its content, tool calls and
    log-probabilities, and any fields of an engine's own.
    """
    key = "message" if "message" in choice else "delta"
    if found is None:
        return dict(choice)
    if not found.get("abstained"):
        return {**choice, key: {**choice[key], "uncertainty": found}}
    refusal = _WITHHELD_UNSCORED if "error" in found else _ABSTENTION
    reason = choice.get("finish_reason")
    return {
        **dict.fromkeys(choice),
        "index": choice.get("index", 0),
        key: {"role": "assistant", "content": None, "refusal": refusal, "uncertainty": found},
        "finish_reason": "stop" if reason == "tool_calls" else reason,
    }
