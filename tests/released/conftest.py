import json
import shutil
from pathlib import Path

import pytest

HERE = Path(__file__).parent
INTERFACE, EXPECTED = (json.loads((HERE / name).read_text()) for name in ("interface.json", "expected.json"))


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """Work in a copy of the release's files, so that the relative paths in them hold."""
    monkeypatch.chdir(shutil.copytree(HERE / "stored", tmp_path / "stored"))
