"""The `uncertainty` object of a reply. Every engine's server makes it here, so this imports no web framework."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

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
from uqkernels.serving.options import ScoreOptions
from uqkernels.text.alignment import REASONING, TextStream

SCORES = ("vauq", "entropy", "image_information")

_PER_TOKEN = ("token_ids", "token_entropy", "token_logprob", "token_masked_entropy", "token_masked_logprob")


Uncertainty = dict[str, Any]


def describe(
    answer: Answer,
    wanted: ScoreOptions,
    content: str,
    tokenizer: Any,
    calibration: Calibration | None,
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
    if wanted.abstain and calibration is not None:
        found["abstained"] = calibration.abstains(answer)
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


def failed(reason: str, wanted: ScoreOptions) -> Uncertainty:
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
