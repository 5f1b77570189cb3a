"""How well each method picks out wrong answers, overall and for each value of a column, and the table of that."""

from typing import Any

import numpy as np
from sklearn.metrics import roc_curve

from uqkernels.errors import InputError
from uqkernels.evaluation.analysis import cut_offs, metrics
from uqkernels.evaluation.analysis.labelled import Labelled

_MOST_VALUES, _CURVE_POINTS = 50, 200


def ranking(
    wrong: np.ndarray, scores: np.ndarray, baseline: np.ndarray, groups: np.ndarray, name: str = "entropy"
) -> dict[str, Any]:
    """AUROC, and its difference on the same items from that of `baseline`, called `name`. Each has a 95% interval."""
    own, figures = metrics.resampled_auroc(wrong, scores, groups), {"auroc": metrics.auroc(wrong, scores)}
    if not np.isfinite(baseline).all():
        return {**figures, "interval": metrics.interval(own)}
    return {
        **figures,
        "interval": metrics.interval(own),
        f"versus_{name}": figures["auroc"] - metrics.auroc(wrong, baseline),
        f"versus_{name}_interval": metrics.interval(own - metrics.resampled_auroc(wrong, baseline, groups)),
    }


def _thinned(x: np.ndarray, y: np.ndarray) -> list[list[float]]:
    return np.column_stack([x, y])[np.linspace(0, len(x) - 1, min(len(x), _CURVE_POINTS)).astype(int)].tolist()


def _part(data: Labelled, chosen: np.ndarray, curves: bool) -> dict[str, Any]:
    wrongs, all_groups, baseline = data.wrong, data.groups, data.scores(data.baseline)
    part: dict[str, Any] = {"items": int(chosen.sum()), "wrong": int(wrongs[chosen].sum()), "methods": {}}
    if note := metrics.shortfall(wrongs[chosen], all_groups[chosen], unit=data.unit):
        return part | {"note": note}
    for name in dict.fromkeys(name for row in data.rows for name in row["scores"]):
        scores = data.scores(name)
        has = chosen & np.isfinite(scores)
        wrong, scores, groups = wrongs[has], scores[has], all_groups[has]
        figures: dict[str, Any] = {"items": len(wrong)}
        part["methods"][name] = figures
        if note := metrics.shortfall(wrong, groups, unit=data.unit):
            figures["note"] = note if len(wrong) else "no scores"
            continue
        risk = scores if data.is_probability(name) else metrics.as_probability(wrong, scores, groups)
        costs = (
            data.rows[index].get("seconds", {}).get("vauq" if name == "risk" else name) for index in has.nonzero()[0]
        )
        seconds, errors = [x for x in costs if x is not None], metrics.risk_coverage(wrong, scores)
        figures |= ranking(wrong, scores, baseline[has], groups, data.baseline) | {
            "aupr": metrics.aupr(wrong, scores),
            "aupr_right": metrics.aupr(~wrong, -scores),
            "aurc": float(errors.mean()),
            "calibration_error": metrics.calibration_error(wrong, risk),
            "calibration_floor": metrics.calibration_floor(risk)["mean"],
            "seconds": float(np.mean(seconds)) if seconds else None,
        }
        if curves:
            figures["curves"] = {
                "roc": _thinned(*roc_curve(wrong, scores)[:2]),
                "risk_coverage": _thinned(np.arange(1, len(wrong) + 1) / len(wrong), errors),
                "reliability": metrics.reliability(wrong, risk),
            }
    return part


def _box_attention(data: Labelled) -> dict[str, Any] | None:
    found = [row["box_attention"] for row in data.rows if row.get("box_attention")]
    if not found:
        return None
    means = {side: np.mean([one[side] for one in found], axis=0).tolist() for side in ("inside", "outside")}
    return {"items": len(found), "layers": found[0]["layers"], **means}


def _cut_offs(data: Labelled, score: str | None, max_error: float) -> dict[str, Any] | None:
    """For `score`, or else for the one that a user would act on. None if there are too few items."""
    known = list(dict.fromkeys(name for row in data.rows for name in row["scores"]))
    if score is not None and known and score not in known:
        raise InputError(f"the results have no score {score!r}: they have {', '.join(known)}")
    score = score or next((name for name in ("risk", "doubt", "vauq", *known) if name in known), "")
    has = np.isfinite(data.scores(score))
    items = (data.wrong[has], data.scores(score)[has], data.groups[has])
    if metrics.shortfall(items[0], items[2]):
        return None
    suggested = cut_offs.suggest(*items, max_error)
    return {"score": score, "rows": cut_offs.spread(*items), "max_error": max_error, "suggested": suggested}


