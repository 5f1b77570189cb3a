import base64
import json
import threading

import openai
import pytest
import torch
from PIL import Image

import uqkernels as uq
from tests.hf.test_chat import THINKING, TOKENS
from tests.serving.servers import (
    data_url,
    in_process,
    photo,
    question,
    serve,
    stand_in,
    transformers_serve,
    wait_until,
    without_claims,
)
from tests.support import tiny
from tests.support.pictures import document
from uqkernels.files.images import read_image, read_pages
from uqkernels.hf.models.loading import load
from uqkernels.serving import resizing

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
    found = getattr(messages[-1], "uncertainty", None)
    return text, choices[-1].finish_reason, found if "claims" in str(options) else without_claims(found)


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
        stand_in(lambda path, body: script["respond"](json.loads(body or "{}"))) as host,
        in_process(load(folder), upstream=f"http://{host}/v1", limits={"upstream_timeout": 8}) as proxy,
    ):
        yield proxy, script


def completion(request, prompt_tokens=38, finish_reason="stop", choice=(), **message):
    """The upstream's reply to `request`. `choice` has the fields that it puts beside the message."""
    choice = {"index": 0, "finish_reason": finish_reason, **dict(choice)}
    message, usage = {"role": "assistant", "content": "A cat", **message}, {"prompt_tokens": prompt_tokens}
    assert "uncertainty" not in request
    if not request.get("stream"):
        body = json.dumps({"choices": [{**choice, "message": message}], "usage": usage})
        return 200, {"content-type": "application/json"}, body.encode()
    return events({"choices": [{**choice, "delta": message}]}, {"choices": [], "usage": usage})


def events(*chunks):
    return 200, {}, "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks).encode() + b"data: [DONE]\n\n"


def heard_by(script, **reply):
    """Makes the upstream answer, and returns the list that its requests go in."""
    requests = []
    script["respond"] = lambda request: requests.append(request) or completion(request, **reply)
    return requests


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
    # These tokens are not the model's first choices, but the upstream's sampling makes them nobody else's.
    assert not any("given" in own["signals"] for own in found["claims"])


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


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("ending", "ended"),
    [
        ({"stop_reason": None}, True),
        ({"matched_stop": tiny.END}, True),
        ({"stop_reason": "never"}, False),
        ({"matched_stop": "never"}, False),
        ({}, False),
    ],
)
def test_the_upstream_says_whether_a_stop_string_fired(scripted, loaded, stream, ending, ended):
    proxy, script = scripted
    heard_by(script, choice=ending)
    assert (
        ask(proxy, "any", stream, stop="never")[2] == score(loaded, "A cat", ended) != score(loaded, "A cat", not ended)
    )


@pytest.mark.parametrize("asked", [False, True])
def test_streamed_token_ids_are_passed_on_and_scored(scripted, loaded, asked):
    proxy, script = scripted
    steps = [({"content": "x"}, [11], None), ({}, [12], None), ({"content": "y"}, [13], "length")]
    choices = [{"index": 0, "delta": delta, "token_ids": ids, "finish_reason": end} for delta, ids, end in steps]
    script["respond"] = lambda request: request["return_token_ids"] and events(*({"choices": [x]} for x in choices))
    got = [chunk.choices[0] for chunk in proxy.chat(stream=True, extra_body={"return_token_ids": asked})]
    assert [x.token_ids for x in got if getattr(x, "token_ids", None)] == ([[11], [12], [13]] if asked else [])
    (answer,) = uq.score(loaded.model, loaded.prompts([[photo()]], ["What?"]), [[11, 12, 13]])
    assert got[-1].delta.uncertainty["vauq"] == pytest.approx(answer.vauq, abs=1e-4)


CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
TOOL_TURNS = [{"role": "assistant", "tool_calls": [CALL]}, {"role": "tool", "tool_call_id": "1", "content": "7"}]


@pytest.mark.parametrize(
    ("given", "scored"),
    [
        (
            {"messages": [*question(photo()), *TOOL_TURNS], "tools": [{"type": "function", "function": {"name": "f"}}]},
            True,
        ),
        ({"messages": [*question(), {"role": "assistant", "content": "A", "reasoning": "Hm"}, *question()]}, True),
        ({"stream": True, "stream_options": {"include_usage": True, "continuous_usage_stats": True}}, True),
        ({"stop": list("vwxyz"), "temperature": 3, "max_tokens": 10**6, "an_engines_own": [1]}, True),
        ({"add_generation_prompt": True, "chat_template_kwargs": {"unread": 1}}, True),
        ({"messages": [*question(), {"role": "assistant", "content": "A"}], "continue_final_message": True}, False),
    ],
)
def test_requests_are_passed_on_as_they_came(scripted, given, scored):
    proxy, script = scripted
    requests = heard_by(script)
    reply = proxy.chat(stream=given.get("stream", False), extra_body=given)
    message = list(reply)[-2].choices[0].delta if given.get("stream") else reply.choices[0].message
    assert {name: requests[0][name] for name in given} == given
    assert (message.uncertainty["vauq"] is not None) == scored, message.uncertainty


