"""From a claim's signals to its doubt: a logistic function, with one set of weights for each kind of claim."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from uqkernels.scoring.claims.claim import Claim

# The weight of the odds that a crop gives a claim, and the odds that leave its doubt as it was.
_SECOND_LOOK = {"object": (-0.125, -3.0), "field": (-0.25, -2.0)}


@dataclass(frozen=True)
class Rule:
    """`doubt` is the logistic function of `bias` plus the weighted signals. It is doubtful from `threshold` on."""

    weights: Mapping[str, float]
    bias: float
    threshold: float = 0.5

    def fits(self, signals: Mapping[str, float]) -> bool:
        return self.weights.keys() <= signals.keys()

    def doubt(self, signals: Mapping[str, float]) -> float:
        odds = self.bias + sum(weight * signals[name] for name, weight in self.weights.items())
        return 0.5 + 0.5 * math.tanh(odds / 2)


@dataclass(frozen=True)
class DoubtWeights:
    """For each kind of claim, rules in order of preference. The first whose signals are all there applies."""

    name: str
    rules: Mapping[str, Sequence[Rule]]

    def rule(self, claim: Claim) -> Rule | None:
        """None for a claim that lacks the signals to be judged by, and so counts as unchecked."""
        return next((rule for rule in self.rules[claim.kind] if rule.fits(claim.signals)), None)

    def judge(self, claim: Claim) -> Claim:
        """`claim` with its doubt."""
        rule = self.rule(claim)
        assert rule is not None
        if "second_look" in claim.signals:
            weight, neutral = _SECOND_LOOK[claim.kind]
            rule = replace(rule, bias=rule.bias + weight * (claim.signals["second_look"] - neutral))
        doubt = rule.doubt(claim.signals)
        return replace(claim, doubt=doubt, doubtful=doubt >= rule.threshold)


def overall(claims: Sequence[Claim], token_logprob: Sequence[float]) -> float:
    """An answer is as doubtful as its most doubtful claim. With none, it is one less its tokens' mean probability."""
    return max((claim.doubt for claim in claims), default=1 - math.exp(sum(token_logprob) / len(token_logprob)))


# Round numbers, on signals whose scale carries over between models: log-odds, nats, and a difference of cosines.
# docs/claims-results.md says on which photos they were chosen.
_FROM_TOKENS = Rule({"surprise": 1.0}, 0.0)
_GROUNDING = {"image_information": -0.8, "lens_contrast": -12.0, "logprob": -0.5}
OBJECT = Rule({**_GROUNDING, "attention": -0.3, "check": -0.2}, -0.55)
_UNCHECKED = Rule({**_GROUNDING, "attention": -0.6}, -1.1)
# vLLM has no lens, so attention takes its place.
_WITHOUT_LENS = {"image_information": -0.8, "attention": -1.0, "logprob": -0.5}
OBJECT_WITHOUT_LENS, _UNCHECKED_WITHOUT_LENS = Rule({**_WITHOUT_LENS, "check": -0.2}, -4.9), Rule(_WITHOUT_LENS, -4.4)
_VALUE = {"value_surprise": 0.5, "weakest_token": 0.5}
_FIELD_CUT_OFF = 0.1  # a wrong value that is accepted costs more than a right one that is reviewed
_FIELD = Rule(
    {**_VALUE, "lens_contrast": -10.0}, 3.0, _FIELD_CUT_OFF
)  # a usual contrast, 0.3, leaves the odds as they are


def _given(bias: float, **weights: float) -> Rule:
    """A rule only for claims with the signal `given`, whose own probability is a matter of wording."""
    return Rule({"given": 0.0, **weights}, bias)


_GIVEN_WORD = _given(-1.7, image_support=-1.0)
_NAMED = _given(-3.5, check=-0.5)  # the lower bias stands in for the `sight` and `sentence` of a thing that is there
_GIVEN_VALUE = _given(-1.5, surprise=0.5)
DEFAULT = DoubtWeights(
    "default",
    {
        "object": (
            _given(-2.5, check=-0.5, sight=-0.25, sentence=-0.05), _NAMED, _GIVEN_WORD,
            OBJECT, _UNCHECKED, OBJECT_WITHOUT_LENS, _UNCHECKED_WITHOUT_LENS, _FROM_TOKENS,
        ),
        "word": (_GIVEN_WORD, _UNCHECKED, _UNCHECKED_WITHOUT_LENS, _FROM_TOKENS),
        "attribute": (
            _given(-2.0, rivals=0.5, asked=0.5, sentence=-0.05), Rule({"rivals": 0.5, "asked": 0.5}, -1.0),
            Rule({"asked": 1.0}, -2.0), Rule({"rivals": 1.0}, -2.0),
        ),
        "relation": (_given(-2.0, rivals=0.5, sentence=-0.05), _given(-2.0, rivals=0.5)),
        "absence": (Rule({"check": 0.5}, -0.5),),
        "answer": (_given(0.0, reask=1.0), Rule({"surprise": 0.5, "reask": 0.5}, 0.0), _FROM_TOKENS),
        "number": (
            _given(-2.0, asked=0.5), Rule({"count_surprise": 0.5, "asked": 0.5}, -2.0),
            Rule({"count_surprise": 1.0}, 0.0), _GIVEN_VALUE, _FROM_TOKENS,
        ),
        "quote": (_GIVEN_VALUE, _FROM_TOKENS),
        "field": (_FIELD, Rule(_VALUE, 0.0, _FIELD_CUT_OFF), replace(_FROM_TOKENS, threshold=_FIELD_CUT_OFF)),
    },
)  # fmt: skip
