import json

import numpy as np
import pytest
from PIL import Image

from tests.support import tiny
from uqkernels.cli import main


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    return tiny.save_llava(tmp_path_factory.mktemp("model"))


def photo(seed, size=(48, 40)):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (*size[::-1], 3), dtype=np.uint8))


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def questions(folder, count, **more):
    """Two questions about each photo."""
    for number in range((count + 1) // 2):
        photo(number).save(folder / f"{number}.png")
    return [
        {"id": f"q{n}", "image": f"{n // 2}.png", "question": "What" + "?" * (1 + n % 3), "answers": ["x"], **more}
        for n in range(count)
    ]


@pytest.fixture
def command(capsys):
    """Runs `uqkernels`, checks its status, and returns what it printed: on standard error if it failed."""

    def call(*arguments, status=0):
        capsys.readouterr()
        code = main(list(map(str, arguments)))
        printed = capsys.readouterr()
        assert code == status, printed.err
        return printed.err if status else printed.out

    return call


@pytest.fixture
def run(command, model_folder, tmp_path):
    """`uqkernels run` on the tiny model. Returns the result rows, or the error."""

    def call(data, *options, out="out.jsonl", status=0):
        path = write_lines(tmp_path / "data.jsonl", data) if isinstance(data, list) else data
        fixed = ("--out", tmp_path / out, "--model", model_folder, "--max-new-tokens", 3, "--batch-size", 3)
        printed = command("run", path, *fixed, *options, status=status)
        return printed if status else read_lines(tmp_path / out)

    return call
