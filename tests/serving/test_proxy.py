import json
import threading

import openai
import pytest

import uqkernels as uq
from tests.serving.servers import photo, question, serve, stand_in, transformers_serve, wait_until

SCORES = ("vauq", "entropy", "image_information")


def ask(server, model, stream, **options):
    """The text, the finish reason and the score."""
    reply = server.client().chat.completions.create(
        model=model, messages=question(photo()), max_tokens=6, stream=stream, **options
    )
    choices = [chunk.choices[0] for chunk in reply if chunk.choices] if stream else reply.choices
    messages = [choice.delta if stream else choice.message for choice in choices]
    assert not any(hasattr(message, "uncertainty") for message in messages[:-1])
    text = "".join(message.content or "" for message in messages)
    return text, choices[-1].finish_reason, getattr(messages[-1], "uncertainty", None)


def score(loaded, text, ended):
    ids = loaded.answer_ids("What?", text)[: None if ended else -1]
    (answer,) = uq.score(loaded.model, loaded.prompts([[photo()]], ["What?"]), [ids])
    return pytest.approx({name: getattr(answer, name) for name in SCORES}, abs=1e-4)


def test_behind_transformers_serve(folder, loaded):
    with transformers_serve(folder) as upstream, serve(folder, "--upstream", upstream.url) as proxy:
        for stream in (False, True):
            text, reason, found = ask(proxy, folder, stream)
            assert (text, reason, None) == ask(upstream, folder, stream)
            assert found == score(loaded, text, ended=reason == "stop")


@pytest.fixture(scope="module")
def scripted(folder):
    """A proxy, and the place for what its upstream answers next."""
    script = {}
    with (
        stand_in(lambda path, body: script["respond"](json.loads(body))) as host,
        serve(folder, "--upstream", f"http://{host}/v1", "--upstream-timeout", 8) as proxy,
    ):
        yield proxy, script


def completion(request, prompt_tokens=38, finish_reason="stop", **message):
    message, usage = {"role": "assistant", "content": "A cat", **message}, {"prompt_tokens": prompt_tokens}
    assert "uncertainty" not in request
    if not request.get("stream"):
        body = json.dumps(
            {"choices": [{"index": 0, "message": message, "finish_reason": finish_reason}], "usage": usage}
        )
        return 200, {"content-type": "application/json"}, body.encode()
    chunks = [
        {"choices": [{"index": 0, "delta": message, "finish_reason": finish_reason}]},
        {"choices": [], "usage": usage},
    ]
    return 200, {}, "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks).encode() + b"data: [DONE]\n\n"


@pytest.mark.parametrize("stream", [False, True])
def test_prefill_runs_while_the_upstream_generates(scripted, loaded, stream):
    proxy, script = scripted
    before = proxy.metric("uqkernels_phase_seconds_count", phase="prefill")

    def respond(request):
        wait_until(lambda: proxy.metric("uqkernels_phase_seconds_count", phase="prefill") > before)
        return completion(request)

    script["respond"] = respond
    assert ask(proxy, "any", stream, extra_body={"uncertainty": True}) == (
        "A cat",
        "stop",
        score(loaded, "A cat", True),
    )


@pytest.mark.parametrize("stream", [False, True])
def test_claims_index_the_upstreams_content(scripted, stream):
    proxy, script = scripted
    script["respond"] = lambda request: completion(request, content="\n\nA cat sees 2 owls by a sign.")
    text, _, found = ask(proxy, "any", stream, extra_body={"uncertainty": {"claims": True}})
    assert [text[own["start"] : own["stop"]] for own in found["claims"]] == ["cat", "2", "owls", "sign"]
    assert found["doubt"] == max(own["doubt"] for own in found["claims"])


@pytest.mark.parametrize("stream", [False, True])
def test_what_cannot_be_trusted_is_said(scripted, stream):
    proxy, script = scripted
    script["respond"] = lambda request: completion(request, prompt_tokens=999)
    assert "counted 999 prompt tokens and we counted 38" in ask(proxy, "any", stream)[2]["warning"]
    script["respond"] = lambda request: completion(request, reasoning_content="Hm")
    text, _, found = ask(proxy, "any", stream)
    assert (text, found["vauq"], "reasoning_content" in found["error"]) == ("A cat", None, True)
    script["respond"] = completion
    assert "chat_template changes" in ask(proxy, "any", stream, extra_body={"chat_template": "a"})[2]["error"]


@pytest.mark.parametrize("stream", [False, True])
def test_upstream_errors_keep_their_meaning(scripted, stream):
    proxy, script = scripted
    script["respond"] = lambda _: (429, {"Retry-After": "7"}, b'{"error": {"message": "slow down"}}')
    with pytest.raises(openai.RateLimitError, match="slow down") as refusal:
        ask(proxy, "any", stream)
    assert refusal.value.response.headers["retry-after"] == "7"
    script["respond"] = lambda _: (200, {}, b"<html>")
    with pytest.raises(openai.APIError, match="upstream's"):
        ask(proxy, "any", stream)


def test_upstream_time_out(scripted):
    proxy, script = scripted
    over = threading.Event()
    script["respond"] = lambda request: over.wait(60) and completion(request)
    with pytest.raises(openai.APIStatusError, match="timed out") as refusal:
        ask(proxy, "any", False)
    over.set()
    assert refusal.value.status_code == 504
