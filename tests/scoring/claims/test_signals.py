"""Each signal against the stock model, asked in the ordinary way."""

import math
from dataclasses import replace

import pytest
import tokenizers
import torch
import torch.nn.functional as F
import transformers as hf

import uqkernels as uq
from tests.support import tiny
from tests.support.checks import CACHED, CONFIG, assert_same
from uqkernels.files.images import drawn_shapes
from uqkernels.hf.definition import with_answer
from uqkernels.hf.models.fingerprints import sign_fingerprint
from uqkernels.hf.models.loading import LoadedModel
from uqkernels.scoring.claims import fitted, questions, signals
from uqkernels.scoring.claims.doubt import DEFAULT

pytestmark = [pytest.mark.smoke, pytest.mark.usefixtures("fused_or_not")]
TEXT = ' A cat sees 2 owls by a sign that says "GO". The cat'
LAYERS, HALF = [1, 2, 3], 2


@pytest.fixture(scope="module")
def processor(tmp_path_factory):
    return hf.AutoProcessor.from_pretrained(tiny.save_llava(tmp_path_factory.mktemp("llava")))


def prompts(processor, *asked):
    return LoadedModel(tiny.build(), processor).prompts([[drawn_shapes()]] * len(asked), asked)


def encode(processor, text):
    return processor.tokenizer(text, add_special_tokens=False).input_ids


def saying(answers, prompt_length):
    """Options that make `generate` say these answers."""

    def force(ids, scores):
        step = ids.shape[1] - prompt_length
        tokens = torch.tensor([[own[step] if step < len(own) else tiny.END] for own in answers])
        return torch.full_like(scores, -torch.inf).scatter(1, tokens, 0.0)

    return {"logits_processor": [force], "max_new_tokens": max(map(len, answers))}


def answer_with(way, model, inputs, answers, processor, config=CACHED):
    if way == "given":
        return uq.score(model, inputs, answers, config, processor=processor, claims=True)
    options = saying(answers, inputs["input_ids"].shape[1])
    return uq.generate(model, inputs, config, processor=processor, claims=True, **options)


@torch.no_grad()
def stock_logprobs(processor, question, reply):
    stock = tiny.build(attention="eager")
    return stock(**with_answer(stock, prompts(processor, question), reply)).logits[0, -len(reply) - 1 :].log_softmax(-1)


@torch.no_grad()
def assert_own_signals(answer, stock, inputs):
    output = stock(**with_answer(stock, inputs, answer.token_ids), output_attentions=True, output_hidden_states=True)
    length, image = inputs["input_ids"].shape[1], (inputs["input_ids"][0] == tiny.IMAGE).nonzero()[:, 0]
    weights = [x for x in output.attentions if x is not None]
    weights = weights if len(weights) == 2 else [weights[layer] for layer in LAYERS]  # a hybrid has layers 1 and 3
    for claim in answer.claims[:-1]:
        rows = [length + token for token in claim.tokens[-1 if claim.kind == "object" else 0 :]]
        mass = torch.stack([x[0][:, rows][..., image].mean(1) for x in weights])
        states = output.hidden_states[HALF][0]
        assert claim.signals["attention"] == pytest.approx(mass.sum(-1).mean().clamp(min=1e-6).log().item(), abs=1e-3)
        cosines = F.cosine_similarity(states[rows[-1]], states[image])
        assert claim.signals["lens"] == pytest.approx(cosines.max().item(), abs=1e-4)
        assert claim.signals["lens_contrast"] == pytest.approx((cosines.max() - cosines.median()).item(), abs=1e-4)
        heat = sum(F.layer_norm(x, x.shape, eps=1e-12) for x in (mass.sum((0, 1)).sqrt(), cosines))
        heat = (heat - heat.median()).relu()
        assert claim.image_attention == pytest.approx((heat / heat.sum()).tolist(), abs=1e-3)


@pytest.mark.parametrize("config", [CONFIG, CACHED], ids=["exact", "cached"])
@pytest.mark.parametrize("way", ["generated", "given"])
def test_signals_of_a_description(processor, way, config):
    model, ids = tiny.build(), encode(processor, TEXT)
    inputs = prompts(processor, "Say more.", "Describe it at some length.")
    answer, _ = answer_with(way, model, inputs, [ids, ids[:20]], processor, config)
    assert answer.text == TEXT.strip()
    assert [claim.text for claim in answer.claims] == ["cat", "2", "owls", "sign", "GO", "cat"]
    assert all(answer.text[claim.start : claim.stop] == claim.text and 0 < claim.doubt < 1 for claim in answer.claims)
    assert uq.Parts(answer, processor).span(answer.claims[0].start, answer.claims[0].stop).text == "cat"
    assert answer.doubt == max(claim.doubt for claim in answer.claims)
    assert answer.claims[-1].signals == answer.claims[0].signals

    alone = prompts(processor, "Say more.")
    assert_same(answer, uq.score(model, alone, [ids], config)[0])  # the claims' segments change no other score
    assert_own_signals(answer, tiny.build(attention="eager"), alone)
    for claim in answer.claims:
        assert ("check" in claim.signals) == (claim.kind == "object")
    for claim, name in zip(answer.claims[::2], ("cat", "owl"), strict=False):
        assert claim.signals["check"] == pytest.approx(stock_odds(processor, questions.check(name), True), abs=1e-4)