def compare(
    data: Labelled, by: str | None = None, curves: bool = False, score: str | None = None, max_error: float = 0.1
) -> dict[str, Any]:
    """The figures of `uqkernels eval`, as fractions. Where there are too few items, a `note` takes their place."""
    values = np.array([])
    if by is not None and data.rows:
        if not data.has_column(by):
            known = sorted({"file"}.union(*(row.get("columns", ()) for row in data.rows)))
            raise InputError(f"the results have no column {by!r}: they have {', '.join(known)}")
        if len(set(values := data.column(by))) > _MOST_VALUES:
            raise InputError(f"the column {by!r} has {len(set(values))} values, and {_MOST_VALUES} is the limit")
    seconds = [row["seconds"]["answer"] for row in data.rows if "answer" in row.get("seconds", ())]
    return {
        **_part(data, np.ones(len(data.rows), dtype=bool), curves),
        "unit": data.unit,
        "cut_offs": _cut_offs(data, score, max_error),
        "left_out": dict(data.left_out),
        "answer_seconds": float(np.mean(seconds)) if seconds else None,
        "by": by,
        "parts": {str(value): _part(data, values == value, False) for value in sorted(set(values))},
        "box_attention": _box_attention(data),
    }


HEADINGS = ("Method", "Items", "AUROC (95%)", "Gain over entropy (95%)", "AUPR", "AURC", "ECE (chance)", "Added ms")


def headings(baseline: str) -> list[str]:
    return [heading.replace("entropy", baseline) for heading in HEADINGS]


def with_interval(figures: dict[str, Any], difference: bool = False) -> str:
    """A table cell such as "71.2 (68.0 to 74.1)": the AUROC or, with `difference`, its gain over the baseline."""
    gain = "versus_logprob" if "versus_logprob" in figures else "versus_entropy"
    value, ends = (gain, f"{gain}_interval") if difference else ("auroc", "interval")
    if value not in figures:
        return ""
    middle, low, high = (f"{100 * x:{'+' if difference else ''}.1f}" for x in (figures[value], *figures[ends]))
    return f"{middle} ({low} to {high})"


def table(part: dict[str, Any], baseline: str = "entropy") -> list[list[str]]:
    """The cells under `HEADINGS`, best method first. A method with no figures has only a name, count and note."""
    rows = []
    for name, x in sorted(part["methods"].items(), key=lambda entry: -entry[1].get("auroc", -1)):
        cells = (
            [x["note"]]
            if "note" in x
            else [
                with_interval(x),
                "" if name == baseline else with_interval(x, difference=True),
                f"{100 * x['aupr']:.1f}" if "aupr" in x else "",
                f"{100 * x['aurc']:.1f}",
                f"{100 * x['calibration_error']:.1f} ({100 * x['calibration_floor']:.1f})",
                "" if x["seconds"] is None else f"{1000 * x['seconds']:,.0f}",
            ]
        )
        rows.append([name, str(x["items"]), *cells])
    return rows


def headline(part: dict[str, Any]) -> str:
    return f"{part['items']} items" + (f", {part['wrong'] / part['items']:.1%} wrong" if part["items"] else "")


LEGEND = (
    "AUROC is the chance, in percent, that a wrong answer scores higher than a right one: 50 is guessing. Gain over "
    "entropy is the method's AUROC minus entropy's. Intervals come from resampling whole images. AUPR is the average "
    "precision in finding wrong answers: guessing gives the share that is wrong. AURC is the error "
    "rate among the k most trusted answers, averaged over all k: lower is better. ECE is the calibration error, with "
    "what a perfectly calibrated score would show by chance in brackets; a raw score is first turned into a "
    "probability by cross-validation. Added ms is the time that the method adds to answering one item."
)


def legend(unit: str, baseline: str) -> str:
    note = " logprob is the summed log-probability of the tokens, negated." * (unit != "answer")
    return (
        LEGEND.replace("entropy", baseline).replace("wrong answer", f"wrong {unit}").replace("answers", f"{unit}s")
        + note
    )
