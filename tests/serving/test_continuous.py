"""Requests that join a running batch, leave it, and reuse each other's keys."""

import pytest

from tests.serving.servers import in_process, photo, question
from tests.serving.test_batch import answerer, jobs_for, scores_of, text_of
from uqkernels.hf.models.loading import load
from uqkernels.serving.answering import Delta, Finish
from uqkernels.serving.settings import Limits

pytestmark = pytest.mark.smoke


def drain(running):
    while running.busy:
        running.step()


def test_a_short_request_is_answered_during_a_long_one(loaded):
    alone, jobs = jobs_for(loaded, (12, 2))
    for job in jobs:
        (own := answerer(loaded)).start([job])
        drain(own)
    (events, (long, short)), running = jobs_for(loaded, (12, 2)), answerer(loaded)
    running.start([long])
    running.step()
    assert running.takes([short]) == 1
    running.start([short])
    assert (events[-1][0], type(events[-1][1])) == (1, Delta), "its first token needs no step"
    running.step()
    running.step()
    assert [number for number, event in events if isinstance(event, Finish)] == [1]
    drain(running)
    assert [text_of(events, n) for n in (0, 1)] == [text_of(alone, n) for n in (0, 1)]
    assert scores_of(events) == {n: pytest.approx(own, abs=1e-4) for n, own in scores_of(alone).items()}


def test_a_cancelled_request_frees_its_place_at_the_next_step(loaded):
    (events, jobs), running = (
        jobs_for(loaded, (50, 50, 2)),
        answerer(loaded, limits=Limits(max_batch=2, prompt_cache=0)),
    )
    for job in jobs[:2]:
        running.start([job])
    assert running.takes(jobs[2:]) == 0
    cache, jobs[0].cancelled = running._memory.cache, True
    free = cache.free
    running.step()
    assert running.takes(jobs[2:]) == 1 and cache.free == free + jobs[0].conversation.length + 50
    jobs[1].cancelled = True
    running.step()
    assert not running.busy and cache.free == cache.capacity and not scores_of(events)


def test_what_is_kept_is_bounded(loaded):
    running = answerer(loaded, limits=Limits(prompt_cache=100))
    for job in jobs_for(loaded, (3, 3, 3, 3))[1]:
        running.start([job])
        drain(running)
        cache = running._memory.cache
        assert 0 < cache.capacity - cache.free <= 100


def test_later_turns_compute_only_their_new_tokens_and_score_the_same(folder, served):
    options = {"max_tokens": 4, "logit_bias": {"5": 9, "6": 9}, "extra_body": {"uncertainty": {"claims": True}}}
    with in_process(load(folder, device="cpu"), limits={"prompt_cache": 0}) as forgetful:
        messages, before = question(photo(77), text="First?"), 0
        for turn in range(5):
            reply, fresh = (server.chat(messages, **options) for server in (served, forgetful))
            assert before <= reply.usage.prompt_tokens_details.cached_tokens <= before + 4
            assert fresh.usage.prompt_tokens_details.cached_tokens == 0
            ours, theirs = (own.choices[0].message for own in (reply, fresh))
            assert ours.content == theirs.content
            for name in ("vauq", "entropy", "doubt"):
                assert ours.uncertainty[name] == pytest.approx(theirs.uncertainty[name], abs=1e-4)
            before = reply.usage.prompt_tokens
            messages += [{"role": "assistant", "content": ours.content}, {"role": "user", "content": f"And {turn}?"}]
    other_question, other_photo = (served.chat(question(photo(n), text="Second?")) for n in (77, 78))
    assert other_question.usage.prompt_tokens_details.cached_tokens == len("user: ") + 16
    assert other_photo.usage.prompt_tokens_details.cached_tokens == 0
