"""Florence-2 and Donut, against the stock model with the core zeroed in the mask of its cross-attention."""

import json

import pytest
import torch
import transformers as hf

import uqkernels as uq
from tests.cli.test_ask import PHOTO
from tests.support import captioners, tiny
from tests.support.checks import assert_same, stop_after
from uqkernels.cli import main
from uqkernels.hf.definition import definition
from uqkernels.text.tagged_leaves import find_tagged

pytestmark = [pytest.mark.smoke, pytest.mark.filterwarnings("ignore")]
CONFIG = uq.VAUQConfig(layers=range(1, 2), mask_ratio=0.6, alpha=0.6)
TAGS = ["<s_menu>", "</s_menu>", "<s_nm>", "</s_nm>", "<sep/>", "<s_total>", "</s_total>"]
RECEIPT = "<s_menu><s_nm> Tea</s_nm><sep/><s_nm> Pie</s_nm></s_menu><s_total> 9.50</s_total>"


def donut(attention="uqkernels"):
    """As in the published ones, the decoder's configuration also counts the layers of an encoder that it lacks."""
    encoder = hf.DonutSwinConfig(
        image_size=32, patch_size=4, embed_dim=16, depths=[1, 1], num_heads=[2, 2], window_size=2
    )
    decoder = hf.MBartConfig(
        vocab_size=tiny.VOCAB, d_model=48, encoder_layers=12, decoder_layers=3, decoder_attention_heads=4,
        decoder_ffn_dim=64, pad_token_id=tiny.PAD, scale_embedding=True, forced_eos_token_id=None,
    )  # fmt: skip
    config = hf.VisionEncoderDecoderConfig.from_encoder_decoder_configs(encoder, decoder)
    torch.manual_seed(0)
    model = tiny.randomise(hf.AutoModelForImageTextToText.from_config(config, attn_implementation=attention))
    model.generation_config.decoder_start_token_id = 1
    return model


def build(family, attention="uqkernels"):
    return donut(attention) if family == "donut" else captioners.build(family, attention)


def batch(family, seeds):
    if family != "donut":
        return captioners.batch(family, seeds)
    return {
        **captioners.batch("vit_gpt2", seeds),
        "decoder_input_ids": torch.tensor([[1, 20 + seed] for seed in seeds]),
    }


def assert_defined(answers, family, seeds):
    stock = build(family, "eager")
    for answer, seed in zip(answers, seeds, strict=True):
        config = answer.config
        assert_same(
            answer, definition(stock, batch(family, [seed]), answer.token_ids, config.layers, config.mask_ratio)
        )
        assert answer.token_masked_logprob != pytest.approx(answer.token_logprob, abs=1e-3)


@pytest.mark.parametrize("family", ["florence2", "donut", "vit_gpt2", "vit_bert"])
def test_generated_and_given_answers_match_the_stock_model(family):
    model, inputs = build(family), batch(family, (0, 1))
    stop = stop_after([2, 4], 2 if family == "donut" else 1)
    greedy = uq.generate(model, inputs, CONFIG, num_beams=1, max_new_tokens=5, min_new_tokens=5, stopping_criteria=stop)
    assert [len(answer.token_ids) for answer in greedy] == [2, 4]
    beams = uq.generate(model, inputs, num_beams=3, num_return_sequences=2, max_new_tokens=4)
    given = uq.score(model, inputs, [[5], [6, 7, tiny.END]], CONFIG)
    assert_defined([*greedy, *beams, *given], family, (0, 1, 0, 0, 1, 1, 0, 1))
    logits, _ = captioners.stock_pass(family, 1, [6, 7]) if family != "donut" else (None, None)
    if logits is not None:
        assert given[1].token_logprob[:2] == pytest.approx(logits.log_softmax(-1)[[0, 1], [6, 7]].tolist(), abs=1e-4)


