"""One self-contained HTML page for what `compare` found."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jinja2

from uqkernels.evaluation.analysis import compare, cut_offs
from uqkernels.evaluation.analysis.labelled import Labelled
from uqkernels.evaluation.analysis.report_page import PAGE
from uqkernels.evaluation.run import heat_maps
from uqkernels.files.lines import Row

Points = Sequence[Sequence[float]]
_HEIGHT = 150


def _ticks(top: float) -> list[float]:
    """Round numbers from 0 to at least `top`, in at most six steps."""
    power = 10 ** math.floor(math.log10(top / 6))
    step = next(power * factor for factor in (1, 2, 5, 10) if 6 * power * factor >= top)
    return [step * index for index in range(math.ceil(top / step - 1e-9) + 1)]


def _chart(x: str, y: str, lines: dict[str, Points], width: int = 180) -> dict[str, Any]:
    """What the template needs to draw a chart. `lines` maps a CSS class to its points. The axes start at zero."""
    xs, ys = (_ticks(max(point[axis] for line in lines.values() for point in line) or 1) for axis in (0, 1))

    def place(a: float, b: float) -> tuple[float, float]:
        return round(a / xs[-1] * width, 1), round((1 - b / ys[-1]) * _HEIGHT, 1)

    return {
        "x": x,
        "y": y,
        "width": width,
        "height": _HEIGHT,
        "x_ticks": [(place(tick, 0)[0], f"{tick:g}") for tick in xs],
        "y_ticks": [(place(0, tick)[1], f"{tick:g}") for tick in ys],
        "lines": {style: " ".join("{},{}".format(*place(*p)) for p in line) for style, line in lines.items()},
    }


def _curves(own: dict[str, Points], entropy: dict[str, Points]) -> list[dict[str, Any]]:
    diagonal, error = [(0, 0), (1, 1)], own["risk_coverage"][-1][1]
    kinds: dict[str, tuple[str, str, Points]] = {
        "roc": ("Right answers flagged", "Wrong answers flagged", diagonal),
        "risk_coverage": ("Share of answers shown", "Error among them", [(0, error), (1, error)]),
        "reliability": ("Stated risk", "Share that was wrong", diagonal),
    }
    return [
        _chart(x, y, {"guide": guide, "other": entropy.get(kind, []), "own": own[kind]})
        for kind, (x, y, guide) in kinds.items()
    ]


def _layers(found: dict[str, Any]) -> dict[str, Any]:
    inside, outside = (
        [(layer, 100 * x) for layer, x in zip(found["layers"], found[side], strict=True)]
        for side in ("inside", "outside")
    )
    return _chart("Decoder layer", "Attention per token (%)", {"other": outside, "own": inside}, width=480)


def mistakes_with_photos(data: Labelled, moved_to: str | None) -> list[Row]:
    """The rows to show. Each that has an `attention_map` gains a `heatmap`, which is None if its photo is gone."""
    return [
        row | {"heatmap": heat_maps.drawn(row, row["folder"], moved_to)} if "attention_map" in row else row
        for row in data.mistakes
    ]


def render(data: Labelled, figures: dict[str, Any], mistakes: Sequence[Row]) -> str:
    """The page's HTML. `figures` comes from `compare.compare(..., curves=True)`."""
    ranked = sorted(figures["methods"].items(), key=lambda entry: -entry[1].get("auroc", 0))
    curves = {name: method["curves"] for name, method in ranked if "curves" in method}
    return jinja2.Template(PAGE, autoescape=True).render(
        figures=figures,
        settings=data.settings,
        curves={name: _curves(own, curves.get(data.baseline, {})) for name, own in curves.items()},
        layers=figures["box_attention"] and _layers(figures["box_attention"]),
        mistakes=mistakes,
        baseline=data.baseline,
        cut_offs=cut_offs,
        headings=compare.headings(data.baseline),
        legend=compare.legend(data.unit, data.baseline),
        cells=functools.partial(compare.table, baseline=data.baseline),
        headline=compare.headline,
    )
