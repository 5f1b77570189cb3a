"""Models that accelerate has offloaded, or spread over several devices. The GPUs are pretend ones."""

import pytest
import torch
import transformers as hf

import uqkernels as uq
from tests.cli.test_ask import PHOTO
from tests.support import tiny
from tests.support.checks import CACHED, CONFIG, assert_defined, assert_same
from tests.support.pretend import PretendGPUs
from uqkernels.hf.alterations import Alterations
from uqkernels.hf.models.anatomy import examine
from uqkernels.hf.models.fingerprints import describe_model, sign_fingerprint

accelerate = pytest.importorskip("accelerate")
FREE = {"max_new_tokens": 4, "eos_token_id": tiny.VISION_START}  # an end token that is never generated
TOKENIZER = tiny.tokenizer(["cat"])


def halves(model, first, second):
    """A device map as "auto" makes one: the first two layers with the embeddings, and the rest with the head."""
    decoder = next(name for name, module in model.named_modules() if module is model.get_decoder())
    places = {f"model.{name}": first for name, _ in model.model.named_children() if f"model.{name}" != decoder}
    for name, _ in model.get_decoder().named_children():
        places[f"{decoder}.{name}"] = second if name == "norm" else first
    del places[f"{decoder}.layers"]
    places |= {f"{decoder}.layers.{layer}": first if layer < 2 else second for layer in range(4)}
    return places | {"lm_head": first if model.lm_head.weight is model.get_input_embeddings().weight else second}


def scores(model, family, device="cpu"):
    inputs = {name: x.to(device) for name, x in tiny.batch(family, (1, 1)).items()}
    generated = uq.generate(model, inputs, CONFIG, **FREE)
    beams = uq.generate(model, inputs, CONFIG, num_beams=2, **FREE)
    given = uq.score(
        model, inputs, [TOKENIZER.encode("I see a big cat now")] * 2, CONFIG, processor=TOKENIZER, claims=True
    )
    cached = [] if examine(model).recurrent else uq.generate(model, inputs, CACHED, **FREE)
    return [*generated, *beams, *given], cached, (describe_model(model), sign_fingerprint(model))


def assert_as_on_one_device(found, family):
    (exact, cached, hashes), (plain_exact, plain_cached, plain_hashes) = found, scores(tiny.build(family), family)
    assert_defined(exact, family, (1,) * 6, (0, 1) * 3)
    for answer, expected in zip(cached, plain_cached, strict=True):
        assert_same(answer, expected)
    assert exact[-1].claims[-1].signals == pytest.approx(plain_exact[-1].claims[-1].signals, abs=1e-4)
    assert hashes == plain_hashes  # so a calibration serves both


@pytest.mark.parametrize("way", ["cpu_offload", "disk_offload", "device_map"])
@pytest.mark.parametrize("family", ["llava", "gemma3"])
def test_offload(family, way, tmp_path):
    # SigLIP's head reads the weights of a module that it never calls.
    model, whole = tiny.build(family), {"preload_module_classes": ["MultiheadAttention"]}
    if way == "cpu_offload":
        accelerate.cpu_offload(model, torch.device("cpu"), **whole)
    elif way == "disk_offload":
        accelerate.disk_offload(model, tmp_path, torch.device("cpu"), **whole)
    else:
        model.save_pretrained(tmp_path)
        options = {"device_map": halves(model, "cpu", "disk"), "offload_folder": tmp_path / "offload"}
        model = hf.AutoModelForImageTextToText.from_pretrained(tmp_path, attn_implementation="uqkernels", **options)
    assert any(weight.is_meta for weight in model.get_decoder().parameters())
    assert not Alterations(examine(model)).found  # which would cost a second replay
    assert_as_on_one_device(scores(model, family), family)


@pytest.mark.parametrize("family", ["llava", "qwen3_vl", "lfm2_vl", "gemma3", "gemma4_shared"])
def test_two_gpus(family):
    model = tiny.build(family)
    with PretendGPUs(2):
        accelerate.dispatch_model(model, halves(model, "cuda:0", "cuda:1"), skip_keys=model._skip_keys_device_placement)
        assert {weight.device.index for weight in model.get_decoder().parameters()} == {0, 1}
        found = scores(model, family, "cuda:0")
    assert_as_on_one_device(found, family)


def test_descriptions_on_two_gpus():
    def described(model, device):
        inputs = {name: x.to(device) for name, x in tiny.batch().items()}
        (found,) = uq.describe(model, inputs, uq.TLCConfig(), tokenizer=TOKENIZER, max_new_tokens=5)
        return found.text

    model = tiny.build()
    with PretendGPUs(2):
        accelerate.dispatch_model(model, halves(model, "cuda:0", "cuda:1"), skip_keys=model._skip_keys_device_placement)
        spread = described(model, "cuda:0")
    assert spread and spread == described(tiny.build(), "cpu")


def test_the_device_auto(tmp_path):
    folder = tiny.save_llava(tmp_path)
    spread, plain = (uq.load(folder, device=device).ask(PHOTO, "What?", max_new_tokens=3) for device in ("auto", "cpu"))
    assert_same(spread, plain, 0.1 if torch.cuda.is_available() else 1e-4)
