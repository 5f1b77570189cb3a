"""Sentence-by-sentence re-ranking, and doubt as a confidence, against the stock model and `uq.score`."""

import math

import pytest
import torch
import transformers as hf

import uqkernels as uq
from tests.support import captioners, tiny
from uqkernels.hf.branches.shared_prompts import SharedPrompts
from uqkernels.hf.definition import with_answer
from uqkernels.hf.loop.drafts import Drafts, Prefix
from uqkernels.hf.models.loading import LoadedModel
from uqkernels.scoring import config as vauq_config
from uqkernels.scoring.claims import doubt
from uqkernels.tlc import doubts
from uqkernels.tlc.checking import check_captions

CACHED = uq.VAUQConfig(replay="cached")
SHARING = [family for family in [*tiny.FAMILIES, "vipllava"] if family != "qwen3_5"]


@pytest.fixture(scope="module")
def processor(tmp_path_factory):
    return hf.AutoProcessor.from_pretrained(tiny.save_llava(tmp_path_factory.mktemp("llava")))


def prompts(processor, *seeds):
    photos = [[captioners.photo(seed)] for seed in seeds]
    return LoadedModel(tiny.build(), processor).prompts(photos, ["Say" + "!" * seed for seed in seeds])


def encode(processor, text):
    return processor.tokenizer(text, add_special_tokens=False).input_ids


def leaning(processor, texts):
    """Makes the model's logits those of a writer who says each of `texts` with its probability, and nothing else."""
    ids = {(*encode(processor, text), tiny.END): chance for text, chance in texts.items()}
    original = Drafts.logits

    def logits(self, prefixes):
        out = torch.full_like(original(self, prefixes), -math.inf)
        for row, (_, tokens, _) in zip(out, prefixes, strict=True):
            going_on = [own for own in ids if own[: len(tokens)] == tuple(tokens)]
            for token in {own[len(tokens)] for own in going_on}:
                row[token] = math.log(sum(ids[own] for own in going_on if own[len(tokens)] == token))
        return out

    return logits


@pytest.fixture
def write(processor, monkeypatch):
    """Describes with TLC-A, where the model's choices are among given texts."""

    def write(texts, **settings):
        model = tiny.build()
        with monkeypatch.context() as patch:
            patch.setattr(Drafts, "logits", leaning(processor, texts))
            config = uq.TLCConfig(**{"threshold": 0.7, **settings})
            return uq.describe(model, prompts(processor, 0), config, tokenizer=processor)[0]

    return write


def drafts(description):
    return [[draft.text for draft in sentence.beams] for sentence in description.sentences]


@pytest.mark.parametrize("family", SHARING)
def test_with_nothing_rejected_it_is_greedy_search(family):
    options = {"max_new_tokens": 14, "repetition_penalty": 1.3}
    config = uq.TLCConfig(threshold=0.0)
    inputs = tiny.batch(family, [1, 1], side="right")
    described = uq.describe(tiny.build(family), inputs, config, tokenizer=captioners.tokenizer(), **options)
    for seed, description in enumerate(described):
        alone = tiny.batch(family, [1], [seed])
        stock = tiny.build(family, "eager").generate(**alone, **options, do_sample=False)
        assert description.token_ids == stock[0, alone["input_ids"].shape[1] :].tolist()
        assert description.accepted


@pytest.mark.parametrize("family", ["llava", "qwen3_vl", "gemma3"])
def test_answers_go_back_and_on_at_their_own_pace(family):
    cache = SharedPrompts(tiny.build(family), tiny.batch(family, [1, 1]), 12).drafts()
    long = list(range(10, 22))
    for asked in (
        [Prefix(0, long, 13), Prefix(1, [])],
        [Prefix(1, long[:5], 2), Prefix(0, [10, 11, 40])],
        [Prefix(0, [10, 11, 40, *long[3:]])],
        [Prefix(0, [10]), Prefix(1, [50, *long[1:6]])],
    ):
        expected = [captioners.stock_pass(family, row, [*tokens, 5])[0][-rows:].float() for row, tokens, rows in asked]
        torch.testing.assert_close(cache.logits(asked), torch.cat(expected), atol=1e-4, rtol=1e-4)


@pytest.mark.smoke
def test_a_sentence_is_cut_short_at_the_last_natural_ending_before_the_object(write):
    description = write({
        "A cat sits on a bed with a dog. Hi.": 0.4,
        "A cat sits on a bed with a mat. Hi.": 0.3,
        "A cat sits on a bed. It naps.": 0.1,
        "A cat sits. It purrs.": 0.2,
    })  # fmt: skip
    assert drafts(description) == [["A cat sits on a bed with a dog.", "A cat sits on a bed."], ["It naps."]]
    assert description.text == "A cat sits on a bed. It naps." and description.token_ids[-1] == tiny.END
    ((span,),) = description.sentences[0].rejected
    assert (span.text, span.confidence) == ("dog", pytest.approx(4 / 7))


