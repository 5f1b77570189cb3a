"""Groups sampled answers by meaning, for Semantic Entropy and VL-Uncertainty."""

import math
from collections import defaultdict
from collections.abc import Sequence

from uqkernels.baselines import helpers
from uqkernels.baselines.helpers import Entails
from uqkernels.scoring.batches.batch import Batch
from uqkernels.text.wording import chosen, listed_choices


def cluster(questions: Sequence[str], answers: Sequence[Sequence[str]], entails: Entails) -> list[list[int]]:
    """For each question, the cluster of each of its answers. A cluster is numbered by its first answer's index.

    An answer joins the first cluster whose first answer it entails and is entailed by, each read after the question.
    All questions advance together, so that `entails` gets batches. It is not asked about equal answers, nor about the
    second direction where the first fails.
    """
    texts = [[f"{question} {answer}" for answer in own] for question, own in zip(questions, answers, strict=True)]
    plain = [[answer.strip().rstrip(".").casefold() for answer in own] for own in answers]
    clusters = [[own.index(answer) for answer in own] for own in plain]
    for head in range(max(map(len, answers), default=0)):
        joining = [
            (row, other)
            for row, own in enumerate(clusters)
            for other in range(head + 1, len(own))
            if own[head] == head and own[other] == other
        ]
        for direction in (1, -1):
            pairs = [(texts[row][head], texts[row][other])[::direction] for row, other in joining]
            verdicts = entails(pairs) if pairs else []  # type: ignore[arg-type]
            joining = [pair for pair, holds in zip(joining, verdicts, strict=True) if holds]
        for row, other in joining:
            clusters[row] = [head if number == other else number for number in clusters[row]]
    return clusters


def cluster_options(answers: Sequence[str], choices: Sequence[str]) -> list[int]:
    """The index of the choice that each answer names. Answers that name none form one cluster, -1."""
    return [-1 if (index := chosen(answer, choices)) is None else index for answer in answers]


def cluster_samples(
    batch: Batch, token_ids: Sequence[Sequence[list[int]]], model: str | None, by_option: bool = False
) -> list[list[int]]:
    """`cluster` for the samples of each question, by the entailment model of that name or else by equality alone.

    With `by_option`, a multiple-choice question gets `cluster_options` instead.
    """
    texts = [[batch.text(ids) for ids in own] for own in token_ids]
    choices = [(one.choices or listed_choices(one.text)) if by_option else () for one in batch.questions]
    with batch.helping():
        entails = (lambda pairs: [False] * len(pairs)) if model is None else helpers.entailment(model, batch.device)
        open_ended = [[] if options else own for own, options in zip(texts, choices, strict=True)]
        meanings = cluster([question.text for question in batch.questions], open_ended, entails)
    rows = zip(texts, choices, meanings, strict=True)
    return [cluster_options(own, options) if options else clusters for own, options, clusters in rows]


def cluster_entropy(clusters: Sequence[int], weights: Sequence[float] | None = None) -> float:
    """The entropy, in nats, of the clusters' shares of the answers' weights, which are equal by default."""
    totals: dict[int, float] = defaultdict(float)
    for number, weight in zip(clusters, weights or [1.0] * len(clusters), strict=True):
        totals[number] += weight
    whole = sum(totals.values())
    return sum(total / whole * math.log(whole / total) for total in sorted(totals.values()) if total > 0)
