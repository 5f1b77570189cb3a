import pytest
import transformers as hf

import uqkernels as uq
from tests.support import tiny


@pytest.mark.parametrize(
    ("config", "depth", "dataset", "expected"),
    [
        (hf.LlavaConfig, 32, "vilp", (range(10, 25), 0.6, 0.6)),
        (hf.LlavaConfig, 32, "CV-Bench", (range(10, 25), 0.3, 1.2)),
        (hf.LlavaConfig, 40, "vilp", (range(10, 35), 0.2, 1.5)),
        (hf.Qwen2_5_VLConfig, 28, "MM-Vet", (range(12, 26), 0.6, 0.1)),
        (hf.InternVLConfig, 36, "visualcot", (range(10, 25), 0.5, 0.1)),
        (hf.Gemma3Config, 64, "vilp", (range(20, 50), 0.6, 0.6)),
        (hf.Gemma3Config, 1, "vilp", (range(1), 0.6, 0.6)),
    ],
)
def test_the_papers_settings(config, depth, dataset, expected):
    assert uq.preset(config(text_config={"num_hidden_layers": depth}), dataset) == uq.VAUQConfig(*expected)


def test_unset_settings_come_from_the_preset():
    (answer,) = uq.generate(tiny.build(), tiny.batch(), uq.VAUQConfig(alpha=2, replay="cached"), max_new_tokens=2)
    assert answer.config == uq.VAUQConfig(range(1, 3), 0.6, 2.0, "cached")


def test_unknown_data_set():
    with pytest.raises(uq.InputError, match="vilp, mmvet"):
        uq.preset(tiny.build(), "imagenet")
