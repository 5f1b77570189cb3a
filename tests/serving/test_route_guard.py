"""The middleware for vLLM's server, around a stand-in, so that it needs no vLLM."""

import json

import pytest
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.testclient import TestClient

from uqkernels.vllm.server.middleware import RouteGuard


async def echo(scope, receive, send):
    """A chat completion that holds the path and the body of its request."""
    message = {"content": json.dumps([scope["path"], await Request(scope, receive).json()]), "uncertainty": {"vauq": 1}}
    await JSONResponse({"choices": [{"message": message, "finish_reason": "stop"}]})(scope, receive, send)


post = TestClient(RouteGuard(echo)).post


def test_a_responses_request_goes_to_the_chat_route():
    response = post("/v1/responses", json={"input": "Hi", "seed": 1}).json()
    chat = {"seed": 1, "messages": [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]}
    assert json.loads(response["output"][0]["content"][0]["text"]) == ["/v1/chat/completions", chat]
    assert response["uncertainty"] == {"vauq": 1}


@pytest.mark.parametrize("path", ["/v1/completions", "/invocations", "/v1/systemone"])
def test_a_route_with_no_score_says_so(path):
    assert post(path, json={"prompt": "A"}).headers["x-uncertainty"] == "unscored"
    assert post(path, json={"prompt": "A", "uncertainty": {"abstain": True}}).json()["error"]["param"] == "uncertainty"


def test_an_invocation_with_messages_is_a_chat():
    reply = post("/invocations", json={"messages": [], "uncertainty": True})
    assert reply.is_success and "x-uncertainty" not in reply.headers


@pytest.mark.parametrize("choice", ["NaN", '{"type": "allowed_tools", "tools": [' * 400 + "]}" * 400], ids=len)
def test_what_our_own_server_does_not_take_for_json_is_refused(choice):
    reply = post("/v1/responses", content=f'{{"input": "Hi", "tool_choice": {choice}}}')
    assert reply.status_code == 400 and "not JSON" in reply.json()["error"]["message"]


def test_an_error_names_the_parameter_as_the_responses_api_does():
    tools = [{"type": "function", "name": "f"}]
    body = {"input": "Hi", "tools": tools, "tool_choice": {"type": "allowed_tools", "mode": "any", "tools": tools}}
    assert post("/v1/responses", json=body).json()["error"]["param"] == "tool_choice.mode"
