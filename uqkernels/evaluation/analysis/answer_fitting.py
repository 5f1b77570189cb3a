"""Fits the risk of whole answers to labelled results, and measures it by nested cross-validation.

Each training fold tunes VAUQ, picks the probe's regularisation and decides whether to use the probe, all by itself.
It is then judged on images that it never saw, so none of those choices flatters the figures.
"""

from typing import Any

import numpy as np
from sklearn.feature_extraction import DictVectorizer
from sklearn.linear_model import LogisticRegression

from uqkernels.errors import InputError
from uqkernels.evaluation.analysis import compare, cut_offs, fitting, metrics
from uqkernels.evaluation.analysis.labelled import Labelled
from uqkernels.evaluation.analysis.risk_models import Evidence, Trained, train
from uqkernels.files import arrays
from uqkernels.scoring.calibration import Calibration, fitted_settings, reask_features
from uqkernels.scoring.config import VAUQConfig
from uqkernels.text.wording import normalise

_MIN_ITEMS, _MIN_EACH = 50, 10
_MOST_KINDS = 12


def _shortfall(data: Evidence) -> str | None:
    return metrics.shortfall(data.wrong, data.groups, _MIN_ITEMS, _MIN_EACH)


def _reask(data: Labelled) -> np.ndarray:
    """[n, 2] from the method `reask` or from a short answer's claim, or [n, 0] if the results do not have it."""
    if not all("reask" in row["scores"] or "claims" in row for row in data.rows):
        return np.empty((len(data.rows), 0))
    in_claims = (next((own["signals"].get("reask") for own in row.get("claims", ())), None) for row in data.rows)
    values = [row["scores"].get("reask", value) for row, value in zip(data.rows, in_claims, strict=True)]
    return np.array(list(map(reask_features, values)), dtype=float)[:, : 0 if set(values) == {None} else 2]


def gather(data: Labelled, replay: str | None) -> tuple[Evidence, list[list[Any]]]:
    """The results as arrays, for one replay mode (by default the first), and the settings recorded in that mode."""
    if note := metrics.shortfall(data.wrong, data.groups, _MIN_ITEMS, _MIN_EACH):
        raise InputError(f"cannot fit with {note}")
    try:
        grid = data.settings["grid"]
        replay = replay or grid[0][0]
        if not (columns := [index for index, point in enumerate(grid) if point[0] == replay]):
            raise InputError(f"the results have no {replay} replay: `uqkernels run --replay {replay}` records it")
        masked = np.array([row["masked_entropy"] for row in data.rows], dtype=float)[:, columns]
        heads, states = (np.stack([arrays.unpack(row["features"][replay][i]) for row in data.rows]) for i in (0, 1))
        reask = _reask(data)
    except InputError:
        raise
    except (AttributeError, KeyError, IndexError, TypeError, ValueError):
        raise InputError("the results lack the settings or features that `uqkernels run` records for a fit") from None
    evidence = Evidence(data.wrong, data.groups, data.scores("entropy"), masked, heads, states, reask)
    if not all(np.isfinite(x).all() for x in vars(evidence).values()):
        raise InputError("the results hold NaN or infinity")
    return evidence, [grid[index] for index in columns]


def _predictions(trained: Trained, data: Evidence) -> list[np.ndarray]:
    """By the chosen model, by tuned VAUQ, and by the probe if there is one."""
    return [model.risk(data) for model in (trained.chosen, trained.vauq, trained.probe) if model is not None]


def _habits(data: Labelled, kinds: np.ndarray, splits: list[metrics.Split]) -> np.ndarray:
    """The first control: a cross-validated risk from only the kind of question and the answer's text."""
    answers = (" ".join(normalise(str(row.get("answer", "")))) for row in data.rows)
    cells = [{"kind": str(kind), "answer": x, "both": f"{kind}/{x}"} for kind, x in zip(kinds, answers, strict=True)]
    features, wrong, risk = DictVectorizer().fit_transform(cells), data.wrong, np.empty(len(kinds))
    features.indices, features.indptr = features.indices.astype(np.int32), features.indptr.astype(np.int32)
    for inside, outside in splits:
        risk[outside] = LogisticRegression().fit(features[inside], wrong[inside]).predict_proba(features[outside])[:, 1]
    return risk