@pytest.mark.parametrize("way", ["generated", "given"])
@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3", "llava_next", "qwen3_5"])
def test_own_rows_in_other_families(family, way):
    """With a bare tokenizer there is no template, and so no check."""
    tokenizer, inputs = tiny.tokenizer(), tiny.batch(family)
    ids = tokenizer(TEXT).input_ids
    (answer,) = answer_with(way, tiny.build(family), inputs, [ids], tokenizer, CONFIG)
    assert not any("check" in claim.signals for claim in answer.claims)
    assert_own_signals(answer, tiny.build(family, "eager"), inputs)


def stock_odds(processor, question, answer):
    """Of yes or no against the other, or of a text against all else."""
    if isinstance(answer, bool):
        logp = stock_logprobs(processor, question, encode(processor, " "))[-1]
        yes, no = (logp[encode(processor, letters)].logsumexp(0).item() for letters in ("Yy", "Nn"))
        return yes - no if answer else no - yes
    reply = encode(processor, " " + answer)
    chance = stock_logprobs(processor, question, reply)[range(len(reply)), reply].sum().exp().item()
    return math.log(chance / (1 - chance))


@pytest.mark.parametrize(
    ("question", "text", "again"),
    [
        ("Is it a cat? Say yes or no.", "No", [("Is it a cat?", False)]),
        (
            "How many are there? Use digits.",
            "12",
            [
                ("How many are there? Give a very brief answer.", "12"),
                ("How many are there? Is the answer 12? Answer yes or no.", True),
            ],
        ),
        (
            "What is it?",
            "Tea",
            [("What is it? Give a very brief answer.", "Tea"), ("Look carefully. What is it?", "Tea")],
        ),
    ],
)
def test_a_short_answer_is_asked_for_again(processor, question, text, again):
    (answer,) = answer_with(
        "generated", tiny.build(), prompts(processor, question), [encode(processor, f" {text}.")], processor
    )
    (claim,) = answer.claims
    assert (claim.kind, claim.text, answer.doubt) == ("answer", text, claim.doubt)
    odds = [stock_odds(processor, *exchange) for exchange in again]
    assert claim.signals["reask"] == pytest.approx(-sum(odds) / len(odds), abs=1e-3)


def stock_logprob(processor, question, reply, hide_image=False):
    """Of each token of `reply`."""
    stock, ids = tiny.build(attention="eager"), encode(processor, reply)
    inputs = dict(with_answer(stock, prompts(processor, question), ids))
    inputs["position_ids"] = torch.arange(inputs["input_ids"].shape[1])[None]
    inputs["attention_mask"] = ((inputs["input_ids"] != tiny.IMAGE) | (not hide_image)).long()
    return stock(**inputs).logits[0, -len(ids) - 1 :].log_softmax(-1)[range(len(ids)), ids].detach()


def test_the_verdict_on_another_writers_text_does_not_depend_on_the_question(processor):
    text, model = " A red cat is lying by no dog.", tiny.build()
    inputs, ids = prompts(processor, "Say more.", "What a day it has been!"), encode(processor, text)
    first, second = answer_with("given", model, inputs, [ids, ids], processor)
    assert [claim.kind for claim in first.claims] == ["attribute", "object", "absence"]
    assert [x.doubt for x in first.claims] == pytest.approx([x.doubt for x in second.claims], abs=1e-4)
    red, cat, dog = (claim.signals for claim in first.claims)
    seen, unseen = (stock_logprob(processor, questions.CAPTION, text, hidden) for hidden in (False, True))
    assert cat["sight"] == pytest.approx((seen - unseen)[first.claims[1].tokens].sum().item(), abs=1e-3)
    shown = stock_odds(processor, f'Does the image show "{text.strip()}"? Answer yes or no.', True)
    assert [red["sentence"], cat["sentence"]] == pytest.approx([shown] * 2, abs=1e-3)
    assert dog["check"] == pytest.approx(stock_odds(processor, questions.check("dog"), True), abs=1e-3)
    # Each letter is a token here, so a colour's rivals are the other colours' first letters.
    logp = stock_logprobs(processor, "What color is the cat?", encode(processor, " "))[-1]
    same, other = (logp[encode(processor, x + x.upper())].logsumexp(0).item() for x in ("rm", "wcbgstoynpv"))
    assert red["asked"] == pytest.approx(other - same, abs=1e-3)


