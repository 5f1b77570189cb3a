"""What a server's settings mean for each request. Every engine's server uses it, so it imports no web framework."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from uqkernels.scoring.calibration import Calibration
from uqkernels.serving.options import ScoreOptions, asks_for_json
from uqkernels.serving.parameters import ParameterError

GREEDY_BELOW = 1e-4  # a lower temperature means greedy search


# Options that change which token a greedy search picks, each with the value that changes nothing.
_PENALTIES = {"frequency_penalty": 0, "presence_penalty": 0, "repetition_penalty": 1, "logit_bias": {}}


@dataclass(frozen=True)
class Policy:
    """What a server's settings mean for each request.

    Attributes:
        methods: the names of the other methods that a request may ask for.
        views: whether this server keeps the photos, to draw an answer as HTML or to take a second look.
        claims: whether a reply has claims unless its request turns them off.
        repetition_penalty: the checkpoint's own, under which a calibration's answers were generated.
    """

    calibration: Calibration | None = None
    methods: tuple[str, ...] = ()
    views: bool = True
    repetition_penalty: float = 1.0
    claims: bool = True

    def resolve(self, wanted: ScoreOptions | None, body: Mapping[str, Any] | None = None) -> ScoreOptions | None:
        """`wanted`, with its defaults filled in for the chat request `body`. What cannot be given is refused.

        `methods` becomes a list of names, and an answer that must be JSON gets `fields` unless they are turned off.
        """
        if wanted is None:
            return None
        if wanted.abstain and (self.calibration is None or self.calibration.threshold is None):
            raise ParameterError("abstaining needs a server whose calibration has a threshold", "uncertainty.abstain")
        if wanted.view and not self.views:
            raise ParameterError("this engine cannot draw a view: use --engine transformers", "uncertainty.view")
        if wanted.second_look and (not self.views or (self.calibration and self.calibration.rules)):
            reason = "a second look needs --engine transformers, and no calibration for claims or fields"
            raise ParameterError(reason, "uncertainty.second_look")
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
