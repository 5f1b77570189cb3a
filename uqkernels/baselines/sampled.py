"""Methods that sample more answers (the paper's equations 12 to 14)."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from PIL import ImageFilter
from torch import Tensor

from uqkernels.baselines import helpers
from uqkernels.baselines.batch import Batch
from uqkernels.baselines.meanings import cluster, cluster_entropy
from uqkernels.hf.branches.sampling import Samples, sample

SAMPLES = 5
BLUR_RADII = (0.6, 0.8, 1.0, 1.2, 1.4)
REPHRASING_TEMPERATURES = (0.1, 0.2, 0.3, 0.4, 0.5)


def _samples(batch: Batch, count: int, temperature: float) -> Samples:
    """EigenScore and Semantic Entropy read the same samples."""

    def draw() -> Samples:
        seeds = [question.seed for question in batch.questions]
        model, limit = batch.loaded.model, batch.max_new_tokens
        middle = max(model.config.get_text_config(decoder=True).num_hidden_layers // 2, 1)
        return sample(model, batch.inputs(), seeds, count, temperature, limit, state_layer=middle)

    return batch.shared(("samples", count, temperature), draw)


def _clusters(batch: Batch, token_ids: Sequence[Sequence[list[int]]], model: str) -> list[list[int]]:
    texts = [[batch.text(ids) for ids in own] for own in token_ids]
    return cluster([question.text for question in batch.questions], texts, helpers.entailment(model, batch.device))


def eigenscore(states: Tensor, ridge: float = 1e-3) -> Tensor:
    """The mean log eigenvalue of the K x K covariance of `states` [B, K, hidden], plus `ridge` on its diagonal."""
    centred = (states := states.cpu().double()) - states.mean(-1, keepdim=True)
    covariance = centred @ centred.mT / (states.shape[-1] - 1)
    return (torch.linalg.eigvalsh(covariance).clamp(min=0) + ridge).log().mean(-1)


@dataclass(frozen=True)
class EigenScore:
    """An answer's embedding is the middle layer's state at the row that predicted its last token."""

    name = "eigenscore"
    samples: int = SAMPLES
    temperature: float = 1.0

    def __call__(self, batch: Batch) -> list[float]:
        states = _samples(batch, self.samples, self.temperature).states
        assert states is not None
        return eigenscore(states).tolist()


@dataclass(frozen=True)
class SemanticEntropy:
    """A sample weighs its length-normalised probability, and the weights are scaled to sum to one."""

    name = "semantic_entropy"
    samples: int = SAMPLES
    temperature: float = 1.0
    entailment_model: str = helpers.ENTAILMENT_MODEL

    def load(self, device: str) -> None:
        helpers.entailment(self.entailment_model, device)

    def __call__(self, batch: Batch) -> list[float]:
        drawn = _samples(batch, self.samples, self.temperature)
        clusters = _clusters(batch, drawn.token_ids, self.entailment_model)
        return list(map(cluster_entropy, clusters, drawn.logprob.softmax(-1).tolist()))


@dataclass(frozen=True)
class VLUncertainty:
    """One answer to each of five prompts, whose blur and rewording grow together."""

    name = "vl_uncertainty"
    temperature: float = 1.0
    entailment_model: str = helpers.ENTAILMENT_MODEL
    rephrasing_model: str = helpers.REPHRASING_MODEL

    def load(self, device: str) -> None:
        helpers.entailment(self.entailment_model, device)
        helpers.rephraser(self.rephrasing_model, device)

    def __call__(self, batch: Batch) -> list[float]:
        count, questions = len(BLUR_RADII), batch.questions
        seeds = [question.seed + 1 + step for question in questions for step in range(count)]
        texts = helpers.rephraser(self.rephrasing_model, batch.device)(
            [question.text for question in questions for _ in range(count)],
            REPHRASING_TEMPERATURES * len(questions),
            [seed + count for seed in seeds],
        )
        images = [
            [image.filter(ImageFilter.GaussianBlur(radius)) for image in question.images]
            for question in questions
            for radius in BLUR_RADII
        ]
        inputs = batch.loaded.prompts(images, texts)
        drawn = sample(batch.loaded.model, inputs, seeds, 1, self.temperature, batch.max_new_tokens)
        answers = [[ids for (ids,) in drawn.token_ids[start : start + count]] for start in range(0, len(seeds), count)]
        return [cluster_entropy(own) for own in _clusters(batch, answers, self.entailment_model)]
