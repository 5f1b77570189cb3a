"""The figures in the docs are those in `bench/results/`."""

import json

from bench import report
from bench.report import ROOT


def test_tables_show_the_committed_results():
    for path, content in report.redrawn().items():
        assert path.read_text() == content, "run `make docs`"


def test_the_quantised_figures_are_the_committed_results():
    results, page = (
        json.loads((ROOT / "bench/results/quantised.json").read_text()),
        (ROOT / "docs/models.md").read_text(),
    )
    assert max(errors["vauq"] for errors in results["4bit"].values()) < 3e-6 and "3e-6" in page
    for name in ("vauq", "stock"):
        found = [errors[name] for errors in results["8bit"].values()]
        assert f"{min(found):.3f} to {max(found):.3f}" in page