def _unseen_kind(
    data: Evidence, own: np.ndarray, splits: list[metrics.Split], seed: int, probe: bool
) -> dict[str, Any]:
    """The second control: the AUROC on one kind of question, the items `own`, when no fold trains on that kind."""
    test, risks = data[own], np.empty(len(own))
    if note := metrics.shortfall(test.wrong, test.groups) or _shortfall(data[~own]):
        return {"note": note}
    name = "probe" if probe else "tuned_vauq"
    for inside, outside in splits:
        if len(set((others := data[inside[~own[inside]]]).groups)) < metrics.FOLDS:
            return {"note": "too few items of other kinds"}
        risks[outside] = _predictions(train(others, seed, probe), data[outside])[-1]
    return {name: compare.ranking(test.wrong, risks[own], test.entropy, test.groups)}


def measure(labelled: Labelled, data: Evidence, by: str, seed: int, probe: bool, max_error: float) -> dict[str, Any]:
    """The cross-validated figures and controls that go into `Calibration.measured`."""
    splits, kinds = metrics.folds(data.groups, seed), labelled.column(by)
    found = fitting.out_of_fold(data, splits, lambda some, rest: _predictions(train(some, seed, probe), rest))
    scores = {"entropy": data.entropy, **dict(zip(("risk", "tuned_vauq", "probe"), found, strict=False))}
    scores["kind_and_answer"] = _habits(labelled, kinds, splits)

    def rankings(own: np.ndarray) -> dict[str, Any]:
        wrong, groups = data.wrong[own], data.groups[own]
        if note := metrics.shortfall(wrong, groups):
            return {"note": note}
        return {name: compare.ranking(wrong, x[own], data.entropy[own], groups) for name, x in scores.items()}

    over_vauq = compare.ranking(data.wrong, scores["risk"], scores["tuned_vauq"], data.groups)
    names, counts = np.unique(kinds, return_counts=True)
    largest = sorted(map(str, names[np.argsort(-counts, kind="stable")][:_MOST_KINDS])) if len(names) > 1 else []
    return {
        **fitting.figures(data, scores["risk"], seed),
        "out_of_fold": rankings(np.ones(len(kinds), dtype=bool)),
        "risk_versus_tuned_vauq": [over_vauq["versus_entropy"], *over_vauq["versus_entropy_interval"]],
        "suggested": cut_offs.suggest(data.wrong, scores["risk"], data.groups, max_error),
        "by": by,
        "within_kind": {name: rankings(kinds == name) for name in largest},
        "unseen_kind": {name: _unseen_kind(data, kinds == name, splits, seed, probe) for name in largest},
    }


def fit(
    labelled: Labelled,
    replay: str | None = None,
    max_error: float = 0.1,
    confidence: float = 0.9,
    by: str = "kind",
    seed: int = 0,
    probe: bool = True,
) -> Calibration:
    """What `uqkernels fit` does. The arguments are its options, which docs/calibration.md describes."""
    data, grid = gather(labelled, replay)

    def learn(some: Evidence) -> tuple[Trained, np.ndarray] | None:
        return None if _shortfall(some) else (own := train(some, seed, probe), own.out_of_fold)

    certified = fitting.with_tested_cut_off(data, learn, lambda own, x: own.chosen.risk(x), max_error, confidence, seed)
    trained, limit, how = certified or (train(data, seed, probe), None, {"trained_on": len(data.wrong)})
    model = trained.chosen
    mode, start, stop, ratio = grid[model.tuned.combination]
    return Calibration(
        VAUQConfig(range(start, stop), ratio, model.tuned.alpha, mode),
        fitted_settings(labelled.settings),
        tuple(model.weights),
        model.bias,
        labelled.settings["state_layer"] if model.probe else None,
        limit,
        max_error,
        confidence,
        fitting.rounded(measure(labelled, data, by, seed, probe, max_error) | how),
        reask=bool(data.reask.size),
    )