def test_a_given_answer_that_the_model_would_have_written_is_its_own(processor):
    model, inputs = tiny.build(), prompts(processor, "What is it?")
    (written,) = uq.generate(model, inputs, CACHED, processor=processor, claims=True, max_new_tokens=4, do_sample=False)
    (given,) = uq.score(model, inputs, [written.token_ids], CACHED, processor=processor, claims=True)
    assert given.claims and not any("given" in claim.signals for claim in given.claims)
    assert given.doubt == pytest.approx(written.doubt, abs=1e-4)


def test_a_property_that_the_model_chose_is_a_claim_only_where_it_was_asked_for(processor):
    inputs = prompts(processor, "What colour is the taxi?", "Describe this image.")
    ids = encode(processor, " The taxi is yellow.")
    asked, described = answer_with("generated", tiny.build(), inputs, [ids, ids], processor)
    assert [claim.kind for claim in asked.claims] == ["object", "attribute"] and not asked.unchecked
    assert [described.text[start:stop] for start, stop in described.unchecked] == ["yellow"]


def test_a_thing_that_the_question_named_passes_a_lukewarm_check():
    """SmolVLM-256M gives about these odds for a small taxi that is plainly there."""
    taxi = uq.Claim("taxi", 0, 4, 0.0, False, "object", "taxi", {"given": 1.0, "check": -5.1}, [], [])
    assert not DEFAULT.judge(taxi).doubtful
    assert DEFAULT.judge(replace(taxi, signals={"given": 1.0, "check": -9.0})).doubtful


def test_what_beam_search_wrote_is_the_models_own(processor):
    model, inputs, ids = tiny.build(), prompts(processor, "Say more."), encode(processor, TEXT)
    options = saying([ids] * 2, inputs["input_ids"].shape[1])
    (written,) = uq.generate(model, inputs, CACHED, processor=processor, claims=True, num_beams=2, **options)
    (given,) = answer_with("given", model, inputs, [ids], processor)
    assert written.claims and not any("given" in claim.signals for claim in written.claims)
    assert all("given" in claim.signals for claim in given.claims)


def test_the_form_of_a_given_short_answer_is_no_evidence(processor):
    texts = [" Tea.", " tea", " the tea"], [" 2", " two", " Two."]
    for question, own in zip(("What is it?", "How many are there?"), texts, strict=True):
        inputs, answers = prompts(processor, *[question] * 3), [encode(processor, text) for text in own]
        first, *others = answer_with("given", tiny.build(), inputs, answers, processor)
        reasked = [answer.claims[0].signals["reask"] for answer in others]
        assert reasked == pytest.approx([first.claims[0].signals["reask"]] * 2, abs=1e-3)
        assert [answer.doubt for answer in others] == pytest.approx([first.doubt] * 2, abs=1e-4)


def test_a_copied_item_is_at_least_as_doubtful_as_the_first(processor):
    ids = encode(processor, '{"x": [{"a": "Tea"}, {"a": "Tea"}, {"a": "Tea"}, {"a": "Tea"}]}')
    (answer,) = answer_with("generated", tiny.build(), prompts(processor, "List."), [ids], processor)
    own = [signals.odds_against(sum(answer.token_logprob[x] for x in claim.tokens)) for claim in answer.claims]
    assert min(own[1:]) < own[0]
    assert [claim.signals["surprise"] for claim in answer.claims] == pytest.approx([max(own[0], x) for x in own])


def test_a_claim_says_which_image_it_points_to(processor):
    loaded, ids = LoadedModel(tiny.build(), processor), encode(processor, TEXT)
    inputs = loaded.prompts([[drawn_shapes(), drawn_shapes().rotate(90)]], ["Say more."])
    (answer,) = answer_with("generated", loaded.model, inputs, [ids], processor)
    halves = [torch.tensor(claim.image_attention).view(2, -1).sum(1).argmax().item() for claim in answer.claims]
    assert [claim.image for claim in answer.claims] == halves and len(set(halves)) == 2


def test_vauq_and_every_claim_take_one_pass(processor):
    model, inputs, passes = tiny.build(), prompts(processor, "Say more.", "How many?"), []
    answers = [encode(processor, TEXT), encode(processor, " 2.")]
    with uq.observe(model, CACHED, processor=processor, claims=True) as run:
        output = model.generate(**inputs, **saying(answers, inputs["input_ids"].shape[1]))
    model.get_decoder().register_forward_hook(lambda *_: passes.append(1))
    described, counted = run.answers(output)
    assert passes == [1] and "check" in described.claims[0].signals and "reask" in counted.claims[0].signals


