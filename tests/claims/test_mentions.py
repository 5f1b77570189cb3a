import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from uqkernels.claims import questions
from uqkernels.claims.mentions import find_mentions


def found(text, **options):
    return [(text[one.start : one.stop], one.kind) for one in find_mentions(text, **options)]


@pytest.mark.parametrize(
    ("text", "objects"),
    [
        ("An orange cat sleeps in a remote area.", ["cat"]),
        ("There is an orange next to a remote on the dining table.", ["orange", "remote", "dining table"]),
        ("The overall atmosphere of the image is calm, with a sense of relaxation.", []),
        ("The man's hot dog lies beside a teddy bear.", ["man", "hot dog", "teddy bear"]),
        ("We can see a giraffe and a harpsichord in the background.", ["giraffe", "harpsichord"]),
        ("There are no people or cars here, but there is a traffic light.", ["traffic light"]),
        ("It isn't a dog, and the picture does not show any birds.", []),
        ("This is a kitchen scene with a sink in the left corner.", ["kitchen", "sink"]),
        ("The main things are:\n1. **Laptop**: it is open.\n2. **Lamp**: it is on.", ["Laptop", "Lamp"]),
        ("giraffe, zebra, frisbee, pizza, surfboard", ["giraffe", "zebra", "frisbee", "pizza", "surfboard"]),
    ],
)
def test_objects(text, objects):
    assert found(text) == [(name, "object") for name in objects]


def test_mentions_of_one_object_share_its_name():
    names = [one.name for one in find_mentions("Some women hold knives, and one woman has a knife and skis.")]
    assert names == ["woman", "knife", "woman", "knife", "ski"]


def test_numbers_and_quotes():
    assert found('Two buses pass a sign that reads "NO PARKING 24" at 10:30, for $3.50.') == [
        ("Two", "number"), ("buses", "object"), ("sign", "object"), ("NO PARKING 24", "quote"),
        ("10:30", "number"), ("3.50", "number"),
    ]  # fmt: skip


@pytest.mark.parametrize(
    ("text", "some", "never"),
    [
        ("一只橘色的猫坐在沙发上。旁边有2个杯子。", ["猫", "沙发", "2"], ["的", "有"]),
        ("Un chat est assis sur le canapé près de la fenêtre.", ["chat", "canapé", "fenêtre"], ["le", "sur", "est"]),
        ("एक बिल्ली सोफ़े पर बैठी है और सो रही है।", ["बिल्ली"], ["पर", "है"]),
    ],
)
def test_other_languages_get_their_content_words(text, some, never):
    claims = dict(found(text))
    assert set(some) <= claims.keys() and not set(never) & claims.keys()
    assert "object" not in claims.values()


@pytest.mark.parametrize(("text", "claim"), [("2.", "2"), ("B", "B"), ("**Yes.**", "Yes"), ("A red bus.", "A red bus")])
def test_a_short_answer_is_one_claim(text, claim):
    assert found(text) == [(claim, "answer")]


def test_json_values_are_fields():
    text = 'From page [1]: {"shop": "A cat", "total": 9.5, "items": [{"name": "te'
    assert [(one.name, text[one.start : one.stop]) for one in find_mentions(text, cut_off=True)] == [
        ("shop", "A cat"),
        ("total", "9.5"),
    ]


def test_reasoning_makes_no_claim():
    assert found("<think>Is it a dog or a cat?</think> The photo shows a big cat.") == [("cat", "object")]
    assert found("<think>Perhaps there is a dog") == found("Perhaps there is a dog", thinking=True) == []


@settings(max_examples=150, derandomize=True, deadline=None)
@given(
    st.lists(st.sampled_from([*"\"'{}[]:,.\n*-😀猫", " a ", " no ", "cat", "'s", "2", " orange ", " the ", "x" * 90]))
)
def test_claims_are_in_order_and_never_empty_or_overlapping(pieces):
    text = "".join(pieces)
    edges = [0, *(edge for one in find_mentions(text) for edge in (one.start, one.stop)), len(text)]
    assert edges == sorted(edges) and all(a < b for a, b in zip(edges[1:-1:2], edges[2::2], strict=True))


@pytest.mark.parametrize(("answer", "lead"), [("B", ""), ("(B)", "("), ("Answer: B", "Answer: "), ("b. ice", "")])
def test_a_choice_is_asked_for_again_in_each_other_place(answer, lead):
    assert questions.reworded("What is it?\nA. jam\nB. ice\nC. tea\nGive the letter.", answer) == [
        ("What is it?\nA. ice\nB. tea\nC. jam\nGive the letter.", lead + "A"),
        ("What is it?\nA. tea\nB. jam\nC. ice\nGive the letter.", lead + "C"),
    ]
