"""Answers in JSON and forced tool calls, through the openai, instructor and LangChain clients."""

import json
from typing import Literal

import instructor
import openai
import pydantic
import pytest
from langchain_openai import ChatOpenAI

import uqkernels as uq
from tests.hf.test_chat import CHATML, THINKING, TOKENS
from tests.serving.servers import in_process, photo, question
from tests.support import tiny
from uqkernels.hf.models.loading import load

DETAIL = {"uncertainty": {"tokens": True, "claims": True}}


class Pet(pydantic.BaseModel):
    kind: Literal["cat", "dog"]
    asleep: bool


class Home(pydantic.BaseModel):
    """It is nested, so that its schema has a `$ref`."""

    pet: Pet
    name: str = pydantic.Field(max_length=3)


class Car(pydantic.BaseModel):
    wheels: Literal[3, 4]


PATHS = {"pet.kind", "pet.asleep", "name"}
TOOLS = [openai.pydantic_function_tool(Home), openai.pydantic_function_tool(Car)]
HOME = '{"pet": {"kind": "cat", "asleep": true}, "name": "Tom"}'


def finish(server, stream, **options):
    """The one choice, as the client parses it or puts it together."""
    options = {"model": "tiny", "messages": question(photo()), "max_tokens": 150, **options}
    if not stream:
        return server.client().chat.completions.parse(**options).choices[0]
    with server.client().chat.completions.stream(**options) as events:
        return events.get_final_completion().choices[0]


def assert_placed(found, text):
    assert [text[own["start"] : own["stop"]] for own in found["claims"]] == [own["text"] for own in found["claims"]]
    assert {own["name"] for own in found["claims"]} == found["fields"].keys()


@pytest.mark.parametrize("stream", [False, True])
def test_parse_gives_what_the_library_does_for_that_schema(served, loaded, stream):
    message = finish(served, stream, response_format=Home, extra_body=DETAIL).message
    schema = TOOLS[0]["function"]["parameters"]
    inputs = loaded.prompts([[photo()]], ["What?"])
    (answer,) = uq.generate(loaded.model, inputs, processor=loaded.processor, schema=schema, max_new_tokens=150)
    assert message.parsed == Home.model_validate_json(answer.text)
    assert message.uncertainty["vauq"] == pytest.approx(answer.vauq, abs=1e-4)
    doubts = {path: own["doubt"] for path, own in message.uncertainty["fields"].items()}
    assert doubts == pytest.approx({path: answer.fields[path].doubt for path in PATHS}, abs=1e-4)
    assert_placed(message.uncertainty, message.content)


def test_json_object_keeps_out_all_that_is_not_the_object(served, loaded, prefer):
    prefer(loaded.tokenizer, 'Sure:{"a": [1, "x"], "b": null}Bye')
    choice = served.chat(response_format={"type": "json_object"}, max_tokens=99).choices[0]
    assert (json.loads(choice.message.content), choice.finish_reason) == ({"a": [1, "x"], "b": None}, "stop")
    assert all(0 <= choice.message.uncertainty["fields"][path]["doubt"] <= 1 for path in ("a[0]", "a[1]", "b"))
    plain = served.chat(response_format={"type": "json_object"}, extra_body={"uncertainty": {"fields": False}})
    assert "fields" not in plain.choices[0].message.uncertainty


def test_json_that_is_cut_off_says_so(served):
    with pytest.raises(openai.LengthFinishReasonError):
        finish(served, False, response_format=Home, max_tokens=9)
    assert served.chat(tools=TOOLS, tool_choice="required").choices[0].finish_reason == "length"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("choice", "text"),
    [
        ({"type": "function", "function": {"name": "Home"}}, f" {HOME}"),
        ("required", f' {{"name": "Home", "arguments": {HOME}}}'),
    ],
)
def test_a_forced_call(served, loaded, prefer, stream, choice, text):
    prefer(loaded.tokenizer, text)
    found = finish(served, stream, tools=TOOLS, tool_choice=choice, parallel_tool_calls=False, extra_body=DETAIL)
    (call,) = found.message.tool_calls
    assert (found.finish_reason, call.function.name, call.function.arguments) == ("tool_calls", "Home", HOME)
    assert call.id and not found.message.content and found.message.uncertainty["fields"].keys() == PATHS
    assert_placed(found.message.uncertainty, HOME)


def test_every_sampled_call_fits_its_own_function(served):
    options = {"tools": TOOLS, "tool_choice": "required", "n": 8, "temperature": 2, "seed": 0, "max_tokens": 150}
    calls = [choice.message.tool_calls[0].function for choice in served.chat(**options).choices]
    parsed = [{"Home": Home, "Car": Car}[call.name].model_validate_json(call.arguments) for call in calls]
    assert set(map(type, parsed)) == {Home, Car}


@pytest.mark.parametrize("parameters", [None, {"type": "object", "properties": {}, "required": []}])
def test_a_function_that_takes_nothing_gets_nothing(served, parameters):
    tools = [{"type": "function", "function": {"name": "now", "parameters": parameters}}]
    (choice,) = served.chat(tools=tools, tool_choice="required", max_tokens=20).choices
    assert (choice.finish_reason, choice.message.tool_calls[0].function.arguments) == ("tool_calls", "{}")


