"""`/v1/responses`, held to the chat route's answers and to the types of the `openai` package."""

import json

import httpx
import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

import uqkernels as uq
from tests.serving.servers import data_url, in_process, photo, png, question, stand_in
from tests.serving.test_structured import HOME, PATHS, Car, Home
from uqkernels.hf.models.fingerprints import describe_model
from uqkernels.hf.models.loading import load
from uqkernels.scoring.calibration import SETTINGS, Calibration

EVENT = pydantic.TypeAdapter(ResponseStreamEvent)
TOOLS = [{"type": "function", "name": x.__name__, "parameters": x.model_json_schema()} for x in (Home, Car)]
NO_TEXT = {"delta": {}, "logprobs": {"content": [{"token": "", "logprob": -1}]}}
both_ways = pytest.mark.parametrize("stream", [False, True])


def asking(seed=0):
    image = {"type": "input_image", "image_url": data_url(png(photo(seed))), "detail": "auto"}
    return [{"role": "user", "content": [image, {"type": "input_text", "text": "What?"}]}]


def post(server, **options):
    body = {"model": "tiny", "input": asking(), "max_output_tokens": 6, **options}
    return httpx.post(f"{server.url}/v1/responses", json=body, timeout=120)


def events_of(reply):
    blocks = [block.split("\n") for block in reply.text.strip().split("\n\n")]
    events = [json.loads(data.removeprefix("data: ")) for _, data in blocks]
    assert [name for name, _ in blocks] == [f"event: {event['type']}" for event in events]
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    return [EVENT.validate_python(event) for event in events]


def respond(server, stream=False, **options):
    """The response, validated. A stream's deltas and finished items must add up to it."""
    reply = post(server, stream=stream, **options).raise_for_status()
    if not stream:
        return Response.model_validate(reply.json())
    first, *events, last = events_of(reply)
    assert (first.type, first.response.output) == ("response.created", [])
    assert last.type == f"response.{last.response.status}"
    assert [event.item for event in events if event.type == "response.output_item.done"] == last.response.output
    for item in last.response.output:
        text = "".join(event.delta for event in events if event.type.endswith(".delta") and event.item_id == item.id)
        part = item.content[0] if item.type != "function_call" else item
        assert [text] == [getattr(part, key) for key in ("text", "refusal", "arguments") if hasattr(part, key)]
    return last.response


@both_ways
def test_the_answer_and_its_score_are_those_of_the_chat_route(served, stream):
    chat = served.chat([{"role": "system", "content": "Hi"}, *question(photo())], logprobs=True, top_logprobs=2)
    (choice,) = chat.choices
    response = respond(served, stream, instructions="Hi", top_logprobs=2, metadata={"a": "b"}, store=True)
    assert response.output_text == choice.message.content
    assert response.uncertainty["vauq"] == pytest.approx(choice.message.uncertainty["vauq"], abs=1e-4)
    assert response.uncertainty == response.output[-1].uncertainty == json.loads(response.metadata["uncertainty"])
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (response.usage.input_tokens, response.usage.output_tokens) == (chat.usage.prompt_tokens, 6)
    logprobs = [x.logprob for x in response.output[0].content[0].logprobs]
    assert logprobs == pytest.approx([x.logprob for x in choice.logprobs.content], abs=1e-4)
    assert response.metadata["a"] == "b" and not hasattr(respond(served, stream, uncertainty=False), "uncertainty")


def test_the_client_parses_structured_output(served):
    responses, options = served.client().responses, {"model": "tiny", "input": asking(), "text_format": Home}
    with responses.stream(**options) as events:
        streamed = events.get_final_response()
    for response in (responses.parse(**options), streamed):
        fields = response.uncertainty["fields"]
        assert fields.keys() == PATHS and fields["pet.kind"]["text"] == response.output_parsed.pet.kind


@both_ways
@pytest.mark.parametrize(
    "choice",
    [
        {"type": "function", "name": "Home"},
        {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "Home"}]},
    ],
)
def test_a_forced_call_goes_back_as_history(served, loaded, prefer, monkeypatch, stream, choice):
    prefer(loaded.tokenizer, HOME)
    response = respond(served, stream, tools=TOOLS, tool_choice=choice, max_output_tokens=99)
    (call,) = response.output
    assert (call.name, call.arguments, response.status) == ("Home", HOME, "completed")
    assert call.uncertainty["fields"].keys() == PATHS
    monkeypatch.undo()

    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Done"}
    again = respond(served, input=[*asking(), call.model_dump(), result])
    calls = [{"id": call.call_id, "type": "function", "function": {"name": "Home", "arguments": HOME}}]
    history = [{"role": "assistant", "tool_calls": calls}, {"role": "tool", "content": "Done", "tool_call_id": "1"}]
    chat = served.chat([*question(photo()), *history])
    assert (again.output_text, again.usage.input_tokens) == (chat.choices[0].message.content, chat.usage.prompt_tokens)


@both_ways
def test_log_probabilities_add_no_empty_message_to_a_call(served, stream):
    output = respond(served, stream, tools=TOOLS, tool_choice="required", top_logprobs=1, max_output_tokens=60).output
    assert [item.type for item in output] == ["function_call"]


def test_an_answer_that_is_too_risky_is_withheld(folder, loaded):
    (answer,) = uq.generate(loaded.model, loaded.prompts([[photo()]], ["What?"]), max_new_tokens=1)
    settings = {**dict.fromkeys(SETTINGS), "model": folder, **describe_model(loaded.model)}
    calibration = Calibration(answer.config, settings, (0.0,), 3.0, threshold=0.5)
    with in_process(load(folder, device="cpu"), calibration=calibration) as server:
        for stream in (False, True):
            response = respond(server, stream, uncertainty={"abstain": True}, top_logprobs=1)
            ((part,),) = (item.content for item in response.output)
            assert part.type == "refusal" and response.uncertainty["abstained"]
        assert server.metric("uqkernels_abstentions_total") == 2


