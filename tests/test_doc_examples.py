"""The Python examples of each page, run as pasted one after another, from the top of a clone."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
RUN_ELSEWHERE = ("serving.md", "vllm.md")  # by tests/serving/test_server.py and tests/vllm/test_real_model.py


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def case(page):
    downloads = any("HuggingFaceTB/" in code or "from_pretrained" in code for code in examples(page))
    return pytest.param(page, id=page.name, marks=[pytest.mark.real_model] if downloads else [])


PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if examples(page)]


@pytest.mark.parametrize("page", [case(page) for page in PAGES if page.name not in RUN_ELSEWHERE])
def test_examples_run_as_pasted(page, tmp_path, monkeypatch):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    for number, code in enumerate(examples(page), 1):
        exec(compile(code, f"{page.name}, example {number}", "exec"), names)
    assert names.keys() - {"__name__", "__builtins__"}
