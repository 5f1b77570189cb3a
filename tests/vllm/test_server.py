"""`uqkernels serve --engine vllm` on the real SmolVLM-256M, through the `openai` client."""

import json
from pathlib import Path

import httpx
import openai
import pytest
from PIL import Image

import uqkernels as uq
from tests.vllm import engines, servers
from uqkernels.scoring.foreign import Checker

pytestmark = pytest.mark.real_model
MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
PHOTO = Image.open(Path(__file__).parents[2] / "examples/photos/astronaut.png").convert("RGB")
PARTS = [PHOTO, "Describe this image briefly."]
SCHEMA = {
    "type": "object", "required": ["colour", "people"], "additionalProperties": False,
    "properties": {"colour": {"enum": ["orange", "blue"]}, "people": {"type": "integer", "minimum": 0, "maximum": 9}},
}  # fmt: skip


@pytest.fixture(scope="module")
def server():
    options = ["--enforce-eager", "--max-model-len", "512", "--max-num-batched-tokens", "70", "--max-num-seqs", "8"]
    options += ["--methods", "perplexity", "--limit-mm-per-prompt", '{"image": 1}', "--api-key", "none"]
    options += ["--enable-auto-tool-choice", "--tool-call-parser", "hermes"]
    options += ["--structured-outputs-config", '{"backend": "xgrammar", "disable_any_whitespace": true}']
    with servers.serving(servers.OURS, MODEL, *options) as running:
        yield running


def ask(server, uncertainty, parts=PARTS, **options):
    return server.client.chat.completions.create(
        model=MODEL, messages=engines.messages(parts), **{"max_tokens": 12, "temperature": 0, **options},
        extra_body={"uncertainty": uncertainty, "return_token_ids": True},
    )  # fmt: skip


def assert_scored(found, parts=PARTS, **options):
    wanted = engines.expected(MODEL, parts, found["token_ids"], uq.VAUQConfig(replay="cached"), **options)
    for name in ("vauq", "entropy", "image_information", *engines.PER_TOKEN):
        assert found[name] == pytest.approx(getattr(wanted, name), abs=1e-4), name
    return wanted


def test_a_reply_has_the_score_and_the_claims_of_transformers(server):
    (choice,) = ask(server, {"tokens": True, "claims": True, "methods": True, "view": True}, max_tokens=24).choices
    found = choice.message.uncertainty
    wanted = assert_scored(found, claims=True)
    assert found["token_ids"] == choice.token_ids
    assert "".join(found["token_text"]).strip() == choice.message.content.strip()
    assert [own["text"] for own in found["claims"]] == [own.text for own in wanted.claims] != []
    for own, theirs in zip(found["claims"], wanted.claims, strict=True):
        assert choice.message.content[own["start"] : own["stop"]] == own["text"]
        assert own["signals"] == pytest.approx({name: theirs.signals[name] for name in own["signals"]}, abs=1e-3)
        assert {"image_information", "attention"} <= own["signals"].keys()
    assert found["methods"]["perplexity"] > 0 and "data:image" in found["view"]


def test_a_stream_sends_its_tokens_and_then_the_score(server):
    *tokens, last = (chunk.choices[0] for chunk in ask(server, {"tokens": True}, stream=True))
    assert last.finish_reason == "length" and not last.delta.content
    assert not any(hasattr(own.delta, "uncertainty") for own in tokens)
    assert last.delta.uncertainty["token_ids"] == servers.token_ids(tokens)
    assert_scored(last.delta.uncertainty)


@pytest.mark.parametrize("stream", [False, True])
def test_each_of_n_choices_has_its_own_score(server, stream):
    reply = ask(server, {"tokens": True}, n=2, temperature=1.5, max_tokens=4, stream=stream)
    choices = [chunk.choices[0] for chunk in reply] if stream else reply.choices
    for index in range(2):
        own = [choice for choice in choices if choice.index == index]
        found = (own[-1].delta if stream else own[-1].message).uncertainty
        assert found["token_ids"] == servers.token_ids(own)
        assert_scored(found)


def test_a_stop_string_ends_the_answer_where_vllm_would(server):
    words = ask(server, False).choices[0].message.content.split()
    scored, plain = (ask(server, own, stop=[words[4]]).choices[0] for own in ({"tokens": True}, False))
    assert not hasattr(plain.message, "uncertainty")
    for name in ("finish_reason", "stop_reason", "token_ids"):
        assert getattr(scored, name) == getattr(plain, name)
    assert scored.message.content == plain.message.content and plain.stop_reason == words[4]
    assert_scored(scored.message.uncertainty)


def test_json_has_a_doubt_for_each_field(server):
    form = {"type": "json_schema", "json_schema": {"name": "suit", "schema": SCHEMA}}
    parts = [PHOTO, "What colour is the suit, and how many people are there? Answer in JSON."]
    message = ask(server, {"tokens": True}, parts, response_format=form, max_tokens=30).choices[0].message
    assert message.uncertainty["fields"].keys() == json.loads(message.content).keys() == {"colour", "people"}
    assert_scored(message.uncertainty, parts)
    cut_off = ask(server, {"claims": True}, parts, response_format=form, max_tokens=3).choices[0].message
    assert cut_off.uncertainty["doubt"] == 1


