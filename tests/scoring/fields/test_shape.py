import functools

import pytest

import uqkernels as uq
from uqkernels.scoring.fields.shape import Shape

pytestmark = pytest.mark.smoke


def with_value(value):
    return {"schema": {"type": "object", "properties": {"a": value}, "required": ["a"]}}


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({}, "either fields or a schema"),
        ({"fields": ["a"], "schema": {}}, "not both"),
        ({"fields": "total"}, "a list of names"),
        ({"fields": ["a", " "]}, "a list of names"),
        ({"fields": []}, "from 1 to 256"),
        ({"fields": [str(number) for number in range(257)]}, "from 1 to 256"),
        ({"fields": ["a", "a"]}, "named twice"),
        ({"fields": ["\ud800"]}, "not JSON"),
        ({"schema": "{}"}, "must be a JSON object"),
        ({"schema": {"total": "string"}}, "names no field"),
        (with_value({"type": "money"}), "cannot be used.*money"),
        (with_value({"type": "string", "pattern": "("}), "cannot be used"),
        (with_value({"type": "array", "uniqueItems": True}), "cannot be used.*uniqueItems"),
        (with_value({"type": "integer", "minimum": 2, "maximum": 1}), "cannot be used"),
        (with_value({"$ref": "other.json"}), "only to parts of itself"),
        (with_value({"$ref": "#/$defs/missing"}), "cannot be used"),
        (with_value({"type": "array", "minItems": 10**9}), "minItems may be at most"),
        (with_value({"enum": [str(number) for number in range(20_000)]}), "larger than"),
        (with_value({"const": float("nan")}), "not JSON"),
        (with_value(functools.reduce(lambda inner, _: {"items": inner}, range(40), {})), "nested more than"),
    ],
)
def test_what_cannot_be_used_is_refused_in_one_line(given, message):
    with pytest.raises(uq.InputError, match=message) as error:
        Shape.of(**given)
    assert "\n" not in str(error.value)


def test_objects_are_closed_in_a_copy_unless_they_are_merged():
    given = with_value({"properties": {"b": {}}})["schema"]
    closed = Shape.of(schema=given).schema
    assert closed["additionalProperties"] is closed["properties"]["a"]["additionalProperties"] is False
    assert "additionalProperties" not in given
    merged = {"allOf": [given, {"properties": {"c": {}}, "required": ["c"]}]}
    assert Shape.of(schema=merged).schema == merged


def test_a_schema_file(tmp_path):
    path = tmp_path / "schema.json"
    with pytest.raises(uq.InputError, match="cannot read"):
        Shape.load(path)
    for content, message in [("{", "not valid JSON"), ("null", "a JSON object"), (" " * 2**21, "larger than")]:
        path.write_text(content)
        with pytest.raises(uq.InputError, match=message):
            Shape.load(path)
    path.write_text('{"properties": {"total": {"type": "number"}}}')
    assert '"total": {"type": "number"}' in Shape.load(path).question()


def test_the_question_names_the_fields_after_the_users_own_words():
    assert uq.fields_question(["date", "total"]) == "What is the date? What is the total? Answer in JSON."
    assert Shape.of(["total"]).question("Use the last page.").startswith("Use the last page. What is the total?")
