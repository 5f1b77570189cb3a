"""What happens inside one batch, where a test can choose its members."""

from dataclasses import replace

import pytest
import torch

import uqkernels as uq
from tests.serving.servers import photo
from tests.support import tiny
from tests.support.checks import CONFIG, assert_defined
from uqkernels.baselines import Batch, Needs, Question
from uqkernels.baselines.catalogue import METHODS
from uqkernels.engine.capture_spec import CaptureSpec
from uqkernels.engine.trace import Trace
from uqkernels.hf.alterations import is_stock
from uqkernels.hf.loop.runner import Runner
from uqkernels.hf.models.anatomy import examine
from uqkernels.hf.models.chat import Turn
from uqkernels.hf.models.loading import load
from uqkernels.hf.observe.recorder import Recorder
from uqkernels.hf.observe.tracing import trace_steps
from uqkernels.hf.passes.engine import TransformersEngine
from uqkernels.scoring.plan import score_trace
from uqkernels.serving.answering import Delta, Finish, Served
from uqkernels.serving.batch import answer_in_batches
from uqkernels.serving.continuous import Continuous
from uqkernels.serving.decoding import Choice, Sampling
from uqkernels.serving.intake import Conversation
from uqkernels.serving.metrics import Metrics
from uqkernels.serving.options import ScoreOptions
from uqkernels.serving.scoring import Scoring
from uqkernels.serving.settings import Limits, Settings
from uqkernels.serving.worker import Generation

pytestmark = pytest.mark.smoke


def jobs_for(loaded, lengths, texts=("A?", "Bb?", "Ccc?", "D?"), wanted=None, stop=()):
    """The jobs, after a list that gets every event that they are sent, with the number of its request."""
    events, jobs = [], []
    for number, (length, text) in enumerate(zip(lengths, texts, strict=False)):
        turns = [Turn("user", [photo(number), text])]
        mailbox = type("Mailbox", (), {"send": staticmethod(lambda event, n=number: events.append((n, event)))})
        choice = Choice(0, Sampling(length, temperature=1.0, stop=stop), seed=number)
        own = wanted[number] if wanted else ScoreOptions()
        jobs.append(Generation(Conversation(turns, loaded.encode([turns])), [choice], own, mailbox=mailbox))
    return events, jobs


def served_by(loaded, **settings):
    metrics = Metrics()
    return Served(loaded, Scoring(loaded, Settings({}, **settings), metrics), metrics)


def answerer(loaded, **settings):
    return Continuous(served_by(loaded, **settings), settings.get("limits", Limits()))


def run(loaded, lengths, texts=("A?", "Bb?", "Ccc?", "D?"), wanted=None, stop=(), on_the_loop=False, **settings):
    """Every event of requests that start together."""
    events, jobs = jobs_for(loaded, lengths, texts, wanted, stop)
    if not on_the_loop:
        answer_in_batches(served_by(loaded, **settings), jobs)
        return events
    running = answerer(loaded, **settings)
    for job in jobs:
        running.start([job])
    while running.busy:
        running.step()
    return events


def text_of(events, number):
    return "".join(event.text for own, event in events if own == number and isinstance(event, Delta))


def scores_of(events):
    return {number: event.uncertainty for number, event in events if isinstance(event, Finish)}


@pytest.fixture
def passes(monkeypatch):
    """The number of segments in each side pass."""
    counts, one_pass = [], TransformersEngine._one_pass

    def counting(self, segments, options):
        counts.append(len(segments))
        return one_pass(self, segments, options)

    monkeypatch.setattr(TransformersEngine, "_one_pass", counting)
    return counts


@pytest.mark.parametrize(("replay", "expected"), [("cached", [3, 1]), ("exact", [3, 3, 1, 1])])
def test_rows_that_end_in_one_step_are_scored_in_one_pass(loaded, passes, replay, expected):
    config = replace(CONFIG, replay=replay)  # the exact mode has a closing step before its replay
    found = scores_of(run(loaded, (3, 5, 3, 3), wanted=[ScoreOptions(tokens=True)] * 4, config=config))
    assert passes == expected
    for number, text in enumerate(("A?", "Bb?", "Ccc?", "D?")):
        inputs = loaded.prompts([[photo(number)]], [text])
        (alone,) = uq.score(loaded.model, inputs, [found[number]["token_ids"]], config)
        assert found[number]["vauq"] == pytest.approx(alone.vauq, abs=1e-4)


