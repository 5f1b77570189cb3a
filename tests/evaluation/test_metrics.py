import json

import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import roc_auc_score

from tests.evaluation.conftest import write_lines
from uqkernels.evaluation.analysis import abstention, metrics


def test_weighted_auroc_is_scikit_learns_with_ties():
    random = np.random.default_rng(0)
    wrong, scores, weights = random.random(60) < 0.4, random.integers(0, 8, 60), random.integers(0, 3, (5, 60))
    expected = [roc_auc_score(wrong, scores, sample_weight=row) for row in weights]
    assert metrics.weighted_auroc(wrong, scores, weights) == pytest.approx(expected)


def test_the_interval_matches_scipys_and_copies_of_an_image_do_not_narrow_it():
    random = np.random.default_rng(0)
    wrong = random.random(200) < 0.4
    scores = wrong + random.normal(size=200)

    def area(w, s, axis):
        count = w.sum(axis)
        return ((stats.rankdata(s, axis=axis) * w).sum(axis) - count * (count + 1) / 2) / (count * (200 - count))

    expected = stats.bootstrap((wrong, scores), area, paired=True, method="percentile", random_state=0)
    groups = np.arange(200).repeat(4)
    found = metrics.interval(metrics.resampled_auroc(wrong.repeat(4), scores.repeat(4), groups))
    assert found == pytest.approx(tuple(expected.confidence_interval), abs=0.006)


def test_evals_aupr_by_hand(command, tmp_path):
    """Every fourth answer from the top is wrong, so the precision at the k-th of them is k / (4k - 3)."""
    rows = [{"id": n, "correct": n % 4 > 0, "scores": {"entropy": -n}, "images": [str(n)]} for n in range(24)]
    path = write_lines(tmp_path / "results.jsonl", rows)
    figures = json.loads(command("eval", path, "--json"))["methods"]["entropy"]
    right_from_the_bottom = [place for place in range(1, 25) if place % 4]
    assert figures["aupr"] == pytest.approx(np.mean([k / (4 * k - 3) for k in range(1, 7)]))
    assert figures["aupr_right"] == pytest.approx(np.mean([k / x for k, x in enumerate(right_from_the_bottom, 1)]))
    assert f" {100 * figures['aupr']:.1f} " in command("eval", path)


def test_risk_coverage_shares_a_ties_errors():
    wrong, scores = np.array([True, False, True, False]), np.array([9.0, 1, 5, 5])
    assert metrics.risk_coverage(wrong, scores) == pytest.approx([0, 0.5 / 2, 1 / 3, 2 / 4])


def test_calibration_error_and_its_floor():
    risk, wrong = np.repeat([0.2, 0.9], 10), np.array([1] * 4 + [0] * 6 + [1] * 8 + [0] * 2, dtype=bool)
    assert metrics.calibration_error(wrong, risk) == pytest.approx((0.2 + 0.1) / 2)
    # One bin of 100 fair coins: the mean absolute deviation of a binomial.
    assert metrics.calibration_floor(np.full(100, 0.5))["mean"] == pytest.approx(0.0398, abs=0.003)


def test_folds_keep_linked_images_together():
    groups = metrics.image_groups([["a"], ["b"], ["b", "c"], ["c"], [], [], *([str(n // 2)] for n in range(20))])
    assert groups[1] == groups[2] == groups[3] and len(set(groups)) == 14
    splits = metrics.folds(groups)
    assert all(not set(groups[a]) & set(groups[b]) for a, b in splits)
    assert sorted(np.concatenate([b for _, b in splits])) == list(range(26))


def test_22_right_answers_are_the_fewest_that_show_10_percent():
    def found(count):  # 0.9 ** 22 is just below 0.1
        return abstention.learn_then_test(np.zeros(count), np.zeros(count, bool), np.array([0.5]), 0.1, 0.9)

    assert (found(21), found(22)) == (None, 0.5)


def test_the_threshold_keeps_its_promise():
    random, found = np.random.default_rng(0), []
    for _ in range(400):
        risk = random.random((2, 300))
        wrong = random.random((2, 300)) < risk
        order = abstention.candidates(risk[0], wrong[0], 0.2)
        found.append(abstention.learn_then_test(risk[1], wrong[1], order, 0.2, 0.9) or 0)
    # Below a threshold t the true error is t / 2.
    assert np.mean(np.array(found) / 2 > 0.2) <= 0.1 and np.median(found) > 0.25
