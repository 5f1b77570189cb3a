"""A quantised model scores as that same model does under the definition."""

import json

import pytest
import torch
import transformers as hf

import uqkernels as uq
from tests.cli.test_ask import PHOTO
from tests.support import tiny
from tests.support.checks import CONFIG, assert_same
from uqkernels.api.self_check import check_model
from uqkernels.cli import main
from uqkernels.hf.definition import definition
from uqkernels.hf.models.fingerprints import describe_model, sign_fingerprint
from uqkernels.hf.models.loading import load
from uqkernels.hf.models.quantisation import rounding, scheme, spare_odd_widths
from uqkernels.scoring.calibration import SETTINGS

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.save_llava(tmp_path_factory.mktemp("model"))


def loaded(folder, config=None):
    options = {} if config is None else {"quantization_config": config}
    model = hf.AutoModelForImageTextToText.from_pretrained(
        folder, attn_implementation="uqkernels", device_map="cpu", dtype=torch.float32, **options
    )
    spare_odd_widths(model)
    return model


def torchao(name, **options):
    return hf.TorchAoConfig(getattr(pytest.importorskip("torchao.quantization"), name)(**options))


def compressed(folder, target, bits=4, activations=None):
    """A checkpoint as llm-compressor saves it: rounded to the nearest, and packed."""
    from compressed_tensors import quantization
    from compressed_tensors.compressors import ModelCompressor

    group = {"targets": ["Linear"], "weights": {"num_bits": bits, "strategy": "channel"}}
    group["input_activations"] = activations and {"num_bits": 8, "dynamic": True, "strategy": activations}
    model = hf.AutoModelForImageTextToText.from_pretrained(folder)
    ignored = ["lm_head", "re:.*vision_tower.*", "re:.*projector.*"]
    config = quantization.QuantizationConfig(config_groups={"all": group}, ignore=ignored)
    quantization.apply_quantization_config(model, config)
    for layer in model.modules():
        if hasattr(layer, "weight_scale"):
            layer.weight_scale.data = layer.weight.data.abs().amax(1, keepdim=True) / (2 ** (bits - 1) - 1)
            layer.weight_zero_point.data.zero_()
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tiny.save_llava(target))
    compressor.update_config(str(target))
    saved = json.loads((target / "config.json").read_text())
    saved["quantization_config"]["ignore"] = ignored  # it lists them by their old names
    (target / "config.json").write_text(json.dumps(saved))
    return target


WEIGHTS = {
    "nf4": lambda folder, _: loaded(folder, hf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")),
    "fp4 twice": lambda folder, _: loaded(
        folder, hf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_use_double_quant=True)
    ),
    "torchao": lambda folder, _: loaded(folder, torchao("Int8WeightOnlyConfig")),
    "quanto": lambda folder, _: loaded(folder, hf.QuantoConfig("int8")),
    "compressed-tensors": lambda folder, target: loaded(compressed(folder, target)),
}
ACTIVATIONS = {
    "bitsandbytes": lambda folder, _: loaded(folder, hf.BitsAndBytesConfig(load_in_8bit=True)),
    "torchao": lambda folder, _: loaded(folder, torchao("Int8DynamicActivationInt8WeightConfig")),
    "compressed-tensors": lambda folder, target: loaded(compressed(folder, target, 8, "token")),
}


def both_calls(model):
    """Each answer with its definition, and the hashes, which must not change when a library repacks the weights."""
    assert sum(scheme(layer) is not None for layer in model.get_decoder().modules()) == 28
    hashes = describe_model(model), sign_fingerprint(model)
    (generated,) = uq.generate(model, tiny.batch(), CONFIG, max_new_tokens=5, min_new_tokens=5)
    (given,) = uq.score(model, tiny.batch(), [generated.token_ids], CONFIG)
    assert hashes == (describe_model(model), sign_fingerprint(model))
    assert hashes[0] != describe_model(tiny.build())
    (unquantised,) = uq.score(tiny.build(), tiny.batch(), [generated.token_ids], CONFIG)
    assert unquantised.token_logprob != pytest.approx(given.token_logprob, abs=1e-3)
    return generated, given


def bfloat16_kernels():
    """On some CPUs, bitsandbytes multiplies 4-bit weights in bfloat16 whatever it was told."""
    return pytest.importorskip("bitsandbytes.functional").has_avx512bf16()


