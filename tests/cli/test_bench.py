import json

import pytest
import torch

import uqkernels as uq
from tests import tiny
from tests.vauq.checks import CONFIG
from uqkernels.baselines.three_passes import three_passes
from uqkernels.cli import main
from uqkernels.evaluation.speed import latency, timing
from uqkernels.hf.models import random_llava


@pytest.mark.parametrize("family", ["llava", "qwen2_5_vl"])
def test_the_baseline_computes_the_same_score(family):
    (answer,) = uq.generate(tiny.build(family), tiny.batch(family), CONFIG, max_new_tokens=4)
    *entropies, core = three_passes(
        tiny.build(family, "eager"), tiny.batch(family), answer.token_ids, CONFIG.layers, 0.6
    )
    assert (entropies, core) == (pytest.approx([answer.entropy, answer.masked_entropy], abs=1e-4), answer.core)


def test_peak_memory_counts_what_is_held_at_once():
    def work():
        first = torch.zeros(1000)
        for _ in range(3):
            torch.zeros(500)
        return first

    assert timing.peak_bytes(work, torch.device("cpu")) == 6000


def test_every_method_on_random_weights():
    model, passes = random_llava.llava("toy"), []
    model.register_forward_hook(lambda *_: passes.append(model.config._attn_implementation))
    report = latency.measure(latency.RandomRequests(model), list(latency.METHODS), tokens=2, rounds=1)
    methods = report["methods"]
    assert list(methods) == ["plain", *latency.METHODS]
    assert methods["three_passes"]["peak_bytes"] > methods["exact"]["peak_bytes"] > 0
    for found in methods.values():
        assert found["added"]["median"] == pytest.approx(found["total"]["median"] - methods["plain"]["total"]["median"])
    # In each of two rounds: exact, cached and SVAR run under our backend, and only the three passes under eager.
    assert (passes.count("uqkernels"), passes.count("eager")) == (2 * 3 * 2, 2 * 3)


def test_command(tmp_path, capsys):
    options = [
        "bench",
        "--model",
        tiny.save_llava(tmp_path),
        "--tokens",
        "3",
        "--rounds",
        "2",
        "--methods",
        "cached",
        "svar",
    ]
    assert main([*options, "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (list(report["methods"]), report["answer_tokens"]) == (["plain", "cached", "svar"], 3)
    assert main(options) == 0
    assert "Peak MiB" in capsys.readouterr().out
    assert main([*options, "--shape", "llava-1.5-7b"]) == 2
