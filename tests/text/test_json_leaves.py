import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from uqkernels.errors import InputError
from uqkernels.text.json_leaves import find_leaves


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('From page [1]: {"total": "9.50"}', {"total": "9.50"}),
        ('[1] Pages [2, 3] and [4-5], keys ["a"], for {name}: {"a": 1}, see [6].', {"a": 1}),
        ("From page [1]: [4, 5]", {"[0]": 4, "[1]": 5}),
        ("[7]", {"[0]": 7}),
        ('{"a": 1}{"a": 2}\n{"b": []}', {"[0].a": 1, "[1].a": 2, "[2].b": []}),
        ('First: {"a": 1}, second: {"a": 2}.', {"[0].a": 1, "[1].a": 2}),
        ('As {"a": "text"}:\n```json\n{"a": 1}\n```\nand\n```\n{"a": 2}\n```', {"[0].a": 1, "[1].a": 2}),
        ('Here: {"code": "```[1, 2]```", "n": "\\u732b"}', {"code": "```[1, 2]```", "n": "猫"}),
    ],
)
def test_which_json_is_the_answer(text, expected):
    assert {leaf.path: leaf.value for leaf in find_leaves(text)} == expected


@pytest.mark.parametrize("truncated", [False, True])
@pytest.mark.parametrize(
    "text",
    [
        "As [1] says, a cat.",
        "From page [1]: {'total': 9}",
        '{total: {"a": 1}}',
        '{"a": 1} {"b": oops}',
        '{"a": 1,}',
        '{"a": 1 "b": 2}',
        '{"a": 01}',
        '{"a": ' + "1" * 5000 + "}",
    ],
    ids=lambda text: text[:30],
)
def test_invalid_json_is_refused(text, truncated):
    with pytest.raises(InputError, match="not valid JSON"):
        find_leaves(text, truncated=truncated)


SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False)
TEXTS = st.text('a1 "\\\n[]{}:,猫😀', max_size=5)
VALUES = st.recursive(
    SCALARS | TEXTS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXTS, inner, max_size=3), max_leaves=6
)


def flattened(value):
    if not (isinstance(value, dict | list) and value):
        return [value]
    return [leaf for inner in (value.values() if isinstance(value, dict) else value) for leaf in flattened(inner)]


@settings(derandomize=True, max_examples=100, deadline=None)
@given(VALUES, st.sampled_from([None, 1]))
def test_a_cut_anywhere_keeps_exactly_the_complete_values(value, indent):
    text = json.dumps({"first": True, "rest": value}, indent=indent)
    leaves = find_leaves(text)
    assert [leaf.value for leaf in leaves] == [True, *flattened(value)]
    needed = []  # how many characters show that a leaf is complete
    for leaf in leaves:
        quoted = isinstance(leaf.value, str) and leaf.value != ""
        assert json.loads(text[leaf.start - quoted : leaf.stop + quoted]) == leaf.value
        needed.append(leaf.stop + (quoted or type(leaf.value) in (int, float)))
    for cut in range(1, len(text)):
        if cut < needed[0]:
            with pytest.raises(InputError, match="cut off"):
                find_leaves(text[:cut], truncated=True)
        else:
            complete = [leaf for leaf, end in zip(leaves, needed, strict=True) if end <= cut]
            assert find_leaves(text[:cut], truncated=True) == complete
