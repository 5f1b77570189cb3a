"""The second promise again, for the files that the second release wrote."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import uqkernels as uq
from tests.released import usage
from tests.released.test_stored import assert_close, tear
from tests.released.usage import command, rows

pytestmark = pytest.mark.usefixtures("stored")


def test_results_are_evaluated():
    assert_close(usage.second_figures(), json.loads(Path("second/expected.json").read_text())["eval"])


@pytest.mark.parametrize("name", usage.SECOND_LINES)
def test_a_file_resumes_with_the_same_answers(name):
    released = [{key: row[key] for key in row.keys() & {"token_ids", "masked_entropy"}} for row in rows(name)]
    kept = tear(name, 2)
    command(usage.SECOND_LINES[name])
    assert Path(name).read_bytes().startswith(kept)
    assert_close(rows(name), released)


@pytest.mark.parametrize("name", usage.SECOND_CALIBRATIONS)
def test_a_calibration_is_saved_whole(name):
    uq.Calibration.load(name).save("saved.json")
    assert_close(*(json.loads(Path(one).read_text()) for one in ("saved.json", name)))


def test_a_calibration_that_asks_again_gives_the_same_risks():
    name = "second/with-reask.jsonl"
    released = [row["risk"] for row in rows(name)]
    command(f"{usage.SECOND_LINES[name]} --overwrite")
    assert_close([row["risk"] for row in rows(name)], released)


def test_a_tlc_l_work_folder_resumes(monkeypatch):
    path = Path("second/estimator.safetensors")
    weights = {name: x.clone() for name, x in load_file(path).items()}
    uq.tlc.Estimator.load(path)
    path.unlink()
    monkeypatch.setattr(torch.optim.Adam, "step", None)  # the checkpoint has every step
    command(usage.SECOND_TRAIN)
    torch.testing.assert_close(load_file(path), weights, rtol=0, atol=0)