@pytest.mark.parametrize("name", WEIGHTS)
def test_quantised_weights(name, folder, tmp_path):
    model = WEIGHTS[name](folder, tmp_path)
    for answer in both_calls(model):
        rough = "4" in name and bfloat16_kernels()
        assert rounding(model) == (torch.bfloat16 if rough else torch.float32)
        core = answer.core if rough else None
        expected = definition(model, tiny.batch(), answer.token_ids, CONFIG.layers, CONFIG.mask_ratio, core)
        assert_same(answer, expected, 0.1 if rough else 1e-4)


@pytest.mark.parametrize("build", [*WEIGHTS.values(), *ACTIVATIONS.values()], ids=[*WEIGHTS, *ACTIVATIONS])
def test_a_calibration_is_refused_by_a_checkpoint_that_differs_only_in_a_quantised_layer(build, folder, tmp_path):
    tuned = hf.AutoModelForImageTextToText.from_pretrained(folder)
    weight = tuned.get_decoder().layers[1].mlp.up_proj.weight.data
    weight += 0.1 * weight.std() * torch.randn(weight.shape, generator=torch.Generator().manual_seed(0))
    tuned.save_pretrained(tiny.save_llava(tmp_path / "tuned"))
    model, other = build(folder, tmp_path / "a"), build(tmp_path / "tuned", tmp_path / "b")
    settings = {**dict.fromkeys(SETTINGS), "model": model.name_or_path, **describe_model(model)}
    older = {name: x for name, x in settings.items() if name != "quantised"}
    for own, cause in ((settings, "other weights"), (older, "only by the name")):
        calibration = uq.Calibration(uq.VAUQConfig(range(1, 3), 0.5, 1.0), own, (1.0,), 0.0)
        assert uq.score(model, tiny.batch(), [[5]], calibration=calibration)[0].risk is not None
        with pytest.raises(uq.InputError, match=cause):
            uq.score(other, tiny.batch(), [[5]], calibration=calibration)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_with_a_scale_for_each_token(name, folder, tmp_path):
    model = ACTIVATIONS[name](folder, tmp_path)
    for answer in both_calls(model):
        expected = definition(model, tiny.batch(), answer.token_ids, CONFIG.layers, CONFIG.mask_ratio, answer.core)
        assert_same(answer, expected, 0.1)
        assert expected.token_masked_logprob != pytest.approx(expected.token_logprob, abs=0.3)


@pytest.mark.parametrize("library", ["torch", "torch, in the head alone", "torchao", "compressed-tensors"])
def test_activations_with_one_scale_are_refused(library, folder, tmp_path):
    if library.partition(",")[0] == "torch":
        model = torch.ao.quantization.quantize_dynamic(
            tiny.build(), {"lm_head" if "head" in library else torch.nn.Linear}
        )
    elif library == "torchao":
        whole = pytest.importorskip("torchao.quantization").PerTensor()
        model = loaded(folder, torchao("Int8DynamicActivationInt8WeightConfig", granularity=whole))
    else:
        model = loaded(compressed(folder, tmp_path, 8, "tensor"))
    with pytest.raises(uq.UnsupportedError, match=r"one scale for all the rows.*quantise only the weights"):
        uq.generate(model, tiny.batch(), CONFIG, max_new_tokens=2)


def ask(capsys, model, *more):
    capsys.readouterr()
    status = main(["ask", PHOTO, "What?", "--model", str(model), "--max-new-tokens", "4", "--json", *more])
    out, error = capsys.readouterr()
    return error if status else json.loads(out)["token_logprob"]


@pytest.mark.parametrize("bits", ["4bit", "8bit"])
def test_the_option_and_a_saved_checkpoint_agree(bits, folder, tmp_path, capsys):
    saved = tiny.save_llava(tmp_path)
    uq.load(folder, quantize=bits).model.save_pretrained(saved)
    quantised = ask(capsys, folder, "--quantize", bits)
    assert quantised == pytest.approx(ask(capsys, saved), abs=1e-5)
    assert quantised != pytest.approx(ask(capsys, folder), abs=1e-3)
    assert "quantised already" in ask(capsys, saved, "--quantize", bits)


def test_only_layers_of_odd_widths_lose_the_bfloat16_kernel(folder, monkeypatch):
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: True)
    layers = [own for own in uq.load(folder, quantize="4bit").model.modules() if scheme(own)]
    kept = {(own.in_features, own.support_avx512bf16_for_cpu) for own in layers}
    assert kept >= {(32, False), (64, True)} and not kept & {(32, True), (64, False)}


def test_doctor_on_a_compressed_checkpoint(folder, tmp_path):
    assert max(check["error"] for check in check_model(load(str(compressed(folder, tmp_path))))) < 1e-4
