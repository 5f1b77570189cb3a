import json
import re
from pathlib import Path

from bench import receipts_tables, report, vauq_tables

ROOT = Path(__file__).parents[1]


def test_tables_show_the_committed_results():
    for path, content in report.redrawn().items():
        assert path.read_text() == content, "run `make docs`"


def test_the_receipt_tables_show_the_committed_results():
    assert receipts_tables.PAGE.read_text() == receipts_tables.redrawn(), "run `python -m bench.receipts_tables`"


def test_the_vauq_tables_show_the_committed_results():
    assert vauq_tables.PAGE.read_text() == vauq_tables.redrawn(), "run `python -m bench.vauq_tables`"


def test_links_lead_somewhere():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for target in re.findall(r"\]\((?!https?:)([^)#\s]+)[^)\s]*\)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


def test_the_quantised_figures_are_the_committed_results():
    results, page = (
        json.loads((ROOT / "bench/results/quantised.json").read_text()),
        (ROOT / "docs/models.md").read_text(),
    )
    assert max(errors["vauq"] for errors in results["4bit"].values()) < 3e-6 and "3e-6" in page
    for name in ("vauq", "stock"):
        found = [errors[name] for errors in results["8bit"].values()]
        assert f"{min(found):.3f} to {max(found):.3f}" in page