@pytest.mark.parametrize(
    ("options", "param"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"background": True}, "background"),
        ({"input": []}, "input"),
        ({"input": [{"type": "item_reference", "id": "1"}]}, "input.0"),
        ({"input": "<image>"}, None),
        ({"tools": [{"type": "web_search"}]}, "tools.0.type"),
        ({"input": [{"id": "msg_1"}]}, "input.0"),
        ({"input": [{"type": None, "role": "me", "content": "Hi"}]}, "input.0.role"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input.0.content.0.image_url"),
        ({"input": [1] * 200_000}, "input"),
        ({"tools": TOOLS, "tool_choice": {"type": "function"}}, "tool_choice.name"),
        ({"tools": TOOLS, "tool_choice": {"type": "allowed_tools", "mode": "any", "tools": TOOLS}}, "tool_choice.mode"),
        ({"max_output_tokens": 0}, "max_output_tokens"),
        ({"reasoning": {"effort": "much"}}, "reasoning.effort"),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": "x"}}}}, "text.format"),
        ({"response_format": {"type": "json_object"}}, "text.format"),
        ({"moderation": "on"}, "moderation"),
        ({"n": 2}, "n"),
        ({"uncertainty": {"abstain": True}}, "uncertainty.abstain"),
    ],
)
def test_a_refusal_names_the_parameter_as_this_api_does(served, options, param):
    reply = post(served, stream=True, **options)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)


def test_an_upstreams_reasoning_calls_and_failure(folder):
    calls = [{"index": n, "id": f"c{n}", "function": {"name": "f", "arguments": "{"}} for n in range(2)]
    rest = [{"index": n, "function": {"arguments": "}"}} for n in range(2)]
    deltas = [{"reasoning": "Hm"}, {"reasoning": "m"}, {"content": "So"}]
    deltas += [{"tool_calls": [x]} for x in (calls[0], rest[0], calls[1], rest[1])]
    script = [{"choices": [{"index": 0, "delta": delta}]} for delta in deltas]
    script.append({"choices": [{"index": 0, "delta": {}, "finish_reason": "tool_calls"}]})

    def upstream(*_):
        return 200, {"content-type": "text/event-stream"}, [f"data: {json.dumps(x)}\n\n".encode() for x in script]

    with stand_in(upstream) as host, in_process(load(folder), upstream=f"http://{host}/v1") as proxy:
        thought, text, *made = respond(proxy, True, uncertainty=False).output
        assert (thought.type, thought.content[0].text, text.content[0].text) == ("reasoning", "Hmm", "So")
        assert [(call.call_id, call.arguments) for call in made] == [("c0", "{}"), ("c1", "{}")]
        script.pop()
        assert events_of(post(proxy, stream=True, uncertainty=False))[-1].type == "response.failed"
        script.append({"error": {"message": "out of memory"}})
        with pytest.raises(openai.APIError, match="out of memory"):
            list(proxy.client().responses.create(model="tiny", input="Hi", stream=True))


@pytest.fixture(scope="module")
def relayed(folder):
    """A proxy, and the list of what its upstream sends: a stream's choices, or one reply's bytes."""
    script = []

    def upstream(_, body):
        if json.loads(body).get("stream"):
            chunks = [f"data: {json.dumps({'choices': [x]})}\n\n".encode() for x in script]
            return 200, {"content-type": "text/event-stream"}, chunks
        return 200, {"content-type": "text/plain"}, script

    with stand_in(upstream) as host, in_process(load(folder), upstream=f"http://{host}/v1") as proxy:
        yield proxy, script


def piece(index, arguments, name=None):
    call = {"index": index, "id": name, "function": {"name": name, "arguments": arguments}}
    return {"delta": {"tool_calls": [call]}}


@pytest.mark.parametrize(
    "pieces",
    [
        [piece(0, "[1", "a"), piece(1, "[2", "b"), piece(0, "]"), piece(1, "]")],
        [piece(0, "[1]", "a"), piece(0, "[2]", "b")],
        [piece(0, "[1", "a"), NO_TEXT, piece(0, "]"), piece(1, "[2]", "b")],
    ],
)
def test_calls_stay_whole_however_an_upstream_streams_them(relayed, pieces):
    proxy, script = relayed
    script[:] = [*pieces, {"delta": {}, "finish_reason": "tool_calls"}]
    output = respond(proxy, True, uncertainty=False).output
    assert [(call.name, call.arguments) for call in output] == [("a", "[1]"), ("b", "[2]")]


@pytest.mark.parametrize("body", [b"<html>", b"[]", b"{}", b'{"choices": [{"message": {"content": 1}}]}'])
def test_a_reply_that_is_no_chat_completion_is_the_upstreams_fault(relayed, body):
    proxy, script = relayed
    script[:] = [body]
    reply = post(proxy, uncertainty=False)
    assert (reply.status_code, reply.json()["error"]["code"]) == (502, "upstream_error")


def test_a_filtered_answer_is_incomplete(relayed):
    proxy, script = relayed
    choice = {"message": {"content": "So"}, "finish_reason": "content_filter"}
    script[:] = [json.dumps({"choices": [choice], "usage": {"prompt_tokens": 3, "completion_tokens": 1}}).encode()]
    response = respond(proxy, uncertainty=False)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "content_filter")
    assert response.usage.total_tokens == 4