def test_one_bad_digit_is_not_averaged_away():
    sure, bad = [-0.001] * 30, [-2.0]
    short, long = (signals.TokenValues(x, x, x, x) for x in (bad, sure + bad))
    assert signals.from_tokens(long, range(31))["surprise"] >= signals.from_tokens(short, [0])["surprise"] > 1


def test_a_prompt_with_no_image_and_an_answer_with_no_claim(processor):
    inputs = LoadedModel(tiny.build(), processor).prompts([[], []], ["Hello.", "Hello there."])
    answers = [encode(processor, TEXT), encode(processor, " It is all very calm here.")]
    first, second = answer_with("given", tiny.build(), inputs, answers, processor)
    assert len(first.claims) == 6 and not any({"check", "lens"} & claim.signals.keys() for claim in first.claims)
    assert second.claims == [] and 0 < second.doubt < 1


def test_what_an_answer_shows(processor):
    model, inputs, ids = tiny.build(), prompts(processor, "Say more."), encode(processor, TEXT * 4)
    (plain,) = uq.score(model, inputs, [ids])
    (worded,) = uq.score(model, inputs, [ids], processor=processor)
    (full,) = uq.score(model, inputs, [ids], processor=processor, claims=True)
    assert (plain.text, worded.claims, worded.doubt) == (None, None, None) and replace(worded, text=None) == plain
    assert full.to_json().keys() - plain.to_json().keys() == {
        "text",
        "doubt",
        "claims",
        "doubt_weights",
        "unchecked",
        "cleaned",
    }
    assert full.to_json()["claims"][0]["text"] == "cat" and full.doubt_weights == "default"
    assert all(len(repr(answer)) < 240 for answer in (plain, worded, full))
    with pytest.raises(uq.InputError, match="needs processor="):
        uq.score(model, inputs, [ids], claims=True)
    with pytest.raises(uq.InputError, match="not str"):
        uq.score(model, inputs, [ids], processor="llava")


def test_weights_fitted_to_a_checkpoint_serve_it_alone(processor, monkeypatch):
    """With all of the heat map's weight on one head, the map is that head's attention."""
    model, inputs, ids = tiny.build(), prompts(processor, "Say more."), encode(processor, TEXT)
    heads = [[float((layer, head) == (0, 3)) for head in range(4)] for layer in range(4)]
    known = {"name": "tiny", "fingerprint": sign_fingerprint(model), "heads": heads, "lens": 0.0}
    monkeypatch.setattr(fitted, "_files", lambda: [known])
    (answer,) = answer_with("generated", model, inputs, [ids], processor)
    cat, stock = answer.claims[0], tiny.build(attention="eager")
    assert answer.doubt_weights == "default, with heat maps fitted to tiny"
    weights = stock(**with_answer(stock, inputs, ids), output_attentions=True).attentions[0][0, 3].detach()
    root = weights[
        inputs["input_ids"].shape[1] + cat.tokens[-1], (inputs["input_ids"][0] == tiny.IMAGE).nonzero()[:, 0]
    ].sqrt()
    heat = (root - root.median()).relu()
    assert cat.image_attention == pytest.approx((heat / heat.sum()).tolist(), abs=1e-4)

    model.lm_head.weight.data.neg_()
    (other,) = answer_with("generated", model, inputs, [ids], processor)
    assert other.doubt_weights == "default"
    assert other.claims[0].signals["attention"] == pytest.approx(cat.signals["attention"], abs=1e-4)


@pytest.mark.parametrize("way", ["generated", "given"])
def test_a_count_is_weighed_against_other_counts_alone(way):
    words = ["<pad>", "<s>", "</s>", "Two", "Six", "two", "six", "ten", "cats", "and", "dogs", "sit", "here"]
    vocabulary = {f"\u2581{word}" if word.isalpha() else word: index for index, word in enumerate(words)}
    core = tokenizers.Tokenizer(
        tokenizers.models.WordLevel(vocabulary | {f"t{i}": i for i in range(13, tiny.VOCAB)}, "<pad>")
    )
    core.decoder = tokenizers.decoders.Metaspace()
    ids, inputs = [words.index(word) for word in ("Two", "cats", "and", "six", "dogs", "sit", "here")], tiny.batch()
    (answer,) = answer_with(way, tiny.build(), inputs, [ids], hf.PreTrainedTokenizerFast(tokenizer_object=core))
    stock = tiny.build(attention="eager")
    logits = stock(**with_answer(stock, inputs, ids)).logits[0, -len(ids) - 1 :].detach()
    expected = [logits[0, 4] - logits[0, 3], logits[3, [5, 7]].logsumexp(0) - logits[3, 6]]
    counts = [claim.signals["count_surprise"] for claim in answer.claims if claim.kind == "number"]
    assert counts == pytest.approx([odds.item() for odds in expected], abs=1e-4)
