"""From the runs of `measure.py` to bench/results/vauq.json and the example calibration, and the README's tables.

    python -m bench.vauq.tables WORK [PART ...]

A PART is all, fit, subset, chain or authors; the others keep their saved figures.
"""

import functools
import json
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from scipy import stats

from bench.markdown import table
from bench.vauq.measure import FILES, STAGES
from uqkernels.evaluation.analysis import answer_fitting, compare, metrics, risk_models
from uqkernels.evaluation.analysis.compare import with_interval
from uqkernels.evaluation.analysis.labelled import Labelled, read_labelled

ROOT = Path(__file__).parents[2]
SAVED = ROOT / "bench/results/vauq.json"
MAX_ERROR = 0.2
MODES, KINDS = ("exact", "cached"), ("presence", "count", "aokvqa")
_SAVED_MODEL = "; layers {layers[0]}:{layers[1]}, mask ratio {mask_ratio:g}, alpha {alpha:g}; {trained_on} items"
Figures = dict[str, Any]


def _everything(work: Path) -> Labelled:
    return read_labelled([work / f"{name}.jsonl" for name in FILES], features=True)


def _rank(data: Labelled, scores: np.ndarray) -> Figures:
    has = np.isfinite(scores)
    if note := metrics.shortfall(data.wrong[has], data.groups[has]):
        return {"note": note}
    return compare.ranking(data.wrong[has], scores[has], data.scores("entropy")[has], data.groups[has])


def _grid(data: Labelled) -> list[Figures]:
    entropy, masked = data.scores("entropy"), np.array([row["masked_entropy"] for row in data.rows])
    points = []
    for point, information in zip(data.settings["grid"], masked.T - entropy, strict=True):
        best = max(risk_models.ALPHAS, key=lambda a, x=information: metrics.auroc(data.wrong, entropy - a * x))
        points.append({"point": point, "best_alpha": best, **_rank(data, entropy - best * information)})
    return points


def all_items(work: Path) -> Figures:
    data = _everything(work)
    entropy, alphas = data.scores("entropy"), (0.05, 0.1, 0.2, 0.3, 0.6, 1.2)
    exact, cached, kinds = (
        data.scores("image_information"),
        data.scores("image_information_cached"),
        data.column("kind"),
    )
    information = {"All": exact, "All, cached": cached} | {x: np.where(kinds == x, exact, np.nan) for x in KINDS}
    return compare.compare(data, "kind") | {
        "alpha": {str(a): {name: _rank(data, entropy + a * x) for name, x in information.items()} for a in alphas},
        "grid": _grid(data),
        "rank_correlation": float(stats.spearmanr(data.scores("vauq"), data.scores("vauq_cached")).statistic),
    }


def fits(work: Path) -> Figures:
    data = _everything(work)
    fitted = {mode: answer_fitting.fit(data, mode, MAX_ERROR) for mode in MODES}
    fitted["exact"].save(ROOT / "examples/smolvlm-256m.calibration.json")
    return {
        mode: {**x.config.to_json(), "probe": x.state_layer is not None, "threshold": x.threshold, **x.measured}
        for mode, x in fitted.items()
    }


def subset(work: Path) -> Figures:
    data = read_labelled([work / "subset.jsonl"])
    for row in data.rows:  # elsewhere a row without a kind counts under its file's name
        row["columns"].setdefault("kind", "aokvqa")
    figures, entropy, alpha = compare.compare(data, "kind"), data.scores("entropy"), data.settings["alpha"]
    variants = {name: (data.scores(name) - entropy) / alpha for name in figures["methods"] if name.startswith("vauq")}
    return figures | {"information_alone": {name: _rank(data, scores) for name, scores in variants.items()}}


def some_methods(stage: str, work: Path) -> Figures:
    """The stage's own methods beside entropy and VAUQ, on as many items as it has finished."""
    data = read_labelled([work / f"{stage}.jsonl"], compare_methods=True)
    for row in data.rows:  # these stages share vision features with others, so their times would mislead
        row["scores"], row["seconds"] = {x: row["scores"][x] for x in ("entropy", "vauq", *STAGES[stage][1])}, {}
    return compare.compare(data, None)


def _named(name: str, part: Figures) -> str:
    return f"`{name}`" + " †" * (name in part.get("other_settings", ()))


def _methods(part: Figures) -> str:
    if "note" in part:
        return f"No figures, with {part['note']}."
    rows = [[_named(name, part), *cells] for name, *cells in compare.table(part)]
    filled = [index for index in range(len(compare.HEADINGS)) if any("".join(row[index : index + 1]) for row in rows)]
    headings, *rows = ([row[index] for index in filled if index < len(row)] for row in (compare.HEADINGS, *rows))
    return f"{compare.headline(part)}.\n\n{table(headings, rows)}"


def _cell(figures: Figures | None, difference: bool = False) -> str:
    return with_interval(figures or {}, difference) or "too few"


