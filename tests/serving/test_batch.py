"""What happens inside one batch, where a test can choose its members."""

import pytest
import torch

import uqkernels as uq
from tests import tiny
from tests.serving.servers import photo
from tests.vauq.checks import CONFIG, assert_defined
from uqkernels.hf.models.anatomy import examine
from uqkernels.hf.models.loading import Turn, load
from uqkernels.hf.observe.capture_spec import CaptureSpec
from uqkernels.hf.observe.recorder import Recorder
from uqkernels.hf.observe.tracing import trace_steps
from uqkernels.serving import batch
from uqkernels.serving.decoding import Choice, Sampling
from uqkernels.serving.intake import Conversation
from uqkernels.serving.metrics import Metrics
from uqkernels.serving.protocol import Wanted
from uqkernels.serving.scoring import Scoring
from uqkernels.serving.settings import Settings
from uqkernels.serving.worker import Generation
from uqkernels.vauq.scoring import score_trace

pytestmark = pytest.mark.smoke


def run(loaded, lengths, texts=("A?", "Bb?")):
    """Every event that a batch sends, with the number of its request."""
    events, jobs, metrics = [], [], Metrics()
    for number, (length, text) in enumerate(zip(lengths, texts, strict=False)):
        turns = [Turn("user", [photo(number), text])]
        mailbox = type("Mailbox", (), {"send": staticmethod(lambda event, n=number: events.append((n, event)))})
        choice = Choice(0, Sampling(length, temperature=1.0), seed=number)
        jobs.append(Generation(Conversation(turns, loaded.encode([turns])), [choice], Wanted(), mailbox=mailbox))
    batch.Batcher(loaded, Scoring(loaded, Settings({}), metrics), metrics)(jobs)
    return events


def text_of(events, number):
    return "".join(event.text for own, event in events if own == number and isinstance(event, batch.Delta))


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
    (ours,), (alone,) = ([e for n, e in x if n == 0 and isinstance(e, batch.Finish)] for x in (events, healthy))
    assert ours.uncertainty == pytest.approx(alone.uncertainty, abs=1e-4)
    assert [type(event) for number, event in events if number == 1] == [batch.Delta] * 3 + [RuntimeError]


@pytest.mark.parametrize(
    "broken", ["uqkernels.hf.observe.trace.Trace.replay", "uqkernels.hf.observe.recorder.read_prompt"]
)
def test_the_answer_arrives_when_scoring_fails(loaded, monkeypatch, broken):
    healthy = run(loaded, (4, 4))

    def fail(*args, **kwargs):
        raise uq.UnsupportedError("no way")

    monkeypatch.setattr(broken, fail)
    events = run(loaded, (4, 4))
    assert [text_of(events, n) for n in (0, 1)] == [text_of(healthy, n) for n in (0, 1)]
    null = {"vauq": None, "entropy": None, "image_information": None, "error": "no way"}
    assert [event.uncertainty for _, event in events if isinstance(event, batch.Finish)] == [null] * 2


@pytest.mark.parametrize("family", ["gemma3", "qwen3_vl", "qwen3_5"])
def test_scoring_a_row_in_mid_generation(family):
    model, answers = tiny.build(family), []
    recorder = Recorder(model, examine(model), CaptureSpec((1,) if family == "qwen3_5" else (1, 2)))

    def after_step():
        if (step := len(recorder.tokens)) in (1, 3, 5):
            answers.extend(score_trace(trace_steps(recorder, step, [step // 2]), CONFIG))

    recorder.after_step = after_step
    with recorder.attached(), torch.no_grad():
        model.generate(**tiny.batch(family, (1, 2, 1)), max_new_tokens=5, min_new_tokens=5)
    assert_defined(answers, family, (1, 2, 1))
