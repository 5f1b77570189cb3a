"""VL-Uncertainty: asks again with the image blurred and the question reworded, and groups the answers by meaning.

Zhang et al. (2025), https://arxiv.org/abs/2411.11919
"""

from dataclasses import dataclass

from PIL import ImageFilter

from uqkernels.baselines import helpers
from uqkernels.baselines.meanings import cluster_entropy, cluster_samples
from uqkernels.baselines.samples import SamplingMethod
from uqkernels.hf.models.defaults import ENTAILMENT_MODEL, REPHRASING_MODEL
from uqkernels.scoring.batches.batch import Batch
from uqkernels.scoring.batches.needs import Needs

BLUR_RADII = (0.6, 0.8, 1.0, 1.2, 1.4)
REPHRASING_TEMPERATURES = (0.1, 0.2, 0.3, 0.4, 0.5)


@dataclass(frozen=True, kw_only=True)
class VLUncertainty(SamplingMethod):
    """One answer is sampled for each of five variants, whose blur and rewording grow together."""

    name = "vl_uncertainty"
    needs = Needs(model=True)
    temperature: float = 0.5
    top_k: int = 50
    by_option: bool = True  # group the answers to a multiple-choice question by the option that they name
    entailment_model: str | None = ENTAILMENT_MODEL  # with None, only equal answers are grouped
    rephrasing_model: str | None = REPHRASING_MODEL  # with None, the question stays as it is

    def load(self, device: str) -> None:
        if self.entailment_model is not None:
            helpers.entailment(self.entailment_model, device)
        if self.rephrasing_model is not None:
            helpers.rephraser(self.rephrasing_model, device)

    def __call__(self, batch: Batch) -> list[float]:
        count, questions = len(BLUR_RADII), batch.questions
        seeds = [question.seed + 1 + step for question in questions for step in range(count)]
        variants = [
            question._replace(images=[image.filter(ImageFilter.GaussianBlur(radius)) for image in question.images])
            for question in questions
            for radius in BLUR_RADII
        ]
        if self.rephrasing_model is not None:
            with batch.helping():
                texts = helpers.rephraser(self.rephrasing_model, batch.device)(
                    [variant.text for variant in variants],
                    REPHRASING_TEMPERATURES * len(questions),
                    [seed + count for seed in seeds],
                )
            variants = [variant._replace(text=text) for variant, text in zip(variants, texts, strict=True)]
        drawn = self.draw(batch, batch.inputs(variants), seeds, 1)
        answers = [[ids for (ids,) in drawn.token_ids[start : start + count]] for start in range(0, len(seeds), count)]
        return [cluster_entropy(own) for own in cluster_samples(batch, answers, self.entailment_model, self.by_option)]