@pytest.mark.smoke
def test_otherwise_the_likeliest_other_opening_is_tried_and_a_rejected_object_stays_out(write):
    description = write({
        "Hi. A dog naps.": 0.32,
        "Hi. A mat lies.": 0.18,
        "Hi. The dog naps.": 0.29,  # here the dog is certain, but it has been rejected
        "Hi. It is red. Bye.": 0.2,
        "Hi. A.": 0.01,  # too unlikely an ending
    })  # fmt: skip
    assert drafts(description) == [["Hi."], ["A dog naps.", "The dog naps.", "It is red."], ["Bye."]]
    assert (description.text, description.accepted) == ("Hi. It is red. Bye.", True)


@pytest.mark.smoke
def test_when_no_draft_passes(write):
    first = {"A dog naps. Bye.": 0.5, "A cat naps. Bye.": 0.3, "A mat lies. Bye.": 0.2}
    later = write({f"Hi. {text}": chance for text, chance in first.items()}, drafts=2)
    assert (later.text, later.accepted, len(later.sentences[1].beams)) == ("Hi.", False, 2)
    kept, nothing = write(first, drafts=2), write(first, drafts=2, abstain=True)
    assert (kept.text, kept.accepted) == ("A dog naps.", False)
    assert (nothing.text, nothing.token_ids) == (None, [])
    assert drafts(write({"A dog.": 0.6, "A cat.": 0.4})) == [["A dog.", "A cat."]]  # there is no other opening


def forcing(processor, texts, length):
    """A logits processor that allows only `texts`, and prefers the earlier ones. The raw logits stay the model's."""
    allowed = [[*encode(processor, text), tiny.END] for text in texts]

    def force(ids, scores):
        forced, said = torch.full_like(scores, -math.inf), ids[0, length:].tolist()
        for rank, own in reversed(list(enumerate(allowed))):
            if own[: len(said)] == said:
                forced[0, own[len(said)]] = -rank
        return forced

    return [force]


def scored(processor, seed, text):
    ids = encode(processor, text)
    (answer,) = uq.score(tiny.build(), prompts(processor, seed), [ids], CACHED, processor=processor, claims=True)
    return {claim.name: pytest.approx(1 - claim.doubt, abs=1e-4) for claim in answer.claims if claim.kind == "object"}


def confidences(*captions):
    return {span.concept: span.confidence for caption in captions for span in caption.spans}


@pytest.fixture
def unsaturated(monkeypatch):
    """A random model's doubts are all but 1 by the real rule, which would hide a wrong signal."""
    weights = dict.fromkeys(("check", "image_information", "lens", "attention"), 0.5)
    rule = doubt.Rule({**weights, "image_support": 0.1, "logprob": 0.02}, 0.0)
    monkeypatch.setitem(doubt.DEFAULT.rules, "object", (rule,))


@pytest.mark.smoke
def test_a_sentences_doubts_are_those_of_uq_score(processor, unsaturated, monkeypatch):
    first, text = "An owl sits by 2 red lanterns.", "An owl sits by 2 red lanterns. It is so. The owl eats a fig."
    inputs, config = prompts(processor, 0, 3), uq.TLCConfig(confidence="doubt", threshold=0.0)
    force = forcing(processor, [text], inputs["input_ids"].shape[1])
    for seed, one in zip(
        (0, 3), uq.describe(tiny.build(), inputs, config, tokenizer=processor, logits_processor=force), strict=True
    ):
        assert confidences(one.sentences[0].caption) == scored(processor, seed, first)
    # Later sentences keep the first one's core, so they agree with `uq.score` where every core is the whole image.
    monkeypatch.setattr(vauq_config, "preset", lambda model: uq.VAUQConfig(range(1, 3), 1.0, 0.1))
    for seed, one in zip(
        (0, 3), uq.describe(tiny.build(), inputs, config, tokenizer=processor, logits_processor=force), strict=True
    ):
        found = confidences(*(sentence.caption for sentence in one.sentences))
        assert found == scored(processor, seed, text) and list(found) == ["owl", "lantern", "fig"]


