import dataclasses
import json
import math

import pytest
import torch

import uqkernels as uq
from tests.support import captioners, tiny
from uqkernels.hf.models.captioner import Captioner
from uqkernels.hf.models.fingerprints import sign_fingerprint
from uqkernels.tlc import Estimator

TOKENIZER = captioners.tokenizer()


def ids(text):
    return TOKENIZER(text).input_ids[1:]


def estimator(family):
    sizes = {"llava": (64, 64), "florence2": (48, 48), "git": (48, 48)}.get(family, (32, 48))
    torch.manual_seed(0)
    return Estimator(*sizes, width=16, layers=1).eval()


@pytest.mark.smoke
@pytest.mark.parametrize("measure", ["softmax", "logit", "entropy", "energy"])
def test_algebraic_confidences_and_their_reductions(measure):
    caption = ids("a giraffe sitting on a hot dog")
    logits = captioners.stock_pass("llava", 0, caption)[0][:-1]
    p, chosen = logits.softmax(-1), (range(len(logits)), caption[:-1])
    expected = {"softmax": p[chosen], "logit": logits[chosen], "entropy": (p * p.log()).sum(-1)}
    expected = expected.get(measure, logits.exp().sum(-1).log())
    config = uq.TLCConfig(confidence=measure)
    (got,) = uq.token_confidence(tiny.build(), tiny.batch(), [caption], config, tokenizer=TOKENIZER)

    def near(value):
        return pytest.approx(value.tolist(), rel=1e-3, abs=1e-6)

    assert (got.token_ids, got.text) == (caption, "a giraffe sitting on a hot dog")
    assert got.token_confidence == near(expected)
    assert got.confidence == near(expected.mean())  # without the end token
    assert [(s.concept, s.start, s.stop) for s in got.spans] == [("giraffe", 1, 4), ("hot dog", 8, 10)]
    assert got.spans[0].confidence == near(expected[1:4].min())
    assert got.word("Sitting", "mean") == near(expected[4:6].mean())
    assert got.word("a", occurrence=1) == near(expected[7])
    assert got.over(2, 17) == near(expected[1:6].min())
    with pytest.raises(uq.InputError, match="0 times"):
        got.word("sit")
    json.dumps(dataclasses.asdict(got))


def test_many_captions_read_each_image_once():
    model, images = captioners.build("blip"), []
    model.vision_model.register_forward_hook(lambda *args: images.append(len(args[-1][0])))
    captions = [[ids("a dog"), ids("the cat on a bed"), ids("bus")], [ids("a dog")]]
    nested = uq.token_confidence(model, captioners.batch("blip"), captions, uq.TLCConfig(caption_reduce="min"))
    assert images == [2]
    assert [[one.token_ids for one in own] for own in nested] == captions
    assert nested[0][1].confidence == min(nested[0][1].token_confidence)
    assert nested[0][0].confidence != nested[1][0].confidence


def test_a_forced_first_token_does_not_count():
    caption = torch.tensor([[captioners.START, *ids("a dog")]])
    (got,) = uq.token_confidence(captioners.build("florence2"), captioners.batch("florence2", [0]), caption)
    assert got.confidence == pytest.approx(sum(got.token_confidence[1:]) / 2)


@pytest.mark.smoke
@pytest.mark.parametrize("learned", [False, True])
@pytest.mark.parametrize("family", ["llava", "florence2", "blip", "vit_gpt2", "git"])
def test_the_first_beam_that_passes_is_chosen(family, learned):
    model, inputs = captioners.build(family), captioners.batch(family)
    every_word = [piece for piece in TOKENIZER.get_vocab() if piece.isalnum()]
    config = uq.TLCConfig(
        confidence=estimator(family) if learned else "softmax", concepts=every_word, beams=8, threshold=math.inf
    )

    def run(**changes):
        return uq.caption(model, inputs, dataclasses.replace(config, **changes), tokenizer=TOKENIZER, max_new_tokens=5)

    strict = run()
    # What the search gathered is what scoring each beam alone, with no padding, gives.
    for seed, result in enumerate(strict):
        (alone,) = uq.token_confidence(model, captioners.batch(family, [seed]), [result.beams[-1].token_ids], config)
        assert result.beams[-1].token_confidence == pytest.approx(alone.token_confidence, abs=1e-4)

    lowest = [[min((s.confidence for s in beam.spans), default=math.inf) for beam in one.beams] for one in strict]
    threshold = max(value for value in lowest[0] if value < math.inf) - 1e-6
    for result, values in zip(run(threshold=threshold, abstain=True), lowest, strict=True):
        first = next((index for index, value in enumerate(values) if value >= threshold), None)
        assert (result.index, result.accepted) == (first or 0, first is not None)
        assert result.caption == (None if first is None else result.beams[first])
        assert len(result.rejected) == (8 if first is None else first)
        assert all(spans and all(span.confidence < threshold for span in spans) for spans in result.rejected)


