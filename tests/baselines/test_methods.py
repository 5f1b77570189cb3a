"""The methods on a tiny model, against plain forward passes of the stock one."""

import itertools
import math
import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from PIL import Image

import uqkernels as uq
from tests.evaluation.conftest import photo
from tests.support import tiny
from uqkernels.baselines import Batch, Needs, Question, catalogue, helpers, samples
from uqkernels.baselines.catalogue import GROUPS, METHODS
from uqkernels.baselines.eigenscore import eigenscore
from uqkernels.baselines.masking.blank_boxes import blank_boxes
from uqkernels.engine.capture_spec import CaptureSpec
from uqkernels.hf.loop.sampling import sample
from uqkernels.hf.models.anatomy import examine
from uqkernels.hf.models.chat import Turn
from uqkernels.hf.models.loading import load
from uqkernels.scoring.batches.method import needs_of, settings_of
from uqkernels.scoring.batches.needs import capture_spec

QUESTIONS = [Question([photo(0)], "What?", [(0, 0, 0.5, 0.5)], 1), Question([photo(1)], "And what is this?", (), 2)]
ANSWERS = [[5, 9, 7, tiny.END], [11, 12]]


@pytest.fixture(scope="module")
def loaded(tmp_path_factory):
    return load(tiny.save_llava(tmp_path_factory.mktemp("model")))


@pytest.fixture
def batch(loaded):
    return Batch(loaded, QUESTIONS, uq.VAUQConfig(range(1, 3), 0.5, 2.0), ANSWERS, max_new_tokens=4)


@torch.no_grad()
def stock(loaded, images, text, answer, hide_image=False):
    inputs = loaded.prompts([images], [text])
    ids = torch.cat([inputs["input_ids"], torch.tensor([answer])], 1)
    output = tiny.build("llava", "eager")(
        input_ids=ids,
        pixel_values=inputs["pixel_values"],
        attention_mask=((ids != tiny.IMAGE) | (not hide_image)).long(),
        position_ids=torch.arange(ids.shape[1])[None],
        output_attentions=True,
        output_hidden_states=True,
    )
    return output, torch.distributions.Categorical(logits=output.logits[0, -len(answer) - 1 : -1]), ids[0] == tiny.IMAGE


def test_the_single_pass_and_masking_methods(loaded, batch):
    for row, (question, answer) in enumerate(zip(QUESTIONS, ANSWERS, strict=True)):
        output, steps, image = stock(loaded, question.images, question.text, answer)
        states = torch.cat(output.hidden_states)
        path = states[:, -len(answer) :].mean(1)
        unit = path / path.norm(dim=1, keepdim=True)

        def vauq(images, entropy=steps.entropy().mean(), asked=(question.text, answer), **options):  # noqa: B008
            return 3 * entropy - 2 * stock(loaded, images, *asked, **options)[1].entropy().mean()

        distance = path.diff(dim=0).norm(dim=1) / (path[-1] - path[0]).norm()
        angle = (unit[1:] * unit[:-1]).sum(1).acos() / (unit[0] @ unit[-1]).acos()
        expected = {
            "perplexity": (-steps.log_prob(torch.tensor(answer)).mean()).exp(),
            "svar": -torch.cat(output.attentions[:3])[:, :, -len(answer) :, image].sum((0, 3)).mean(),
            "contextual_lens": -(states[2, image] @ unit[2] / states[2, image].norm(dim=1)).max(),
            "chain_of_embeddings": (angle - distance).mean(),
            "vauq_knockout": vauq(question.images, hide_image=True),
            "vauq_blank": vauq([Image.new("RGB", (48, 40))]),
            "vauq_boxes": vauq([blank_boxes(question.images[0], question.boxes)]) if question.boxes else None,
        }
        for name, value in expected.items():
            assert batch.timed(METHODS[name]())[0][row] == (value and pytest.approx(float(value), rel=1e-4)), name


