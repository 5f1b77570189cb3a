"""The fields and claims of tool calls that another engine has parsed out of the model's text."""

import pytest

import uqkernels as uq
from tests.serving.servers import photo
from tests.serving.test_proxy import events, scripted  # noqa: F401  (a fixture)
from tests.vauq.checks import CACHED
from uqkernels.claims.doubt import DEFAULT
from uqkernels.fields.shape import Shape
from uqkernels.serving.uncertainty import Policy, Wanted

NOTE = '{"name": "f", "arguments": {"name": "f", "n": [7]}}'


def describe(loaded, written, calls, content="", required=()):
    """The claims that `uq.score` finds in what the model has `written`, and what a client gets of them."""
    ids = loaded.tokenizer(written, add_special_tokens=False).input_ids
    inputs = loaded.prompts([[photo()]], ["What?"])
    (answer,) = uq.score(loaded.model, inputs, [ids], CACHED, processor=loaded.processor, claims=True)
    wanted, shape = Wanted(claims=True, fields=True, view=True), Shape({"required": required}, grammar="")
    text = content + "".join(calls)
    return answer.fields, Policy().describe(answer, wanted, text, loaded.tokenizer, DEFAULT, repr, shape, calls)


@pytest.mark.parametrize(
    ("written", "calls", "expected"),  # by the client's path: the model's path, and the place in "Hi." and the calls
    [
        (NOTE, ['{"name":"f","n":[7]}'], {"name": ("arguments.name", 12, 13), "n[0]": ("arguments.n[0]", 20, 21)}),
        ('[{"name": "f", "parameters": {"a.b": 1}}]', ['{"a.b": 1}'], {'["a.b"]': ('[0].parameters["a.b"]', 11, 12)}),
        ('{"arguments": {"a": 1}}', ['{"arguments": {"a": 1}}'], {"arguments.a": ("arguments.a", 23, 24)}),
        ('{"name": "f", "arguments": {"a": 1, "b": "cut', ['{"a": 1, "b": "c'], {"a": ("arguments.a", 9, 10)}),
        (
            '{"name": "f", "arguments": {}} {"name": "g", "arguments": {"a": 1}}',
            ["{}", '{"a": 1}'],
            {"[0]": ("[0].arguments", 3, 5), "[1].a": ("[1].arguments.a", 11, 12)},
        ),
    ],
)
def test_paths_and_places_are_those_of_the_arguments(loaded, written, calls, expected):
    own, found = describe(loaded, written, calls, "Hi.")
    assert {x["name"]: (x["start"], x["stop"]) for x in found["claims"]} == {x: y[1:] for x, y in expected.items()}
    doubts = {name: own[path].doubt for name, (path, _, _) in expected.items()}
    assert {name: x["doubt"] for name, x in found["fields"].items()} == doubts
    assert {x["name"]: x["doubt"] for x in found["claims"]} == doubts and found["doubt"] == max(doubts.values())


def test_required_fields_are_looked_for_among_the_arguments(loaded):
    calls = ['{"name": "f", "n": [7]}']
    assert describe(loaded, NOTE, calls, required=["n"])[1]["doubt"] < 1
    assert describe(loaded, NOTE, calls, required=["arguments"])[1]["doubt"] == 1


@pytest.mark.parametrize("written", ["f(a=1)", 'f(a={"b": 1})'])
def test_a_call_that_was_not_written_as_json_keeps_only_its_scores(loaded, written):
    _, found = describe(loaded, written, ['{"a": {"b": 1}}'], required=["a"])
    assert found["fields"] is found["claims"] is found["doubt"] is None and isinstance(found["vauq"], float)
    assert "JSON" in found["fields_error"] and "not JSON in the model's own text" in found["warning"]


def test_the_proxy_gathers_a_streamed_call(scripted, loaded):  # noqa: F811
    proxy, script = scripted
    pieces = ({"tool_calls": [{"index": 0, "function": {"arguments": x}}]} for x in ('{"name": "f', '", "n": [7]}'))
    choices = [{"index": 0, "delta": delta, "finish_reason": None} for delta in ({"content": "Hi."}, *pieces)]
    choices[-1].update(finish_reason="tool_calls", token_ids=loaded.answer_ids("What?", f"Hi.{NOTE}"))
    script["respond"] = lambda request: events(*({"choices": [x]} for x in choices))
    *_, last = proxy.chat(stream=True, extra_body={"uncertainty": {"claims": True, "fields": True}})
    found = last.choices[0].delta.uncertainty
    assert [(x["name"], x["text"], x["start"]) for x in found["claims"]] == [("name", "f", 13), ("n[0]", "7", 23)]
    assert list(found["fields"]) == ["name", "n[0]"]
