"""The fields and claims of tool calls that another engine has parsed out of the model's text."""

from dataclasses import replace

import pytest

import uqkernels as uq
from tests.serving.servers import photo
from tests.serving.test_proxy import events, scripted  # noqa: F401  (a fixture)
from tests.support.checks import CACHED
from uqkernels.scoring.claims.doubt import DEFAULT
from uqkernels.scoring.fields.shape import Shape
from uqkernels.serving import uncertainty
from uqkernels.serving.calls import Received
from uqkernels.serving.options import ScoreOptions

NOTE = '{"name": "f", "arguments": {"name": "f", "n": [7]}}'
TWO = '{"name": "f", "arguments": {"a": 1}} {"name": "f", "arguments": {"a": 2}}'


def describe(loaded, written, calls, content="", required=()):
    """The claims that `uq.score` finds in what the model has `written`, and what a client gets of them."""
    ids = loaded.tokenizer(written, add_special_tokens=False).input_ids
    inputs = loaded.prompts([[photo()]], ["What?"])
    (answer,) = uq.score(loaded.model, inputs, [ids], CACHED, processor=loaded.processor, claims=True)
    answer = replace(answer, truncated=True)
    wanted, shape = ScoreOptions(claims=True, fields=True, view=True), Shape({"required": required}, grammar="")
    text = content + "".join(calls)
    return answer.fields, uncertainty.describe(
        answer, wanted, text, loaded.tokenizer, None, DEFAULT, repr, shape, calls
    )


@pytest.mark.parametrize(
    ("written", "calls", "expected"),  # by the client's path: the model's path, and the place in "Hi." and the calls
    [
        (NOTE, ['{"name":"f","n":[7]}'], {"name": ("arguments.name", 12, 13), "n[0]": ("arguments.n[0]", 20, 21)}),
        ('[{"name": "f", "parameters": {"a.b": 1}}]', ['{"a.b": 1}'], {"a.b": ("[0].parameters.a.b", 11, 12)}),
        ('{"arguments": {"a": 1}}', ['{"arguments": {"a": 1}}'], {"arguments.a": ("arguments.a", 23, 24)}),
        ('{"name": "f", "arguments": {"a": 1, "b": "cut', ['{"a": 1, "b": "c'], {"a": ("arguments.a", 9, 10)}),
        (
            '{"name": "f", "arguments": {}} {"name": "g", "arguments": {"a": 1}}',
            ["{}", '{"a": 1}'],
            {"[1].a": ("[1].arguments.a", 11, 12)},
        ),
        # An engine may drop a call, leave one empty, put the keys in another order, or spell a value anew.
        (TWO, ['{"a": 2}'], {"a": ("[1].arguments.a", 9, 10)}),
        (TWO, ['{"a": 1}', "{"], {"[0].a": ("[0].arguments.a", 9, 10)}),
        (TWO, ["", '{"a": 2}'], {"[1].a": ("[1].arguments.a", 9, 10)}),
        (
            NOTE,
            ['{"n":[7.0],"name":"\\u0066"}'],
            {"n[0]": ("arguments.n[0]", 9, 12), "name": ("arguments.name", 22, 28)},
        ),
        ('Is it {"a": 2}? ' + TWO, ['{"a": 2}'], {"a": ("[2].arguments.a", 9, 10)}),
    ],
)
def test_paths_and_places_are_those_of_the_arguments(loaded, written, calls, expected):
    own, found = describe(loaded, written, calls, "Hi.")
    assert {x["name"]: (x["start"], x["stop"]) for x in found["claims"]} == {x: y[1:] for x, y in expected.items()}
    doubts = {name: own[path].doubt for name, (path, _, _) in expected.items()}
    assert {name: x["doubt"] for name, x in found["fields"].items()} == doubts
    assert {x["name"]: x["doubt"] for x in found["claims"]} == doubts and found["doubt"] == max(doubts.values())
    assert [x["text"] for x in found["fields"].values()] == [x["text"] for x in found["claims"]]


@pytest.mark.parametrize(
    ("written", "calls", "required", "lacking"),
    [
        (NOTE, ['{"name": "f", "n": [7]}'], "n", False),
        (NOTE, ['{"name": "f", "n": [7]}'], "arguments", True),
        (TWO, ['{"a": 1}', '{"a": 2}'], "a", False),
        ('{"name": "f", "arguments": {"a": "9.', ['{"a": "9.'], "a", True),
    ],
)
def test_required_fields_are_looked_for_in_each_call(loaded, written, calls, required, lacking):
    assert (describe(loaded, written, calls, required=[required])[1]["doubt"] == 1) == lacking


@pytest.mark.parametrize(
    ("written", "arguments"),
    [
        ("f(a=1)", '{"a": 1}'),
        ('f(a={"b": 1})', '{"a": {"b": 1}}'),
        ('f(a=1), and not {"a": 9}', '{"a": 1}'),
        ('{"name": "f", "arguments": {"name": "Bo', '{"name": "Bo"}'),
    ],
)
def test_arguments_that_are_not_in_the_models_json_get_no_other_values_doubt(loaded, written, arguments):
    _, found = describe(loaded, written, [arguments])
    assert found["fields"] is found["claims"] is found["doubt"] is None and isinstance(found["vauq"], float)
    assert "JSON" in found["fields_error"] and "cannot be found as JSON" in found["warning"]


@pytest.mark.parametrize("index", [None, 0])
def test_the_calls_of_a_plain_reply_stay_apart(index):
    calls = [{"index": index, "function": {"arguments": x}} for x in ("{}", "[]")]
    (received := Received()).add({"message": {"tool_calls": calls}})
    assert received.calls == ["{}", "[]"]


@pytest.mark.parametrize(("required", "lacking"), [("n", False), ("m", True)])
def test_the_proxy_gathers_a_streamed_call(scripted, loaded, required, lacking):  # noqa: F811
    proxy, script = scripted
    pieces = ({"tool_calls": [{"index": 0, "function": {"arguments": x}}]} for x in ('{"name": "f', '", "n": [7]}'))
    choices = [{"index": 0, "delta": delta, "finish_reason": None} for delta in ({"content": "Hi."}, *pieces)]
    choices[-1].update(finish_reason="tool_calls", token_ids=loaded.answer_ids("What?", f"Hi.{NOTE}"))
    script["respond"] = lambda request: events(*({"choices": [x]} for x in choices))
    tool = {"type": "function", "function": {"name": "f", "parameters": {"required": [required]}}}
    forced = {"tools": [tool], "tool_choice": {"type": "function", "function": {"name": "f"}}}
    *_, last = proxy.chat(stream=True, extra_body={"uncertainty": {"claims": True}}, **forced)
    found = last.choices[0].delta.uncertainty
    assert [(x["name"], x["text"], x["start"]) for x in found["claims"]] == [("name", "f", 13), ("n[0]", "7", 23)]
    assert list(found["fields"]) == ["name", "n[0]"] and (found["doubt"] == 1) == lacking