def test_a_row_that_cannot_be_scored_does_not_cost_the_others_their_scores(loaded, monkeypatch):
    healthy, replay = scores_of(run(loaded, (3, 3, 3))), Trace.replay

    def fail_with_the_longest_prompt(self, *args, **kwargs):
        if self.prompt.present.all(1).any():
            raise uq.UnsupportedError("no way")
        return replay(self, *args, **kwargs)

    monkeypatch.setattr(Trace, "replay", fail_with_the_longest_prompt)
    found = scores_of(run(loaded, (3, 3, 3)))
    assert found.pop(2)["error"] == "no way"
    assert found == {number: pytest.approx(healthy[number], abs=1e-4) for number in (0, 1)}


def test_the_model_is_not_hooked_while_it_is_scored(loaded, monkeypatch):
    hooks, replay = [], Trace.replay
    monkeypatch.setattr(Trace, "replay", lambda *a, **k: hooks.append(is_stock(loaded.model)) or replay(*a, **k))
    run(loaded, (2, 3))
    assert hooks == [True, True]


class Fussy:
    """It declares no needs, and fails on one question."""

    name = "fussy"

    def __call__(self, batch):
        if any(question.text == "Bb?" for question in batch.questions):
            raise uq.InputError("not this one")
        return [batch.sums().states.shape[1]] * len(batch.questions)


class Sly:
    name, needs = "sly", Needs()

    def __call__(self, batch):
        return [batch.loaded.model.generate(**batch.inputs(), max_new_tokens=1).numel()]


@pytest.mark.parametrize("on_the_loop", [False, True])
def test_methods_score_as_they_do_in_a_run(loaded, on_the_loop):
    names = (["svar", "perplexity", "vauq_knockout"], ["eigenscore", "contextual_lens", "vauq_blank"], [], ["svar"])
    wanted, lengths = [ScoreOptions(tokens=True, methods=own) for own in names], (3, 2, 5, 3)
    methods = ("single_pass", "masking", "eigenscore")
    found = scores_of(run(loaded, lengths, wanted=wanted, on_the_loop=on_the_loop, config=CONFIG, methods=methods))
    # In a fixed batch, the methods that run the model wait for its end, and no one waits for them.
    assert list(found) == ([1, 0, 3, 2] if on_the_loop else [0, 3, 2, 1])
    assert "methods" not in found[2]
    for number, text in ((0, "A?"), (1, "Bb?"), (3, "D?")):
        question = Question([photo(number)], text, seed=number)
        alone = Batch(loaded, [question], CONFIG, [found[number]["token_ids"]], lengths[number])
        expected = {name: alone.timed(METHODS[name]())[0][0] for name in names[number]}
        assert found[number]["methods"] == pytest.approx(expected, rel=1e-3)


def test_a_failing_method_gives_null_with_the_reason(loaded):
    wanted = [ScoreOptions(methods=["fussy", "vauq_boxes"])] * 2 + [ScoreOptions(methods=["sly", "perplexity"])]
    offered = (f"{__name__}:Fussy", f"{__name__}:Sly", "vauq_boxes", "perplexity")
    found = scores_of(run(loaded, (4, 4, 2), wanted=wanted, methods=offered))
    assert [found[number]["methods"]["fussy"] for number in (0, 1)] == [5, None]
    assert found[1]["method_errors"] == {"fussy": "not this one", "vauq_boxes": "it has no score for this answer"}
    assert "model=True" in found[2]["method_errors"]["sly"] and found[2]["methods"]["perplexity"] > 1
    assert None not in [own["vauq"] for own in found.values()]


@pytest.mark.parametrize(
    ("opening", "reply", "expected"),
    [("", '{"a": 1, "b": 2', {"a"}), ("<think>", '{"a": 1} or', "the answer was cut off during its reasoning")],
)
def test_fields_of_an_answer_that_was_cut_off(folder, monkeypatch, opening, reply, expected):
    loaded = load(folder)
    loaded.tokenizer.add_tokens(["<think>"])
    ids = loaded.tokenizer(reply, add_special_tokens=False).input_ids
    loaded.model.resize_token_embeddings(len(loaded.tokenizer), mean_resizing=False)
    loaded.processor.chat_template += opening
    monkeypatch.setattr(Choice, "draw", lambda self, scores: ids[len(self.ids)])
    (found,) = scores_of(run(loaded, [len(ids)], wanted=[ScoreOptions(fields=True)])).values()
    assert (found.get("fields_error") or set(found["fields"])) == expected


