"""The options and reply objects that every engine shares."""

import pytest

from tests.test_imports import reached
from uqkernels.serving.abstaining import with_score
from uqkernels.serving.options import ScoreOptions, read_options
from uqkernels.serving.parameters import ParameterError
from uqkernels.serving.policy import Policy
from uqkernels.serving.uncertainty import failed


@pytest.mark.parametrize("module", ["abstaining", "options", "policy", "uncertainty"])
def test_they_need_no_web_framework_and_no_batching(module):
    needed = reached(f"uqkernels.serving.{module}").keys()
    assert not {"fastapi", "starlette", "prometheus_client", "uqkernels.serving.worker"} & needed


def test_reading_the_options():
    assert [read_options(x) for x in (None, True, False, {"claims": None})] == [
        ScoreOptions(),
        ScoreOptions(),
        None,
        ScoreOptions(),
    ]
    for given, param in (({"claims": 1}, "uncertainty.claims"), ({"x": True}, "uncertainty.x"), ("yes", "uncertainty")):
        with pytest.raises(ParameterError) as refusal:
            read_options(given)
        assert refusal.value.param == param


def test_json_gets_fields_unless_they_are_turned_off():
    bodies = ({}, {"response_format": {"type": "json_object"}}, {"tool_choice": "required"}, {"tool_choice": "auto"})
    assert [Policy().resolve(ScoreOptions(), body).fields for body in bodies] == [False, True, True, False]
    assert not Policy().resolve(ScoreOptions(fields=False), bodies[1]).fields


def test_a_withheld_choice_gives_nothing_away():
    message = {"role": "assistant", "content": "7", "tool_calls": [{"function": {"arguments": "7"}}], "reasoning": "7"}
    choice = {"index": 1, "message": message, "finish_reason": "tool_calls", "logprobs": [7], "token_ids": [7]}
    held = with_score(choice, failed("no way", ScoreOptions(abstain=True)))
    assert "7" not in repr(held) and (held["index"], held["finish_reason"]) == (1, "stop")
    assert "could not be scored" in held["message"]["refusal"]
