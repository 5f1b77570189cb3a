"""What a gateway or a monitor in front of the server relies on."""

import json

import httpx
import pytest

from tests.serving.servers import data_url, in_process, photo, png, question
from tests.serving.test_structured import TOOLS
from uqkernels.hf.models.loading import load
from uqkernels.serving.protocol import RelayedRequest, parse
from uqkernels.serving.settings import Limits


def post(server, headers=None, **options):
    body = {"messages": question(), "max_tokens": 2, **options}
    return httpx.post(f"{server.url}/v1/chat/completions", json=body, headers=headers, timeout=120)


def allowing(name, mode="required"):
    tools = [{"type": "function", "function": {"name": name}}]
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}}


def test_labels_change_nothing(served):
    labelled = post(served, store=True, service_tier="priority", prompt_cache_options={"ttl": "1h"}).json()
    assert labelled["choices"][0]["message"]["content"] == post(served).json()["choices"][0]["message"]["content"]


@pytest.mark.parametrize("name", ["Home", "Car"])
def test_only_an_allowed_tool_is_called(served, name):
    (choice,) = served.chat(tools=TOOLS, tool_choice=allowing(name), max_tokens=99).choices
    assert choice.message.tool_calls[0].function.name == name and choice.message.uncertainty["fields"]


@pytest.mark.parametrize(
    ("options", "param", "cause"),
    [
        ({"tools": TOOLS, "tool_choice": allowing("Boat")}, "tool_choice", "not among the tools"),
        ({"tools": TOOLS, "tool_choice": allowing("Car", "any")}, "tool_choice.allowed_tools.mode", "'required'"),
        ({"tool_choice": allowing("Car")}, "tools", "required"),
        ({"tool_choice": {"type": "function"}}, "tool_choice.function", "required"),
        ({"tool_choice": "any"}, "tool_choice", "'required'"),
        ({"response_format": "json"}, "response_format", "an object"),
        ({"messages": ["Hi"]}, "messages.0", "an object"),
        ({"uncertainty": {"methods": [1]}}, "uncertainty.methods.0", "string"),
        ({"uncertainty": {"Claims": True}}, "uncertainty.Claims", "not supported"),
    ],
)
def test_an_error_names_the_parameter_and_no_type_of_ours(served, options, param, cause):
    error = post(served, **options).json()["error"]
    assert error["param"] == param and error["message"].endswith(cause)


@pytest.mark.parametrize("options", [{}, {"stream": True}, {"model": "other"}])
def test_the_request_id_is_echoed_or_made(served, options):
    assert post(served, {"X-Request-Id": "a-1"}, **options).headers["x-request-id"] == "a-1"
    made = {post(served, given, **options).headers["x-request-id"] for given in (None, {"x-request-id": "a" * 999})}
    assert [len(own) for own in made] == [32, 32]


def test_served_names_and_the_metrics_of_doubt(folder):
    with in_process(load(folder, device="cpu"), names=("prod", "v2")) as server:
        assert [model.id for model in server.client().models.list()] == ["prod", "v2"]
        assert server.chat(model="v2", extra_body={"uncertainty": False}).model == "prod"
        assert post(server, model="tiny").status_code == 404
        bodies = [{"text": x, "image": data_url(png(photo()))} for x in ("A cat and a dog.", "Two cups.", "Hm.")]
        scores = [server.client().post("/check", body=body, cast_to=object)["uncertainty"] for body in bodies]
        claims = [claim for score in scores for claim in score["claims"]]
        assert server.metric("uqkernels_doubt_count") == 3
        assert server.metric("uqkernels_doubt_sum") == pytest.approx(sum(score["doubt"] for score in scores))
        flagged = sum(any(claim["doubtful"] for claim in score["claims"]) for score in scores)
        assert server.metric("uqkernels_flagged_answers_total") == flagged
        assert server.metric("uqkernels_claims_total", kind="object") == 3
        assert server.metric("uqkernels_claims_total", doubtful="true") == sum(x["doubtful"] for x in claims)


def test_a_proxy_passes_on_allowed_tools_that_are_not_functions():
    tools = [{"type": "custom", "custom": {"name": "a"}}]
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": tools}}
    body = {"messages": question(), "tools": tools, "tool_choice": choice}
    assert parse(RelayedRequest, json.dumps(body).encode(), Limits()).body == body