def test_the_random_mask_has_the_cores_size_and_depends_on_the_seed_alone(batch, monkeypatch):
    masks = []
    monkeypatch.setattr(Batch, "masked_entropy", lambda self, hidden, exact: masks.append(hidden) or torch.zeros(2))
    swapped = Batch(batch.loaded, QUESTIONS[::-1], batch.config, ANSWERS[::-1])
    for one in (batch, swapped):
        one.timed(METHODS["vauq_random"]())
    own = masks[0][batch.trace.prompt.is_image].view(2, 16)
    assert masks[0].sum(1).tolist() == own.sum(1).tolist() == [8, 8]
    assert masks[0].equal(masks[1].flip(0)) and not own[0].equal(own[1])


@pytest.mark.smoke
def test_samples_have_the_stock_models_probabilities_and_states_in_any_batch(loaded, batch, monkeypatch):
    monkeypatch.setattr(loaded.model.generation_config, "suppress_tokens", None)
    monkeypatch.setattr(loaded.model.generation_config, "eos_token_id", [*range(25), *range(90, 97)])
    drawn = sample(loaded.model, batch.inputs(), [1, 2], 3, 2.0, 4, state_layer=2)
    alone = sample(loaded.model, replace(batch, questions=QUESTIONS[1:]).inputs(), [2], 3, 2.0, 4)
    assert alone.token_ids[0] == drawn.token_ids[1] and len({len(x) for own in drawn.token_ids for x in own}) > 1
    for row, question in enumerate(QUESTIONS):
        for k, ids in enumerate(drawn.token_ids[row]):
            output, steps, _ = stock(loaded, question.images, question.text, [*ids[:-1], 3])
            torch.testing.assert_close(drawn.logprob[row, k], steps.log_prob(torch.tensor(ids)).mean())
            torch.testing.assert_close(drawn.states[row, k], output.hidden_states[2][0, -2], rtol=1e-4, atol=1e-4)


def test_samples_follow_the_distribution_at_their_temperature():
    model, inputs = tiny.build("llama", "sdpa"), {"input_ids": torch.tensor([[5]])}
    model.generation_config.update(suppress_tokens=None, top_k=2, do_sample=True)
    tokens = torch.tensor(sample(model, inputs, [0], 3000, 0.5, 1).token_ids).flatten()
    expected = (model(**inputs).logits[0, -1] / 0.5).softmax(-1)
    assert (tokens.bincount(minlength=tiny.VOCAB) / 3000 - expected).abs().max() < 0.025


def test_the_sampling_methods_with_stand_ins_for_their_helpers(batch, monkeypatch):
    calls, agree = [], [False]
    monkeypatch.setattr(helpers, "entailment", lambda *_: lambda pairs: agree * len(pairs))
    monkeypatch.setattr(helpers, "rephraser", lambda *_: lambda texts, heats, seeds: list(map(str, heats)))
    monkeypatch.setattr(samples, "sample", lambda *a, **k: calls.append((a[1], sample(*a, **k))) or calls[-1][1])
    names, alike = ["semantic_entropy", "eigenscore", "vl_uncertainty"], {"samples": 5, "temperature": 1, "top_k": 0}
    semantic, eigen, vl = (method(batch) for method in catalogue.select(names, alike | {"top_p": 1}))
    (_, shared), (perturbed, _) = calls
    weights = shared.logprob.softmax(-1)
    assert semantic == pytest.approx(torch.special.entr(weights).sum(1).tolist(), abs=1e-5)
    assert eigen == eigenscore(shared.states).tolist() and vl == pytest.approx([math.log(5)] * 2)
    assert perturbed["pixel_values"][:5].flatten(1).std(1).diff().lt(0).all()  # ever more blurred
    assert all(f"0.{n + 1}" in batch.text(perturbed["input_ids"][n]) for n in range(5))
    agree[0] = True
    assert METHODS["semantic_entropy"]()(batch) == METHODS["vl_uncertainty"]()(batch) == [0, 0]


