import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
MANUAL = [ROOT / "README.md", *ROOT.glob("docs/*.md")]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_links_lead_somewhere():
    for page in (*MANUAL, ROOT / "CHANGELOG.md", *ROOT.glob("bench/**/*.md")):
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists() and (not anchor or anchor in anchors(target)), f"{page} links to {path}#{anchor}"


def test_the_files_that_the_manual_names_exist():
    for page in MANUAL:
        for path in re.findall(r"`((?:\w+/)+[a-z_]+\.(?:py|h|cpp))`", page.read_text()):
            assert any((ROOT / top / path).exists() for top in ("", "uqkernels", "uqkernels/ops")), f"{page}: {path}"
