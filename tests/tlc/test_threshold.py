import math

import numpy as np
import pytest
import torch

from uqkernels import InputError, ops
from uqkernels.tlc import fit_threshold


@pytest.mark.parametrize("seed", range(20))
def test_most_recall_at_the_precision_by_brute_force(seed):
    rng = np.random.default_rng(seed)
    values = rng.integers(0, 12, 40) / 12  # with ties, and not exact in float32
    correct, target = rng.random(40) < 0.4 + 0.6 * values, rng.choice([0.8, 0.9, 1.0])
    cuts = [(correct[values >= cut].mean(), correct[values >= cut].sum()) for cut in set(values)]
    reaching = [hits for precision, hits in cuts if precision >= target]
    fit = fit_threshold(values, correct, target)
    assert fit.reached == bool(reaching)
    if reaching:
        assert fit.recall == max(reaching) / correct.sum()
    else:
        assert fit.precision == max(cuts)[0]
    # The op keeps exactly what the fit counted.
    confidence = torch.tensor(values, dtype=torch.float32).view(-1, 1, 1)
    kept = ops.beam_rerank(confidence, torch.zeros(40, 1, 1, dtype=torch.int32), fit.value).accepted.numpy()
    assert (kept.sum(), correct[kept].mean()) == (fit.kept, fit.precision)


def test_precision_can_recover_further_down():
    fit = fit_threshold([9, 8, 7, 6, 5, 4, math.nan], [True, False, True, True, True, False, True], 0.8)
    assert (fit.value, fit.reached, fit.precision, fit.recall) == (5, True, 0.8, 0.8)


def test_an_unreachable_precision_is_reported():
    fit = fit_threshold([0.75, 0.5, 0.25], [False, True, True])
    assert (fit.reached, fit.value, fit.precision) == (False, 0.25, 2 / 3)


@pytest.mark.parametrize("arguments", [([], []), ([1], [True, False]), ([1], [True], 99), ([1], [0.5])])
def test_bad_arguments(arguments):
    with pytest.raises(InputError):
        fit_threshold(*arguments)