def test_a_doubted_object_is_asked_about_once_and_replaced(processor, unsaturated, monkeypatch):
    monkeypatch.setattr(vauq_config, "preset", lambda model: uq.VAUQConfig(range(1, 3), 1.0, 0.1))
    values = {name: scored(processor, 0, f"It is by the {name} now.")[name].expected for name in ("owl", "fig")}
    worse, better = sorted(values, key=values.get)
    texts = [f"It is by the {worse} now.", f"The {worse} is here.", f"It is by the {better} now."]
    inputs, asked, probes = prompts(processor, 0), [], doubts.Probes
    monkeypatch.setattr(
        doubts, "Probes", lambda subject, *more: asked.extend(subject.mentions) or probes(subject, *more)
    )
    config = uq.TLCConfig(confidence="doubt", threshold=sum(values.values()) / 2)
    force = forcing(processor, texts, inputs["input_ids"].shape[1])
    (description,) = uq.describe(tiny.build(), inputs, config, tokenizer=processor, logits_processor=force)
    assert drafts(description) == [texts] and [mention.name for mention in asked] == [worse, better]
    assert confidences(description.sentences[0].caption) == scored(processor, 0, texts[2])


@pytest.mark.smoke
def test_given_captions_and_beams_have_the_doubts_of_uq_score(processor, unsaturated):
    texts, config = ["An owl sits by a lantern.", "An owl is eating a fig."], uq.TLCConfig(confidence="doubt")
    ids = [encode(processor, text) for text in texts]
    both = uq.token_confidence(tiny.build(), prompts(processor, 0, 3), [ids, ids[:1]], config, tokenizer=processor)
    for seed, own in zip((0, 3), both, strict=True):
        for text, caption in zip(texts, own, strict=False):
            assert confidences(caption) == scored(processor, seed, text)
            assert (caption.word("owl"), caption.word("an")) == (pytest.approx(caption.spans[0].confidence), 1.0)

    inputs = prompts(processor, 0)

    def search(threshold):
        def force(ids, scores):
            (one,) = forcing(processor, texts, inputs["input_ids"].shape[1])
            return torch.cat([one(*pair) for pair in zip(ids.split(1), scores.split(1), strict=True)])

        config = uq.TLCConfig(confidence="doubt", beams=2, threshold=threshold)
        return uq.caption(tiny.build(), inputs, config, tokenizer=processor, logits_processor=[force])[0]

    result = search(None)
    assert [beam.text for beam in result.beams] == texts and result.threshold == 0.5
    lowest = [min(confidences(beam).values()) for beam in result.beams]
    assert search(sum(lowest) / 2).index == lowest.index(max(lowest))
    assert not search(max(lowest) + 0.01).accepted


@pytest.mark.smoke
@torch.no_grad()
def test_the_check_of_captions_is_the_stock_models_answer(processor):
    model, stock, captions = tiny.build(), tiny.build(attention="eager"), ["A dog.", "Two cats", "A dog. "]
    passes = []
    model.get_decoder().layers[0].register_forward_hook(lambda *_: passes.append(1))
    found = check_captions(model, prompts(processor, 0), captions, processor)
    assert len(passes) == 2 and found[0] == found[2]  # the prompt, then all the questions
    for caption, odds in zip(captions[:2], found, strict=False):
        question = f'Does the image show "{caption}"? Answer yes or no.'
        inputs = LoadedModel(stock, processor).prompts([[captioners.photo(0)]], [question])
        logits = stock(**with_answer(stock, inputs, encode(processor, " "))).logits[0, -1]
        yes, no = (logits[encode(processor, letters)].logsumexp(0) for letters in ("Yy", "Nn"))
        assert odds == pytest.approx((yes - no).item(), abs=1e-4)


@pytest.mark.parametrize(
    ("family", "attention", "message"),
    [("florence2", "uqkernels", "cross-attention"), ("qwen3_5", "uqkernels", "linear"), ("llava", "sdpa", "load it")],
)
def test_models_that_cannot_share_a_cache_are_refused(processor, family, attention, message):
    model, inputs = captioners.build(family, attention), captioners.batch(family, [0])
    for call, config in ((uq.describe, uq.TLCConfig()), (uq.caption, uq.TLCConfig(confidence="doubt"))):
        with pytest.raises(uq.UQKernelsError, match=message):
            call(model, inputs, config, tokenizer=processor)


def test_mistakes(processor):
    model, inputs = tiny.build(), prompts(processor, 0)
    with pytest.raises(uq.InputError, match="needs the processor"):
        uq.describe(model, inputs, tokenizer=processor.tokenizer)
    with pytest.raises(uq.InputError, match="at least 1"):
        uq.describe(model, inputs, tokenizer=processor, max_new_tokens=0)
    with pytest.raises(uq.InputError, match="forbid every token"):
        uq.describe(model, inputs, tokenizer=processor, suppress_tokens=list(range(tiny.VOCAB)))
    with pytest.raises(uq.UnsupportedError, match="TLC-L"):
        uq.describe(model, inputs, uq.TLCConfig(confidence=uq.tlc.Estimator(8, 8)), tokenizer=processor)
