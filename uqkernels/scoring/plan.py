"""From a trace to scored answers: pick each core, replay once, and apply any calibration."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from uqkernels import ops
from uqkernels.engine.capture_spec import CaptureSpec
from uqkernels.engine.trace import Trace
from uqkernels.engine.transfers import to_host
from uqkernels.errors import InputError, UnsupportedError
from uqkernels.hf.models.anatomy import Anatomy
from uqkernels.scoring import formula
from uqkernels.scoring.answer import Answer
from uqkernels.scoring.calibration import Calibration, entropy_features, reask_features
from uqkernels.scoring.claiming import ClaimSettings, Texts, with_claims
from uqkernels.scoring.config import VAUQConfig, resolve
from uqkernels.scoring.fields.loops import doubting_loops
from uqkernels.scoring.fitted_inputs import FittedInputs, check_weights
from uqkernels.scoring.reasking import reask_scores


def layer_mass(trace: Trace, layers: range, exact: bool) -> Tensor:
    """[B, P]: the attention that each answer paid to each prompt token, summed over heads and `layers`."""
    mass = trace.sums(exact).mass
    if not trace.spec.detail:  # the trace has one sum, over the layers that it was asked for
        return mass
    return mass[:, [index for index, layer in enumerate(trace.spec.layers) if layer in layers]].sum((1, 2))


def probe_features(trace: Trace, state_layer: int, exact: bool) -> tuple[Tensor, Tensor]:
    """Means over each answer's rows: each head's attention to the image [B, layers * H], and a state [B, hidden]."""
    mass, states = trace.sums(exact)
    assert states is not None
    rows = (trace.lengths - int(not exact)).clamp(min=1)[:, None]
    heads = (mass * trace.prompt.is_image[:, None, None]).sum(-1).flatten(1)
    return heads / rows, states[:, state_layer] / rows


def _reasked(trace: Trace, answers: list[Answer], plan: "ScoringPlan", own_words: bool) -> list[float | None]:
    """Each answer's `reask` signal: from its claims if it has them, and otherwise from a pass of its own."""
    if any(answer.claims is None for answer in answers):
        return reask_scores(trace, plan.anatomy, plan.processor, own_words)
    return [next((claim.signals.get("reask") for claim in answer.claims or ()), None) for answer in answers]


def risks(
    calibration: Calibration, trace: Trace, answers: list[Answer], plan: "ScoringPlan", own_words: bool
) -> list[float]:
    """The probability that each answer is wrong."""
    if calibration.state_layer is None:
        features = torch.tensor([[answer.vauq] for answer in answers], dtype=torch.float64)
    else:
        entropies = [entropy_features(answer.entropy, answer.masked_entropy) for answer in answers]
        seen = probe_features(trace, calibration.state_layer, calibration.config.replay == "exact")
        features = torch.cat([torch.tensor(entropies, dtype=torch.float64), *to_host(*seen)], 1)
    if calibration.reask:
        reasked = list(map(reask_features, _reasked(trace, answers, plan, own_words)))
        features = torch.cat([features, features.new_tensor(reasked)], 1)
    if features.shape[1] != len(calibration.weights):
        raise InputError(
            f"the calibration is damaged: it has {len(calibration.weights)} weights for {features.shape[1]} features"
        )
    return (features @ features.new_tensor(calibration.weights) + calibration.bias).sigmoid().tolist()


def score_trace(trace: Trace, config: VAUQConfig, texts: Texts | None = None) -> list[Answer]:
    """VAUQ for each answer of `trace`, and in the same pass any claims of `texts`. No setting may be None."""
    assert config.layers is not None and config.mask_ratio is not None and config.alpha is not None
    (_, present, is_image), exact = trace.host_prompt, config.replay == "exact"
    extra: tuple[Any, ...] = () if texts is None else (texts.segments, texts.options)
    if not exact and trace.picks_cores:  # The cached replay's rows do not depend on the core.
        mass = layer_mass(trace, config.layers, exact)
        replayed = trace.replay_picking(mass, config.mask_ratio, *extra)
    else:
        fetched = trace.mass_on_host(exact)
        mass = layer_mass(trace, config.layers, exact).cpu() if fetched is None else fetched
        replayed = trace.replay(ops.topk_mask(mass, is_image, config.mask_ratio), exact, *extra)
    mass, *per_token = to_host(mass, trace.entropy, trace.logprob, replayed.entropy, replayed.logprob)
    core, columns = ops.topk_mask(mass, is_image, config.mask_ratio), [x.tolist() for x in per_token]

    answers = []
    for row, ids in enumerate(trace.token_ids):
        entropy, logprob, masked_entropy, masked_logprob = (x[row][: len(ids)] for x in columns)
        attention = mass[row, is_image[row]].tolist()
        if not math.isfinite(sum(entropy + masked_entropy + attention)):
            raise UnsupportedError(
                f"the model gave NaN or infinity for answer {row}; float16 may have overflowed: use bfloat16"
            )
        answers.append(
            Answer(
                token_ids=ids,
                **formula.scores(entropy, masked_entropy, config.alpha),
                token_entropy=entropy,
                token_logprob=logprob,
                token_masked_entropy=masked_entropy,
                token_masked_logprob=masked_logprob,
                image_attention=attention,
                core=core[row, present[row]].nonzero()[:, 0].tolist(),
                risk=None,
                config=config,
                truncated=trace.truncated[row],
            )
        )
    return answers if texts is None else texts.complete(answers, replayed.extra)