@pytest.mark.parametrize("stream", [False, True])
def test_a_forced_call_has_a_doubt_for_each_argument(server, stream):
    tool = {"type": "function", "function": {"name": "note", "parameters": SCHEMA, "strict": True}}
    options = {"tools": [tool], "tool_choice": {"type": "function", "function": {"name": "note"}}, "stream": stream}
    reply = ask(server, {"claims": True, "tokens": True}, max_tokens=70, **options)
    messages = [chunk.choices[0].delta for chunk in reply] if stream else [reply.choices[0].message]
    arguments = "".join(call.function.arguments or "" for own in messages for call in own.tool_calls or ())
    found = messages[-1].uncertainty
    assert found["fields"].keys() == json.loads(arguments).keys() == {"colour", "people"}
    places = {own["name"]: arguments[own["start"] : own["stop"]] for own in found["claims"]}
    assert places == {name: str(value) for name, value in json.loads(arguments).items()}
    assert found["doubt"] == max(own["doubt"] for own in found["fields"].values()) < 1
    assert_scored(found)


def test_the_score_route_scores_a_given_answer(server):
    body = {"model": MODEL, "messages": engines.messages(PARTS), "answer": "A cat.", "uncertainty": {"tokens": True}}
    found = server.client.post("/score", body=body, cast_to=object)["uncertainty"]
    assert "".join(found["token_text"]).strip() == "A cat." and found["token_ids"][-1] == 49279  # <end_of_utterance>
    assert_scored(found)
    assert httpx.post(f"{server.url}/v1/score", json=body).status_code == 401
    with pytest.raises(openai.BadRequestError, match="empty"):
        server.client.post("/score", body={**body, "answer": " "}, cast_to=object)


def test_the_check_route_finds_what_transformers_finds(server):
    text = "A woman in a blue suit holds a dog."
    reply = server.client.post("/check", body={"image": engines.data_url(PHOTO), "text": text}, cast_to=object)
    (wanted,) = Checker(engines.loaded(MODEL)).check([PHOTO], [text])[1]
    found = reply["uncertainty"]["claims"]
    assert reply["object"] == "check" and reply["uncertainty"]["cleaned"] == wanted.cleaned != text
    assert [own["text"] for own in found] == [own.text for own in wanted.claims]
    assert [own["doubt"] for own in found] == pytest.approx([own.doubt for own in wanted.claims], abs=1e-3)


@pytest.mark.parametrize(
    ("wanted", "param"),
    [({"abstain": True}, "uncertainty.abstain"), ({"claim": True}, "uncertainty.claim"), ("yes", "uncertainty")],
)
def test_a_bad_option_is_refused_by_name(server, wanted, param):
    with pytest.raises(openai.BadRequestError) as refused:
        ask(server, wanted)
    assert refused.value.param == param


@pytest.mark.parametrize("forged", ["text", 7, [1, 2]])
def test_a_client_cannot_order_from_the_scheduler(server, forged):
    extra = {"vllm_xargs": {"uqkernels": forged}}
    reply = server.client.completions.create(model=MODEL, prompt="Hello", max_tokens=2, extra_body=extra)
    assert reply.usage.completion_tokens == 2 and server.healthy()


@pytest.mark.parametrize("stream", [False, True])
def test_the_responses_route_is_scored(server, stream):
    content = [{"type": "input_image", "image_url": engines.data_url(PHOTO)}, {"type": "input_text", "text": PARTS[1]}]
    options = {"model": MODEL, "input": [{"role": "user", "content": content}], "temperature": 0, "stream": stream}
    options |= {"max_output_tokens": 12, "extra_body": {"uncertainty": {"tokens": True}}}
    before = server.metric("uqkernels_doubt_count")
    raw = server.client.responses.with_raw_response.create(**options, extra_headers={"x-request-id": "a-1"})
    response = list(raw.parse())[-1].response if stream else raw.parse()
    assert response.output_text.strip() == "".join(response.uncertainty["token_text"]).strip()
    assert_scored(response.uncertainty)
    assert response.usage.output_tokens == 12 and raw.headers["x-request-id"] == "a-1"
    assert server.metric("uqkernels_doubt_count") == before + 1


def test_a_response_can_be_an_allowed_call(server):
    tools = [{"type": "function", "name": name, "parameters": SCHEMA, "strict": True} for name in ("note", "other")]
    choice = {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "note"}]}
    options = {"model": MODEL, "tools": tools, "temperature": 0, "max_output_tokens": 70}
    call = server.client.responses.create(input="Note it.", tool_choice=choice, **options).output[0]
    assert (call.name, json.loads(call.arguments).keys()) == ("note", {"colour", "people"})
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Done."}
    history = [{"role": "user", "content": "Note it."}, call, result]
    assert server.client.responses.create(model=MODEL, input=history, max_output_tokens=2).uncertainty["entropy"] > 0


def test_no_route_skips_a_score_without_saying_so(server):
    def post(route, **body):
        return httpx.post(f"{server.url}/v1/{route}", json=body, headers={"Authorization": "Bearer none"}, timeout=120)

    prompt, asked = {"model": MODEL, "prompt": "A", "max_tokens": 1}, {"input": "Hi", "max_output_tokens": 1}
    for reply in (post("completions", **prompt), post("responses", **asked, uncertainty=False)):
        assert reply.is_success and reply.headers["x-uncertainty"] == "unscored"
    for reply, param in (
        (post("completions", **prompt, uncertainty={"abstain": True}), "uncertainty"),
        (post("responses", **asked, uncertainty={"abstain": True}), "uncertainty.abstain"),
        (post("responses", **asked, previous_response_id="resp_1"), "previous_response_id"),
    ):
        assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)
    assert httpx.post(f"{server.url}/v1/responses", json=asked).status_code == 401
