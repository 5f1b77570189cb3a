"""Semantic Entropy: samples several answers, groups them by meaning, and takes the entropy of the groups.

Kuhn et al. (2023), https://arxiv.org/abs/2302.09664
"""

from dataclasses import dataclass

from uqkernels.baselines import helpers
from uqkernels.baselines.meanings import cluster_entropy, cluster_samples
from uqkernels.baselines.samples import SamplingMethod
from uqkernels.hf.models.defaults import ENTAILMENT_MODEL
from uqkernels.scoring.batches.batch import Batch
from uqkernels.scoring.batches.needs import Needs


@dataclass(frozen=True, kw_only=True)
class SemanticEntropy(SamplingMethod):
    """A sample's weight is its length-normalised probability, and the weights are scaled to sum to one."""

    name = "semantic_entropy"
    needs = Needs(model=True)
    samples: int = 5
    entailment_model: str | None = ENTAILMENT_MODEL  # with None, only equal answers are grouped

    def load(self, device: str) -> None:
        if self.entailment_model is not None:
            helpers.entailment(self.entailment_model, device)

    def __call__(self, batch: Batch) -> list[float]:
        drawn = self.shared_samples(batch, self.samples)
        clusters = cluster_samples(batch, drawn.token_ids, self.entailment_model)
        return list(map(cluster_entropy, clusters, drawn.logprob.softmax(-1).tolist()))