def calibrated_config(anatomy: Anatomy, config: VAUQConfig | None, calibration: Calibration) -> VAUQConfig:
    """The fitted settings, once it is known that the calibration is for this model and agrees with `config`."""
    check_weights(calibration, anatomy.model)
    if anatomy.engine_options != (fitted := calibration.settings.get("engine_options", {})):
        raise InputError(
            f"the calibration was fitted with the engine options {fitted}, and cannot serve {anatomy.engine_options}"
        )
    if config is not None:
        resolve(anatomy, config)
        for name, value in vars(config).items():
            calibration.adopt(name, value)
    if calibration.state_layer is not None and calibration.state_layer > anatomy.depth:
        raise InputError(f"the calibration is damaged: this model has no layer {calibration.state_layer}")
    return calibration.config


@dataclass(frozen=True)
class ScoringPlan:
    """How one model's answers are scored: the settings, and what must be recorded while it generates."""

    anatomy: Anatomy
    config: VAUQConfig  # with nothing left at None
    spec: CaptureSpec
    calibration: Calibration | None = None
    processor: Any = None  # with one, each answer gets its text
    claims: ClaimSettings | None = None
    inputs: FittedInputs | None = None  # the prompts that the calibration holds for

    @classmethod
    def make(
        cls,
        anatomy: Anatomy,
        config: VAUQConfig | None = None,
        calibration: Calibration | None = None,
        processor: Any = None,
        claims: bool = False,
    ) -> "ScoringPlan":
        if processor is not None and not hasattr(getattr(processor, "tokenizer", processor), "decode"):
            raise InputError(f"processor must be the model's processor, not {type(processor).__name__}")
        if claims and processor is None:
            raise InputError("claims=True needs processor=, to turn the answer's tokens into words")
        if calibration is not None:
            if processor is None and (calibration.rules or calibration.reask):
                reason = f"is for each {calibration.unit}" if calibration.rules else "asks the question again"
                raise InputError(f"this calibration {reason}, so it needs processor=, the model's processor")
            claims = claims or bool(calibration.rules)
            config = calibrated_config(anatomy, config, calibration)
        config, layers = resolve(anatomy, config)
        probes = calibration is not None and calibration.state_layer is not None
        spec = CaptureSpec(anatomy.attention_layers, detail=True) if probes else CaptureSpec(layers)
        inputs = None if calibration is None else FittedInputs(calibration, anatomy.model, processor)
        if not claims:
            return cls(anatomy, config, spec, calibration, processor, inputs=inputs)
        settings = ClaimSettings.of(anatomy)
        if calibration is not None and calibration.rules:
            settings = replace(settings, weights=calibration.doubt_weights(settings.weights))
        return cls(anatomy, config, with_claims(spec, anatomy), calibration, processor, settings, inputs)

    def score(
        self, trace: Trace, claims: Sequence[bool] | None = None, unsent: Sequence[int] = (), own_words: bool = False
    ) -> list[Answer]:
        """`trace` must have recorded what `spec` asks for, or more. `claims` can turn them off for some answers.

        `unsent` is as for `Texts`. `own_words` says that the model wrote the answers, even if their tokens were not its
        first choices, as after beam search or an upstream's sampling.
        """
        if self.inputs is not None:
            for ids, present, is_image in zip(*trace.host_prompt, strict=True):
                self.inputs.check(ids[present].tolist(), is_image[present].tolist())
        settings = replace(self.claims, foreign=False) if own_words and self.claims else self.claims
        wanted = [settings if on else None for on in claims or [True] * len(trace.token_ids)]
        answers = score_trace(
            trace,
            self.config,
            None if self.processor is None else Texts(trace, self.anatomy, self.processor, wanted, unsent),
        )
        answers = list(map(doubting_loops, answers))
        if self.calibration is None or self.calibration.rules:
            return answers
        found = risks(self.calibration, trace, answers, self, own_words)
        return [replace(answer, risk=risk) for answer, risk in zip(answers, found, strict=True)]
