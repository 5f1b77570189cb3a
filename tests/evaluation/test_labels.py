import pytest

from uqkernels.evaluation.datasets.items import Item
from uqkernels.evaluation.datasets.labels import anls, chosen, is_correct

SAME = [
    ("Yes.", "yes"), ("Two.", "2"), ("The answer is: a Cat!", "cat"), ("2.50", "2.5"), ("2.0", "2"), (".5", "0.5"),
    ("1,000", "1000"), ("25,8", "25.8"), ("\N{MINUS SIGN}5", "-5"), ("$5", "5"), ("t-shirt", "T shirt"), ("A", "a"),
    ("dont", "don't"), ("5/4", "1.25<OR>=1.25<OR>5/4"), ("x = -5 or x = -1", "-1<AND>-5"), ("猫。", "猫"),
]  # fmt: skip
DIFFERENT = [
    ("5", "-5"), ("25", "2.5"), ("10", "100"), ("1", "10"), ("5 4", "5/4"), ("$5", "-$5"), ("not a cat", "cat"),
    ("1 and 5", "-1<AND>-5"), ("-1", "-1<AND>-5"), ("C", "C++"), ("", "cat"), ("?", "!"), ("the", "a"), (">5", "5"),
]  # fmt: skip


@pytest.mark.parametrize(("answer", "truth"), SAME + DIFFERENT)
def test_normalised_matching(answer, truth):
    assert is_correct(Item(0, answers=(truth,)), answer) is ((answer, truth) in SAME)


@pytest.mark.parametrize(
    ("answer", "index"),
    [("B", 1), ("(b)", 1), ("Answer: C.", 2), ("**B**", 1), ("The answer is (A) 3", 0), ("B. 2", 1), ("1", 2),
     ("A dog", 3), ("a cat", None), ("E", None), ("I think so", None), ("0", None)],
)  # fmt: skip
def test_multiple_choice(answer, index):
    assert chosen(answer, ["3", "2", "1", "dog"]) == index


def test_anls_and_contains():
    assert anls("kitten", " Sitting") == pytest.approx(1 - 3 / 7)
    document = Item(0, answers=("abcd",), match="anls")
    assert [is_correct(document, x) for x in ("abcx", "abxx")] == [True, False]
    assert [is_correct(Item(0, answers=("2",)), x, "contains") for x in ("I see two.", "I see 22")] == [True, False]
    assert is_correct(Item(0), "x") is None and is_correct(Item(0, answers=("x",), correct=False), "x") is False