def _by_kind(figures: Figures) -> str:
    parts = [figures["parts"][kind] for kind in KINDS]
    headings = ["Method", *(f"{kind}: {compare.headline(part)}" for kind, part in zip(KINDS, parts, strict=True))]
    names = (row[0] for row in compare.table(figures))
    rows = ([_named(name, figures), *(_cell(part["methods"].get(name)) for part in parts)] for name in names)
    return table(headings, rows)


def _fit_tables(fitted: Figures) -> dict[str, str]:
    def row(title: str, cell: Any) -> list[str]:
        return [title, *(cell(fitted[mode]) for mode in MODES)]

    def threshold(x: Figures) -> str:
        shown = "risk {threshold:.3f}: shows {shown} of {items} held-out answers, {wrong} of them wrong"
        return "not supported" if x["threshold"] is None else shown.format(**x | x["threshold_test"])

    def error(x: Figures) -> str:
        own, mean, top = (100 * v for v in (x["calibration_error"], *x["calibration_floor"].values()))
        return f"{own:.1f} ({mean:.1f}; {top:.1f})"

    def over_vauq(x: Figures) -> str:
        return "{:+.1f} ({:+.1f} to {:+.1f})".format(*(100 * value for value in x["risk_versus_tuned_vauq"]))

    scores = {
        "`risk`": "risk",
        "Entropy": "entropy",
        "Tuned VAUQ": "tuned_vauq",
        "Kind and answer text": "kind_and_answer",
    }
    rows = [row(title, lambda x, name=name: _cell(x["out_of_fold"][name])) for title, name in scores.items()]
    rows += [
        row("`risk`'s gain over entropy", lambda x: _cell(x["out_of_fold"]["risk"], True)),
        row("`risk` less tuned VAUQ", over_vauq),
        row("Calibration error (an exactly calibrated score's mean; 95th percentile)", error),
        row(
            "Saved model",
            lambda x: ("probe" if x["probe"] else "VAUQ") + _SAVED_MODEL.format(**x),
        ),
        row(f"Threshold for at most {MAX_ERROR:.0%} wrong, 90% confidence", threshold),
    ]
    seen, unseen = fitted["exact"]["within_kind"], fitted["exact"]["unseen_kind"]
    columns = [(seen, "entropy"), (seen, "kind_and_answer"), (seen, "probe"), (unseen, "probe")]
    controls = ([kind, *(_cell(source[kind].get(name)) for source, name in columns)] for kind in KINDS)
    return {
        "fit": table(["", "Exact replay", "Cached replay"], rows),
        "controls": table(["Kind", "Entropy", "Answer text", "Probe, kind seen", "Probe, kind unseen"], controls),
    }


def _subset_tables(some: Figures) -> dict[str, str]:
    alone = ([f"`{name}`", _cell(x)] for name, x in some["information_alone"].items())
    return {
        "subset": _methods(some),
        "subset_kinds": _by_kind(some),
        "variants": table(["Variant", "AUROC of its image information alone (95%)"], alone),
    }


def _grid_table(grid: list[Figures]) -> str:
    cells = {tuple(x["point"]): f"{_cell(x, True)} at {x['best_alpha']:g}" for x in grid}
    columns = list(dict.fromkeys(point[:3] for point in cells))
    rows = ([f"{r:g}", *(cells[*c, r] for c in columns)] for r in sorted({point[3] for point in cells}))
    return table(["Mask ratio", *("{}, layers {}:{}".format(*column) for column in columns)], rows)


def tables() -> dict[str, str]:
    saved = json.loads(SAVED.read_text())
    every = saved["all"]
    alphas = ([alpha, *(_cell(one, True) for one in x.values())] for alpha, x in every["alpha"].items())
    boxes = every["box_attention"]
    ratios = np.divide(*(np.reshape(boxes[side], (-1, 5)).sum(1) for side in ("inside", "outside")))
    spans = [f"{start}:{start + 5}" for start in boxes["layers"][::5]]
    return {
        "all": _methods(every),
        "kinds": _by_kind(every),
        "grid": _grid_table(every["grid"]),
        "alpha": table(["Alpha", *every["alpha"]["0.1"]], alphas),
        "layers": table(["Layers", *spans], [[f"Ratio over {boxes['items']} items", *(f"{x:.2f}" for x in ratios)]]),
        **(_fit_tables(saved["fit"]) if "fit" in saved else {}),
        **(_subset_tables(saved["subset"]) if "subset" in saved else {}),
        **{stage: _methods(saved[stage]) for stage in ("chain", "authors") if stage in saved},
    }


def main(work: Path, parts: Sequence[str]) -> None:
    steps: dict[str, Callable[[Path], Figures]] = {"all": all_items, "fit": fits, "subset": subset}
    steps |= {stage: functools.partial(some_methods, stage) for stage in ("chain", "authors")}
    saved = json.loads(SAVED.read_text()) if SAVED.exists() else {}
    saved |= {part: steps[part](work) for part in parts or steps}
    SAVED.write_text(json.dumps(json.loads(json.dumps(saved), parse_float=lambda x: round(float(x), 6))) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
