"""`unchecked` and `cleaned`, on claims whose verdicts are set here."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import uqkernels as uq
from uqkernels.scoring.claims.mentions import find_mentions


def judged(text, doubts=lambda said, number: False):
    claims = [
        uq.Claim(said := text[x.start : x.stop], x.start, x.stop, 0.5, doubts(said, i), x.kind, x.name, {}, [], [])
        for i, x in enumerate(find_mentions(text))
    ]
    return uq.Answer([], 0, 0, 0, 0, [], [], [], [], [], [], None, uq.VAUQConfig(), text=text, claims=claims)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("The image shows a yellow taxi.", []),
        ("A purple taxi is parked underneath a rusty bus.", ["parked underneath a rusty"]),
        ("He is not carrying a bag.", []),
        ("The car is not red.", ["not red"]),
        ("The boy is not playing with a ball.", ["not playing with a ball"]),
        ("It was taken in Paris.", ["taken in Paris"]),
        ('The shop is busy. ```json\n{"name": "big cat"}\n```', ["shop", "busy"]),
        ('{"a": cat', ["a", "cat"]),
        ("<think>It is raining.</think> Yes.", []),
        ("A dragon. <think>It is raining.</think> A cat.", ["dragon"]),
        ("A dog. <think>There is a purple cat", ["dog", "purple cat"]),
        ("There is nothing but a table.", ["nothing"]),
        ("There are lots of cups here.", ["lots"]),
        ("There are no broken cups.", ["no broken cups"]),
        ("The cat sleeps like a lion.", ["lion"]),
        ("A cat is at the window. Un chien violet mange une pizza.", ["at", "Un chien violet mange une pizza"]),
    ],
)
def test_what_no_claim_covers(text, expected):
    assert [text[start:stop] for start, stop in judged(text).unchecked] == expected


@pytest.mark.parametrize(
    ("text", "wrong", "expected"),
    [
        ("A red umbrella stands by an orange door.", "red orange", "An umbrella stands by a door."),
        ("A black and white cat sleeps.", "white", "A black cat sleeps."),
        ("Black and white cats sleep here.", "Black", "White cats sleep here."),
        ("Two dogs run past the three boys.", "Two three", "Dogs run past the boys."),
        ("The desk holds a lamp, a mug, and a pen.", "pen", "The desk holds a lamp and a mug."),
        ("The desk holds a lamp and a red mug.", "lamp red", "The desk holds a mug."),
        ("A lamp and a mug are on the desk. It is old.", "lamp", "A mug is on the desk."),
        ("A cat and a dog sit on a sofa.", "dog", "A cat sits on a sofa."),
        ("A man sits on a bench with a dog.", "dog", "A man sits on a bench."),
        ("A cat naps. The sofa is green. A lamp glows.", "green", "A cat naps. A lamp glows."),
        ("The kite flies over the man. It is red. The other man sits.", "kite", "A man sits."),
        ("There are a cat and a dog.", "dog", "There is a cat."),
        ("A cat and a dog are playing together.", "dog", "There is a cat."),
        ("A dog lies on a rug. Next to it is a cup.", "dog rug", ""),
        ("A cup, which sits on a saucer, is next to a laptop.", "laptop", "There is a cup and a saucer."),
        ("A man holds a kite. He is smiling.", "kite", "There is a man. He is smiling."),
        ("A dog sits on a bench. It is brown. The bench is old.", "dog", "There is a bench. The bench is old."),
        ("A purple cat is chasing a dog.", "purple dog", "There is a cat."),
        ("A cat sits on a sofa, and a dog lies on the floor.", "dog", "A cat sits on a sofa."),
        ("A bus waits; a dog barks, but a cat sleeps.", "bus dog", "A cat sleeps."),
        ("There is a laptop on the desk, and it is open.", "laptop", ""),
        ("A man with a dog sits on a bench.", "dog", "A man sits on a bench."),
        ("A man sitting on a bench holding an umbrella", "umbrella", "A man sitting on a bench"),
        ("The boy is wearing a shirt and has a hat.", "hat", "The boy is wearing a shirt."),
        ("The sky is clear, with a few clouds visible.", "clouds", "The sky is clear."),
        ("A taxi is flying underneath a green bus.", "flying green", "A taxi is underneath a bus."),
        ('There is a sign that reads "STOP." A car waits.', "STOP", "There is a sign. A car waits."),
        ("A horse pulls a cart. Additionally, the cart is old.", "horse", "There is a cart. The cart is old."),
        ("The things are:\n1. A cup.\n2. A fork.\n3. A bowl.", "fork", "The things are:\n1. A cup.\n2. A bowl."),
        (
            "A cup is here.\n\n### Animals:\n- A **cat**.\n\n### Food:\n- A pie.",
            "cat",
            "A cup is here.\n\n### Food:\n- A pie.",
        ),
        ("A red, white, and blue flag hangs.", "red", "A white and blue flag hangs."),
        ("A red, white, and blue flag hangs.", "white", "A red and blue flag hangs."),
        ("A red, white, and blue flag hangs.", "blue", "A red, white flag hangs."),
        ("A red, white, and blue flag hangs.", "red white blue", "A flag hangs."),
        ("There is only one cat. At least five birds fly.", "one five", "There is a cat. Birds fly."),
        ("There is a cat and two birds.", "cat", "There are two birds."),
        ("It is calm. A man stands between a car and a bus.", "bus", "It is calm. There is a man and a car."),
        ("A **red** bus waits. **Two** dogs run by a **tree**.", "red Two", "A bus waits. Dogs run by a tree."),
        ("* The desk holds a **lamp**, a **mug**, and a **pen**.", "pen", "* The desk holds a lamp and a mug."),
        ("Two men wait. One man has a bag. The other man sits.", "bag", "Two men wait. A man sits."),
        ("Yes, there is a dog in the photo.", "Yes", ""),
        ('{"a": "x", "b": 2, "c": "y"}', "x 2", '{"a": null, "b": null, "c": "y"}'),
        ("一只猫坐在沙发上。旁边有杯子。", "杯子", "一只猫坐在沙发上。"),
    ],
)
def test_cleaned_still_reads_well(text, wrong, expected):
    assert judged(text, lambda said, _: said in wrong.split()).cleaned == expected
    assert judged(text).cleaned == text


def test_cleaned_json_is_json():
    text = json.dumps({"a": "", "b": ['q"r', -1.5, None], "c": {"d": "<b>"}})
    assert json.loads(judged(text, lambda *_: True).cleaned) == {"a": None, "b": [None] * 3, "c": {"d": None}}


WORDS = "A the no not other two one red and or , . with is cat dogs man sits on He 's \" 1. \n - : ** <td> 3 only"


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(WORDS.split(" ")), max_size=16), st.integers(0, 255))
def test_any_text_is_covered_once_and_cleaned(pieces, verdicts):
    answer = judged(" ".join(pieces), lambda _, number: bool(verdicts >> number & 1))
    edges = [edge for span in sorted([*answer.unchecked, *((x.start, x.stop) for x in answer.claims)]) for edge in span]
    assert edges == sorted(edges)
    assert "\0" not in answer.cleaned
    assert answer.cleaned != answer.text or not any(claim.doubtful for claim in answer.claims)