def test_a_short_answer_leaves_before_the_long_one_goes_on(loaded):
    order = [(number, type(event).__name__) for number, event in run(loaded, (6, 2))]
    assert order[4:] == [(1, "Finish"), *[(0, "Delta")] * 4, (0, "Finish")]


def test_a_request_that_breaks_the_model_does_not_fail_its_batch(folder):
    loaded = load(folder)
    healthy = run(loaded, (6, 6))

    def fail(module, args, kwargs):
        """Only the longer prompt gets this far, in its fourth step."""
        if kwargs["position_ids"].max() == len("user: Bbbbbbbbb? assistant:") + 16 + 2:
            raise RuntimeError("out of memory")

    loaded.model.register_forward_pre_hook(fail, with_kwargs=True)
    events = run(loaded, (6, 6), ("A?", "Bbbbbbbbb?"))
    assert text_of(events, 0) == text_of(healthy, 0)
    (ours,), (alone,) = ([e for n, e in x if n == 0 and isinstance(e, Finish)] for x in (events, healthy))
    assert ours.uncertainty == pytest.approx(alone.uncertainty, abs=1e-4)
    assert [type(event) for number, event in events if number == 1] == [Delta] * 3 + [RuntimeError]


def test_a_request_that_breaks_a_step_goes_on_alone(loaded, monkeypatch):
    healthy, step, sizes = run(loaded, (6, 6), ("A?", "Bbbbbbbbb?")), Runner.step, []

    def fail(self, sequences, columns, *rest):
        sizes.append(len(columns))
        if max(columns) == len("user: Bbbbbbbbb? assistant:") + 16 + 2:
            raise RuntimeError("out of memory")
        return step(self, sequences, columns, *rest)

    monkeypatch.setattr(Runner, "step", fail)
    events = run(loaded, (6, 6), ("A?", "Bbbbbbbbb?"), on_the_loop=True)
    assert sizes == [2, 2, 2, 1, 1, 1, 1, 1]
    assert [text_of(events, n) for n in (0, 1)] == [text_of(healthy, n) for n in (0, 1)]
    assert scores_of(events) == {n: pytest.approx(own, abs=1e-4) for n, own in scores_of(healthy).items()}


@pytest.mark.parametrize(
    "broken", ["uqkernels.engine.trace.Trace.replay", "uqkernels.hf.observe.prefill.PrefillReader.prompt"]
)
@pytest.mark.parametrize("on_the_loop", [False, True])
def test_the_answer_arrives_when_scoring_fails(loaded, monkeypatch, broken, on_the_loop):
    healthy = run(loaded, (4, 4))

    def fail(*args, **kwargs):
        raise uq.UnsupportedError("no way")

    monkeypatch.setattr(broken, fail)
    events = run(loaded, (4, 4), on_the_loop=on_the_loop)
    assert [text_of(events, n) for n in (0, 1)] == [text_of(healthy, n) for n in (0, 1)]
    null = {"vauq": None, "entropy": None, "image_information": None, "error": "no way"}
    assert [event.uncertainty for _, event in events if isinstance(event, Finish)] == [null] * 2


@pytest.mark.parametrize("family", ["gemma3", "qwen3_vl", "qwen3_5"])
def test_scoring_a_row_in_mid_generation(family):
    model, answers = tiny.build(family), []
    recorder = Recorder(model, examine(model), CaptureSpec((1,) if family == "qwen3_5" else (1, 2)))

    def after_step():
        if (step := len(recorder.steps)) in (1, 3, 5):
            answers.extend(score_trace(trace_steps(recorder, step, [step // 2]), CONFIG))

    recorder.after_step = after_step
    with recorder.attached(), torch.no_grad():
        model.generate(**tiny.batch(family, (1, 2, 1)), max_new_tokens=5, min_new_tokens=5)
    assert_defined(answers, family, (1, 2, 1))
