import pytest

from uqkernels.baselines.helpers import Entailment, Rephraser
from uqkernels.baselines.meanings import cluster

pytestmark = pytest.mark.real_model


def test_the_entailment_model_groups_answers_by_meaning():
    answers = [["2.", "Two.", "5."], ["No.", "Yes."]]
    assert cluster(["How many cats are there?", "Is it red?"], answers, Entailment()) == [[0, 0, 2], [0, 1]]


def test_rephrasing_rewords_the_question_and_keeps_the_instruction():
    prompts = ["How many cups are in the image? Answer with a number.", "What is the man holding?\nA. bat\nB. cup"]
    count, choice = Rephraser()(prompts, [0.1, 0.5], [0, 1])
    assert count.endswith("? Answer with a number.") and "cups" in count and choice.endswith("?\nA. bat\nB. cup")
    assert [count, choice] != prompts
