import json

import pytest
import torch

import uqkernels as uq
from tests.support import tiny
from tests.support.checks import CONFIG
from uqkernels.baselines.catalogue import METHODS
from uqkernels.baselines.three_passes import three_passes
from uqkernels.cli import main
from uqkernels.engine.capture_spec import CaptureSpec
from uqkernels.evaluation.speed import latency, timing
from uqkernels.evaluation.speed.requests import random_requests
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


def test_every_method_on_random_weights(monkeypatch):
    model, passes, returned = random_llava.llava("toy"), [], {}
    model.get_input_embeddings().register_forward_hook(lambda *_: passes.append(model.config._attn_implementation))
    for name, kind in METHODS.items():

        def spy(self, batch, name=name, call=kind.__call__):
            returned[name] = (
                model.config._attn_implementation,
                batch.recording and batch.trace.spec,
                call(self, batch),
            )
            return returned[name][2]

        monkeypatch.setattr(kind, "__call__", spy)
    chosen = latency.choose(latency.METHODS, {"entailment_model": None, "rephrasing_model": None})
    report = latency.measure(random_requests(model), chosen, tokens=2, rounds=1)
    methods = report["methods"]
    assert list(methods) == ["plain", *latency.METHODS]
    assert methods["three_passes"]["peak_bytes"] > methods["exact"]["peak_bytes"] > 0
    for found in methods.values():
        assert found["added"]["median"] == pytest.approx(found["total"]["median"] - methods["plain"]["total"]["median"])
    assert methods["exact"]["scores"] == pytest.approx(methods["three_passes"]["scores"], abs=1e-3)
    assert passes.count("eager") == 2 * 3  # the three passes, in each of two rounds

    # What is timed is the baselines' own classes, each with no more recorded than it needs.
    assert {name: methods[name]["scores"] for name in returned} == {name: x[2] for name, x in returned.items()}
    assert returned.pop("svar")[:2] == ("uqkernels", CaptureSpec((0, 1, 2)))
    unobserved = ("perplexity", "eigenscore", "semantic_entropy", "vl_uncertainty")
    assert {name: x[:2] for name, x in returned.items()} == dict.fromkeys(unobserved, ("uqkernels", False))


class Heads:
    """It declares no needs."""

    name = "heads"

    def __call__(self, batch):
        return [batch.sums().mass.shape[2]]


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
        f"{__name__}:Heads",
    ]
    assert main([*options, "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (list(report["methods"]), report["answer_tokens"]) == (["plain", "cached", "svar", "heads"], 3)
    assert report["methods"]["heads"]["scores"] == [4, 4]
    assert main(options) == 0
    assert "Peak MiB" in capsys.readouterr().out
    assert main([*options, "--shape", "llava-1.5-7b"]) == 2
