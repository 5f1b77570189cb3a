"""Each method on an example small enough to work out on paper."""

import math

import pytest
import torch
from PIL import Image

from uqkernels.baselines.chain_of_embeddings import chain_of_embeddings
from uqkernels.baselines.contextual_lens import contextual_lens
from uqkernels.baselines.eigenscore import eigenscore
from uqkernels.baselines.masking.blank_boxes import blank_boxes
from uqkernels.baselines.meanings import cluster, cluster_entropy
from uqkernels.baselines.perplexity import perplexity
from uqkernels.baselines.svar import svar, svar_layers
from uqkernels.baselines.verbalised import stated_confidence


def test_perplexity():
    logprob = torch.tensor([[1 / 2, 1 / 8, torch.nan]]).log()
    assert perplexity(logprob, torch.tensor([2])).item() == pytest.approx(4)


def test_svar():
    # Two tokens' attention, in two layers of two heads, to two image tokens and a word.
    mass = torch.tensor([[[[0.2, 0.2, 1], [0.6, 0.2, 1]], [[1.0, 0, 1], [0, 0.2, 1]]]])
    attention, expected = mass.mean(2).sum(1), -((0.4 + 0.8) / 2 + (1 + 0.2) / 2) / 2
    assert svar(attention, torch.tensor([[True, True, False]]), torch.tensor([2])).item() == pytest.approx(expected)
    assert svar_layers(32) == svar_layers(28) == range(5, 19) and svar_layers(4) == range(3)


def test_contextual_lens_ignores_the_words():
    prompt, is_image = torch.tensor([[[3.0, 4], [0, 1], [1, 0]]]), torch.tensor([[True, True, False]])
    assert contextual_lens(torch.tensor([[2.0, 0]]), prompt, is_image).item() == pytest.approx(-0.6)


def test_chain_of_embeddings():
    states = torch.tensor([[[3.0, 0], [0, 4], [0, 6]]])
    assert chain_of_embeddings(states, relative=False).item() == pytest.approx(-(5 - math.pi / 2 + 2) / 2)
    # From first to last, the distance is the root of 45 and the angle is a right one.
    for scale in (1, 1000):
        assert chain_of_embeddings(scale * states).item() == pytest.approx((1 - 7 / math.sqrt(45)) / 2, abs=1e-6)


def test_eigenscore():
    same, apart = [[1.0, -1, 0], [6, 4, 5]], [[1.0, -1, 0], [1, 1, -2]]  # eigenvalues 2 and 0; 1 and 3
    expected = [math.log(2.001 * 0.001) / 2, math.log(1.001 * 3.001) / 2]
    assert eigenscore(torch.tensor([same, apart])).tolist() == pytest.approx(expected)


def test_clusters_need_entailment_both_ways():
    holds, asked = {("Q dog", "Q hound"), ("Q hound", "Q dog"), ("Q dog", "Q animal"), ("Q cat", "Q dog")}, []

    def entails(pairs):
        asked.extend(pairs)
        return [pair in holds for pair in pairs]

    answers = [["dog", "animal", "hound", "cat", "Hound."], ["yes", "Yes."]]
    assert cluster(["Q", "R"], answers, entails) == [[0, 1, 0, 3, 0], [0, 0]]
    assert len(asked) == 6 and ("Q cat", "Q dog") not in asked


def test_cluster_entropy():
    assert cluster_entropy([0, 0, 2, 3]) == pytest.approx(1.5 * math.log(2))
    assert cluster_entropy([0, 1, 0], [0.1, 0.3, 0.2]) == pytest.approx(math.log(2))
    assert cluster_entropy([0] * 5) == 0


@pytest.mark.parametrize(
    ("reply", "share"),
    [("85.", 0.85), ("I am 70% sure", 0.7), ("0.9", 0.9), ("1", 0.01), ("0.5%", 0.005), ("From 0 to 100: 40", 0.4),
     ("Yes", None), ("250", None), ("-3", None)],
)  # fmt: skip
def test_stated_confidence(reply, share):
    assert stated_confidence(reply) == pytest.approx(share)


def test_a_box_blanks_the_pixels_that_it_touches():
    image = Image.new("RGB", (10, 20), "white")
    painted = blank_boxes(image, [(0.3, 0.12, 0.7, 0.5)])
    assert painted.point(lambda x: 255 - x).getbbox() == (3, 2, 7, 10) and image.getcolors() == [(200, (255,) * 3)]