def test_template_arguments_shape_our_prompt_too(tmp_path):
    thinking = load(tiny.save_llava(tmp_path, THINKING, **TOKENS))
    quiet = thinking.with_template_args(arguments := {"enable_thinking": False})
    length = quiet.prompts([[photo()]], ["What?"]).input_ids.shape[1]
    with (
        stand_in(lambda path, body: completion(json.loads(body), length)) as host,
        in_process(thinking, upstream=f"http://{host}") as proxy,
    ):
        found = ask(proxy, "any", False, extra_body={"chat_template_kwargs": arguments})[2]
    assert found == score(quiet, "A cat", True)


def upstream_that(resizes, loaded, requests):
    """It runs the model on what `resizes` makes of the request's image, for the log-probabilities of one answer."""

    def respond(request):
        requests.append(request)
        image, text = request["messages"][0]["content"]
        image = resizes(read_image(base64.b64decode(image["image_url"]["url"].partition(",")[2])))
        inputs, ids = loaded.prompts([[image]], [text["text"]]), loaded.answer_ids(text["text"], "A cat")
        with torch.no_grad():
            whole = torch.cat([inputs.input_ids, torch.tensor([ids])], 1)
            logits = loaded.model(input_ids=whole, pixel_values=inputs.pixel_values).logits[0, -len(ids) - 1 : -1]
        values = logits.float().log_softmax(-1)[range(len(ids)), ids].tolist()
        entries = [{"token": "", "logprob": x, "top_logprobs": []} for x in values]
        return completion(request, inputs.input_ids.shape[1], choice={"logprobs": {"content": entries}})

    return respond


@pytest.mark.parametrize("stream", [False, True])
def test_log_probabilities_show_another_resizing(scripted, loaded, stream):
    (proxy, script), requests = scripted, []
    script["respond"] = upstream_that(lambda image: image, loaded, requests)
    assert "warning" not in ask(proxy, "any", stream)[2] and [x["logprobs"] for x in requests] == [True]
    script["respond"] = upstream_that(lambda image: image.resize((16, 16)), loaded, requests)
    assert "resized the image differently" in ask(proxy, "any", stream)[2]["warning"]
    assert proxy.chat().choices[0].logprobs.content == [] and proxy.chat(logprobs=True).choices[0].logprobs.content


@pytest.mark.parametrize("alike", [True, False])
@pytest.mark.parametrize(("dtype", "temperature"), [("bfloat16", 0), ("float16", 0), ("float32", 0.5)])
def test_a_test_picture_shows_it_where_the_answer_cannot(folder, dtype, temperature, alike):
    def resizes(image):  # with no filter, which changes next to nothing in a smooth photo
        return image if alike else image.resize((32 * image.width // image.height, 32), Image.Resampling.NEAREST)

    requests = []
    respond = upstream_that(resizes, load(folder, dtype=dtype, attention="eager", fuse=False), requests)
    with (
        stand_in(lambda path, body: respond(json.loads(body))) as host,
        in_process(load(folder, dtype=dtype), upstream=f"http://{host}") as proxy,
    ):
        for _ in range(2):
            found = proxy.chat(question(photo(side=32)), temperature=temperature).choices[0].message.uncertainty
            assert found.get("warning") == (None if alike else resizing.WARNING)
    assert len(requests) == 3


def test_an_upstream_that_refuses_what_we_add_is_asked_without_it(loaded):
    requests = []

    def respond(path, body):
        requests.append(request := json.loads(body))
        return (422, {}, b"{}") if "return_token_ids" in request else completion(request)

    with stand_in(respond) as host, in_process(loaded, upstream=f"http://{host}") as proxy:
        first, second = (ask(proxy, "any", False)[2] for _ in range(2))
    assert first == second == score(loaded, "A cat", True)
    assert ["return_token_ids" in request for request in requests] == [True, False, False]


def test_the_upstream_gets_a_document_as_the_images_that_we_score(scripted):
    proxy, script = scripted
    requests, pdf = heard_by(script), document("PDF", ["red", "blue"])
    messages = question(photo(), data_url(pdf))
    proxy.chat(messages)
    untouched, *pages, _ = requests[0]["messages"][0]["content"]
    assert untouched == messages[0]["content"][0]
    assert [read_image(base64.b64decode(x["image_url"]["url"].partition(",")[2])) for x in pages] == read_pages(pdf)


def test_one_of_the_upstreams_models(scripted):
    proxy, script = scripted
    script["respond"] = lambda _: (200, {}, b'{"data": [{"id": "a"}, {"id": "org/b", "created": 7}]}')
    assert proxy.client().models.retrieve("org/b").created == 7
    with pytest.raises(openai.NotFoundError):
        proxy.client().models.retrieve("c")