def test_top_k_and_top_p_cut_the_distribution_as_transformers_does():
    model, inputs = tiny.build("llama", "sdpa"), {"input_ids": torch.tensor([[5]])}
    options = {"temperature": 2.0, "top_k": 10, "top_p": 0.7, "max_new_tokens": 1}
    tokens = torch.tensor(sample(model, inputs, [0], 3000, **options).token_ids).flatten()
    (scores,) = model.generate(
        **inputs, **options, do_sample=True, output_scores=True, return_dict_in_generate=True
    ).scores
    expected, found = scores[0].softmax(-1), tokens.bincount(minlength=tiny.VOCAB) / 3000
    assert (found > 0).equal(expected > 0) and (found - expected).abs().max() < 0.025


def test_the_authors_settings_reach_the_sampler(batch, monkeypatch):
    calls = []
    monkeypatch.setattr(
        samples, "sample", lambda *a, **k: calls.append((*a[3:], k["top_k"], k["top_p"])) or sample(*a, **k)
    )
    for method in catalogue.select(
        ["eigenscore", "vl_uncertainty"], {"entailment_model": None, "rephrasing_model": None}
    ):
        method(batch)
    assert calls == [(10, 0.5, 10, 0.99), (1, 0.5, 50, 1)]


def test_samples_have_the_repetition_penalty_that_the_answer_has(batch, monkeypatch):
    batch.max_new_tokens, greedy = 16, []
    for penalty in (1.0, 5.0):
        monkeypatch.setattr(batch.loaded.model.generation_config, "repetition_penalty", penalty)
        batch.generate()
        greedy.append([[ids] for ids in batch.token_ids])
    assert greedy[0] != greedy[1]
    for penalty, expected in zip((1.0, None), greedy, strict=True):
        method = METHODS["eigenscore"](top_k=1, repetition_penalty=penalty)
        assert method.shared_samples(batch, 1).token_ids == expected


def test_vl_uncertainty_groups_multiple_choice_answers_by_option(batch, monkeypatch):
    replies = itertools.cycle(["B", "Answer: B.", "dog", "hmm", "no idea"])
    monkeypatch.setattr(Batch, "text", lambda self, ids: next(replies))
    plain = QUESTIONS[0]
    batch.questions = [plain._replace(choices=["cat", "dog"]), plain._replace(text="What?\n(A) cat\n(B) dog"), plain]
    method = METHODS["vl_uncertainty"](entailment_model=None, rephrasing_model=None)
    by_option = -0.6 * math.log(0.6) - 0.4 * math.log(0.4)
    assert method(batch) == pytest.approx([by_option, by_option, math.log(5)])
    assert replace(method, by_option=False)(batch) == pytest.approx([math.log(5)] * 3)


def test_the_first_releases_results_keep_its_settings():
    helper = {"entailment_model": "facebook/bart-large-mnli"}
    stored = {
        "chain_of_embeddings": {},
        "eigenscore": {"samples": 5, "temperature": 1.0},
        "semantic_entropy": {"samples": 5, "temperature": 1.0, **helper},
        "vl_uncertainty": {"temperature": 1.0, **helper, "rephrasing_model": "HuggingFaceTB/SmolLM2-135M-Instruct"},
    }
    chain, *sampling = old = catalogue.select(stored, stored=stored)
    assert {method.name: settings_of(method) for method in old} == stored
    assert not chain.relative and not sampling[-1].by_option
    assert {(x.temperature, x.top_k, x.top_p, x.repetition_penalty) for x in sampling} == {(1, 0, 1, 1)}
    new = catalogue.select(stored)
    assert all(settings_of(method) != stored[method.name] for method in new)
    assert catalogue.select(stored, stored={method.name: settings_of(method) for method in new}) == new


def test_verbalised_confidence_reads_only_the_reply(batch, monkeypatch):
    replies = batch.loaded.tokenizer(["80%", "Hmm"], add_special_tokens=False, return_tensors="pt").input_ids
    monkeypatch.setattr(batch.loaded.model, "generate", lambda input_ids, **_: torch.cat([input_ids, replies], 1))
    assert METHODS["verbalised"]()(batch) == [pytest.approx(0.2), None]