@pytest.mark.skipif(hf.__version__.startswith("5.17."), reason="its own generate() fails at this for both models")
@pytest.mark.parametrize("way", ["prompt lookup", "assistant"])
@pytest.mark.parametrize("family", ["florence2", "donut"])
def test_assisted_decoding(family, way):
    model, inputs, plain = build(family), batch(family, [0]), {"num_beams": 1, "max_new_tokens": 6}
    help = {"assistant_model": build(family, "eager")} if way == "assistant" else {"prompt_lookup_num_tokens": 2}
    (answer,) = uq.generate(model, inputs, CONFIG, **plain, **help)
    start = 2 if family == "donut" else 1
    assert answer.token_ids == model.generate(**inputs, **plain, **help)[0, start:].tolist()
    assert_defined([answer], family, [0])


def test_the_whole_image_hidden():
    assert_defined(uq.score(donut(), batch("donut", [0]), [[5, 6]], uq.VAUQConfig(mask_ratio=1)), "donut", [0])


@pytest.mark.parametrize("tags", [{"words": TAGS}, {"control": TAGS}], ids=["added", "special"])
def test_donuts_fields(tags):
    tokenizer = tiny.tokenizer(**tags)
    (answer,) = uq.score(donut(), batch("donut", [0]), [tokenizer.encode(RECEIPT)], processor=tokenizer, claims=True)
    expected = {"menu[0].nm": "Tea", "menu[1].nm": "Pie", "total": "9.50"}
    parts = uq.Parts(answer, tokenizer).fields()
    assert {path: own.text for path, own in answer.fields.items()} == expected
    assert {path: own.text for path, own in parts.items()} == expected
    assert parts["total"].logprob == pytest.approx(sum(answer.token_logprob[-5:-1]))
    assert all(0 < own.doubt <= 1 and "lens" not in own.signals for own in answer.fields.values())


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (" 9.50</s_answer>", {"answer": "9.50"}),
        ("<s_a> x<sep/> y</s_a><s_b></s_b>", {"a[0]": "x", "a[1]": "y"}),
        ("<s_a><s_b> x</s_b><s_c> cut", {"a.b": "x"}),
        ("<s_a><s_b> never closed</s_a><s_c> z</s_c></s_d>", {"c": "z"}),
        ("No tags, and 1 < 2 > 0", {}),
    ],
)
def test_tags(text, expected):
    assert {leaf.path: text[leaf.start : leaf.stop] for leaf in find_tagged(text)} == expected


@pytest.mark.parametrize("family", ["florence2", "donut"])
def test_the_commands(family, tmp_path, capsys):
    folder, task = tmp_path / "model", "<s>a" if family == "donut" else "a dog"
    if family == "donut":
        donut().save_pretrained(folder)
        images = hf.DonutImageProcessor(size={"height": 32, "width": 32})
        hf.DonutProcessor(images, tiny.tokenizer(TAGS)).save_pretrained(folder)
    else:
        captioners.save(family, folder)
    capsys.readouterr()
    options = ["--model", str(folder), "--max-new-tokens", "4"]
    assert main(["ask", PHOTO, task, *options, "--json"]) == 0
    printed, vlm = json.loads(capsys.readouterr().out), uq.load(folder)
    config = uq.preset(vlm.model)
    expected = definition(vlm.model, vlm.inputs(PHOTO, task), printed["token_ids"], config.layers, config.mask_ratio)
    assert printed["token_masked_entropy"] == pytest.approx(expected.token_masked_entropy, abs=1e-4)
    assert vlm.ask(PHOTO, task, answer="a cat").text == "a cat"

    data, results = tmp_path / "data.jsonl", tmp_path / "results.jsonl"
    data.write_text(json.dumps({"image": PHOTO, "question": task}))
    assert main(["run", str(data), "--out", str(results), *options]) == 0
    row = json.loads(results.read_text())
    expected = definition(vlm.model, vlm.inputs(PHOTO, task), row["token_ids"], config.layers, config.mask_ratio)
    assert row["scores"]["entropy"] == pytest.approx(sum(expected.token_entropy) / len(row["token_ids"]), abs=1e-4)
    assert main(["run", str(data), "--out", str(tmp_path / "more.jsonl"), *options, "--methods", "eigenscore"]) != 0
    assert "needs a chat model" in capsys.readouterr().err