def test_tools_that_the_model_may_ignore_get_an_answer(served):
    plain, reply = served.chat(), served.chat(tools=TOOLS, tool_choice="auto", parallel_tool_calls=True)
    ours, theirs = reply.choices[0].message, plain.choices[0].message
    assert (ours.content, ours.tool_calls) == (theirs.content, None)
    assert ours.uncertainty["vauq"] == pytest.approx(theirs.uncertainty["vauq"], abs=1e-4)
    assert "not shown the tools" in reply.warnings[0] and not hasattr(plain, "warnings")


def test_a_template_with_a_place_for_tools_gets_them_and_their_calls(tmp_path):
    tools = "{% for tool in tools or [] %}[{{ tool.function.name }}]{% endfor %}"
    calls = "{% for call in turn.tool_calls or [] %}{{ call.function.arguments.wheels }}{% endfor %}{{ '<end>\n' }}"
    folder = tiny.save_llava(tmp_path, tools + CHATML.replace("{{ '<end>\n' }}", calls), **TOKENS)
    with in_process(loaded := load(folder)) as server:
        options = {"tools": TOOLS[1:], "tool_choice": "required", "max_tokens": 30}
        first = server.chat(messages := [{"role": "user", "content": "Hi"}], **options).choices[0].message
        result = {"role": "tool", "tool_call_id": first.tool_calls[0].id, "content": "ok"}
        reply = server.chat([*messages, first, result], **options)
    wheels = json.loads(first.tool_calls[0].function.arguments)["wheels"]
    prompt = f"[Car]<start>user\nHi<end>\n<start>assistant\n{wheels}<end>\n<start>tool\nok<end>\n<start>assistant\n"
    assert reply.usage.prompt_tokens == len(loaded.tokenizer(prompt).input_ids)


@pytest.mark.parametrize("stream", [False, True])
def test_reasoning_is_kept_out_of_the_json(tmp_path, prefer, stream):
    with in_process(loaded := load(tiny.save_llava(tmp_path, THINKING, **TOKENS))) as server:
        prefer(loaded.tokenizer, 'Hm, {so}.</think>\n\n{"wheels": 4}')
        message = finish(server, stream, response_format=Car, extra_body=DETAIL).message
    assert (message.parsed, message.reasoning_content) == (Car(wheels=4), "Hm, {so}.")
    assert_placed(message.uncertainty, message.content)


@pytest.mark.parametrize("mode", ["TOOLS", "JSON", "JSON_SCHEMA"])
def test_instructor(served, loaded, prefer, mode):
    if mode == "JSON":  # which constrains the answer to no schema
        prefer(loaded.tokenizer, HOME)
    client = instructor.from_openai(served.client(), mode=instructor.Mode[mode])
    home, reply = client.create_with_completion(model="tiny", messages=question(photo()), response_model=Home)
    fields = reply.choices[0].message.uncertainty["fields"]
    assert fields.keys() == PATHS and fields["pet.kind"]["text"] == home.pet.kind


def test_instructor_asks_again_with_its_call_in_the_history(served):
    seen = []

    class Checked(Car):
        @pydantic.field_validator("wheels")
        @classmethod
        def once(cls, wheels):
            seen.append(wheels)
            assert len(seen) > 1, "try again"
            return wheels

    client = instructor.from_openai(served.client())
    car = client.create(model="tiny", messages=question(photo()), response_model=Checked, max_retries=2)
    assert len(seen) == 2 and car.wheels == seen[1]


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("method", ["json_schema", "function_calling"])
@pytest.mark.parametrize("responses", [False, True])
def test_langchain_structured_output(served, method, streaming, responses):
    options = {"model": "tiny", "base_url": f"{served.url}/v1", "api_key": "none", "max_retries": 0}
    chat = ChatOpenAI(streaming=streaming, use_responses_api=responses, **options)
    reply = chat.with_structured_output(Home, method=method, include_raw=True).invoke(question(photo()))
    assert isinstance(reply["parsed"], Home)
    if responses:
        fields = json.loads(reply["raw"].response_metadata["metadata"]["uncertainty"])["fields"]
        assert fields.keys() == PATHS and fields["pet.kind"]["text"] == reply["parsed"].pet.kind


def test_a_loop_that_is_cut_short_is_reported(served):
    schema = {"type": "object", "properties": {"a": {"type": "string"}}, "required": ["a"]}
    (choice,) = served.chat(
        response_format={"type": "json_schema", "json_schema": {"name": "a", "schema": schema}},
        logit_bias={tiny.tokenizer().convert_tokens_to_ids("0"): 100},
        max_tokens=200,
    ).choices
    found = choice.message.uncertainty
    assert (json.loads(choice.message.content), choice.finish_reason) == ({"a": "0" * 128}, "length")
    assert (found["warning"], found["fields"]["a"]["doubt"]) == ("the value of a ends in a loop", 1)