def test_when_no_beam_passes_and_when_a_beam_has_no_concept():
    def run(**fields):
        config = uq.TLCConfig(beams=4, threshold=2.0, **fields)
        allowed = ids("dog cat hot")[:-1]
        banned = [token for token in range(tiny.VOCAB) if token not in allowed]
        options = {"max_new_tokens": 1, "suppress_tokens": banned}
        return uq.caption(tiny.build(), tiny.batch(), config, tokenizer=TOKENIZER, **options)[0]

    assert run().caption.text == "hot"
    kept, abstained = run(concepts=["dog", "cat", "hot"]), run(concepts=["dog", "cat", "hot"], abstain=True)
    assert (len(kept.beams), kept.accepted, kept.caption) == (3, False, kept.beams[0])  # the fourth is padding
    assert abstained.caption is None


def test_an_estimator_knows_its_captioner():
    model, own = tiny.build(), estimator("llava")
    own.captioner = {"name": "tiny", "fingerprint": sign_fingerprint(model)}
    own.check_captioner(tiny.build(dtype=torch.bfloat16))
    model.lm_head.weight.data.neg_()
    with pytest.raises(uq.InputError, match="belongs to tiny"):
        uq.token_confidence(model, tiny.batch(), [[5]], uq.TLCConfig(confidence=own))


@pytest.mark.parametrize("captions", [[5, 6], ["a dog"], [[]], [[5], [6]], [[5.0]]])
def test_bad_captions(captions):
    with pytest.raises(uq.InputError):
        uq.token_confidence(tiny.build(), tiny.batch(), captions)


def test_bad_settings():
    for fields in ({"confidence": "max"}, {"span_reduce": "sum"}, {"beams": 0}, {"threshold": math.nan}):
        with pytest.raises(uq.InputError):
            uq.TLCConfig(**fields)
    with pytest.raises(uq.InputError, match="no default threshold"):
        uq.caption(tiny.build(), tiny.batch(), uq.TLCConfig(confidence="logit"), tokenizer=TOKENIZER)


@pytest.mark.real_model
def test_smolvlm_finds_transformers_beams_and_sees_the_image():
    from PIL import Image, ImageDraw

    from uqkernels.hf.models.features import FeatureStore

    captioner, image = Captioner.load(device="cpu"), Image.new("RGB", (256, 256), "white")
    ImageDraw.Draw(image).ellipse((48, 48, 208, 208), "red")
    model, inputs = captioner.model, captioner.inputs([image])
    with FeatureStore().attach(model):
        (result,) = uq.caption(model, inputs, uq.TLCConfig(beams=3), tokenizer=captioner.tokenizer, max_new_tokens=6)
        given = [[captioner.caption_ids(f"A {colour} circle.") for colour in ("red", "blue")]]
        ((red, blue),) = uq.token_confidence(model, inputs, given, tokenizer=captioner.tokenizer)
        model.set_attn_implementation("sdpa")
        stock = model.generate(
            **inputs, max_new_tokens=6, num_beams=3, num_return_sequences=3, length_penalty=0.0,
            output_scores=True, return_dict_in_generate=True,
        )  # fmt: skip
    for beam, sequence in zip(result.beams, stock.sequences[:, inputs["input_ids"].shape[1] :], strict=True):
        assert beam.token_ids == sequence[: len(beam.token_ids)].tolist()
    assert [beam.score for beam in result.beams] == pytest.approx(stock.sequences_scores.tolist(), abs=1e-3)
    assert red.word("red") > 10 * blue.word("blue")
    # Estimators are bound to this value, under every supported version of transformers.
    assert sign_fingerprint(model) == "c7aa5111109369b183ce89a1de78ea2e"