def test_each_method_is_charged_for_the_work_that_it_shares(batch):
    now = [0.0]
    batch.clock = lambda: now[0]

    def method(batch):
        return [batch.shared("key", lambda: now.__setitem__(0, now[0] + 6)) for _ in range(2)]

    assert [batch.timed(method)[1] for _ in range(2)] == [3, 3] and now == [6]


def test_a_seed_gives_the_samples_that_version_0_1_gave():
    drawn = sample(tiny.build("llava", "sdpa"), tiny.batch("llava", (1, 1)), [1, 2], 2, 1.0, 5)
    assert drawn.token_ids == [[[74, 71, 9, 45, 49], [33, 72, 73, 66, 48]], [[50, 44, 65, 33, 48], [33, 39, 55, 10, 5]]]


@pytest.mark.parametrize("name", METHODS)
def test_a_method_scores_the_same_when_only_its_needs_are_recorded(batch, name, monkeypatch):
    monkeypatch.setattr(helpers, "entailment", lambda *_: lambda pairs: [False] * len(pairs))
    monkeypatch.setattr(helpers, "rephraser", lambda *_: lambda texts, heats, seeds: texts)
    method = METHODS[name]()
    frugal = replace(batch, needs=[needs_of(method)])
    if not frugal.recording:
        frugal.loaded = replace(batch.loaded, model=tiny.build("llava", "sdpa"))
    assert frugal.recording != (name in {"perplexity", *(kind.name for kind in GROUPS["generating"])})
    for one in (batch, frugal):
        one.generate()
    assert frugal.token_ids == batch.token_ids
    assert frugal.timed(method)[0] == [x and pytest.approx(x, rel=1e-3) for x in batch.timed(method)[0]]


def test_what_is_recorded_for_several_needs(loaded):
    anatomy, middle = examine(loaded.model), Needs(attention=lambda depth: range(1, depth - 1))
    assert capture_spec(anatomy, [middle, Needs(trace=True)], CaptureSpec((1, 2))) == CaptureSpec((1, 2))
    assert capture_spec(anatomy, [middle], CaptureSpec((2, 3))) == CaptureSpec((1, 2, 3), detail=True)
    assert capture_spec(anatomy, [Needs(hidden_states=True)]) == CaptureSpec((), detail=True, prompt_layer=2)
    assert capture_spec(anatomy, [needs_of(object())]) == CaptureSpec((0, 1, 2, 3), detail=True, prompt_layer=2)


@pytest.mark.parametrize(
    ("needs", "use"),
    [
        (Needs(), lambda batch: batch.token_stats),
        (Needs(token_stats=True), lambda batch: batch.trace),
        (Needs(trace=True), lambda batch: batch.sums()),
        (Needs(attention=range), lambda batch: batch.attention([1])),
    ],
)
def test_using_what_was_not_declared_is_refused(batch, needs, use):
    batch = replace(batch, needs=[needs])
    batch.generate()
    with pytest.raises(uq.InputError, match="does not ask for it"):
        use(batch)


def test_a_variant_of_a_conversation_keeps_its_other_turns():
    one, two, three, four = map(photo, range(4))
    turns = [Turn("user", [one, "A?"]), Turn("assistant", ["B."]), Turn("user", ["See", two, "C?"])]
    question = Question.of(turns, seed=0)
    assert (question.images, question.text, question.conversation()) == ([one, two], "C?", turns)
    variant = question._replace(images=[three, four], text="D?").conversation()
    assert variant == [Turn("user", [three, "A?"]), turns[1], Turn("user", ["See", four, "D?"])]


def test_the_guides_example(loaded, batch):
    example = re.search(r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/baselines.md").read_text(), re.S)[1]
    exec(example, names := {})
    method = names["WorstToken"]()
    batch = replace(batch, needs=[method.needs])
    batch.generate()
    for question, ids, score in zip(QUESTIONS, batch.token_ids, method(batch), strict=True):
        steps = stock(loaded, question.images, question.text, ids)[1]
        assert score == pytest.approx(-steps.log_prob(torch.tensor(ids)).min().item(), rel=1e-4)
