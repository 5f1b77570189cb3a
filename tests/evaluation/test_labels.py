import pytest

from uqkernels.evaluation.datasets.items import Item
from uqkernels.evaluation.datasets.labels import anls, is_correct
from uqkernels.evaluation.datasets.verdicts import verdict
from uqkernels.text.wording import chosen

SAME = [
    ("Yes.", "yes"), ("Two.", "2"), ("The answer is: a Cat!", "cat"), ("2.50", "2.5"), ("2.0", "2"), (".5", "0.5"),
    ("1,000", "1000"), ("25,8", "25.8"), ("\N{MINUS SIGN}5", "-5"), ("$5", "5"), ("t-shirt", "T shirt"), ("A", "a"),
    ("dont", "don't"), ("5/4", "1.25<OR>=1.25<OR>5/4"), ("x = -5 or x = -1", "-1<AND>-5"), ("猫。", "猫"),
    ("(1, 2)", "(1,2)"), ("[100,200]", "[100, 200]"), ("1,2,3", "1, 2, 3"), ("(1,000)", "1000"), ("U.S.A.", "USA"),
    ("the U. S. A.", "U.S.A"), ("5 p.m.", "5 PM"), ("Ph.D.", "PhD"), ("\u20135", "-5"), ("3\u20134", "3-4"),
    ("0,125", "0.125"), ("1.234,5", "1,234.50"), ("1\u202f200", "1200"), ("1,23,456", "123456"), ("1e-05", "0.00001"),
    ("1.2E+03", "1200"), ("10²", "10^2"), ("5 m²", "5 m2"), ("H₂O", "H2O"), ("1½", "1 1/2"), ("x <= 5", "x≤5"),
    ("y=-x", "y = \u2212x"), ("y = - x", "y = -x"), ("5 €", "€5"), ("50%", "50"), ("90°", "90"), ("+5", "5"),
    ("3\u00d74", "3 x 4"), ("-$5", "$-5"), ("काला।", "काला"), ("Yes 👍", "yes"), ("`cat`", "cat"), ("F-16", "F 16"),
    ("ca\u00adt\u200b", "cat"), ("- cat", "cat"), ('"5"', "$5"), ("١٢", "12"), ("x-ray", "X ray"), ("İzmir", "izmir"),
    ("<think>71? No.</think> 17", "17"), ("71? No.</think>\n\nAnswer: 17", "17"), ("x - y", "x-y"),
    ("So it is \\boxed{17}.", "17"), ("<think>71</think><answer>\\boxed{17}</answer>", "17"),
    ("[THINK]71[/THINK]17", "17"), ("29/03/2018", "2018-03-29"), ("March 29, 2018", "29.3.2018"),
    ("<thinking>71</thinking> 17", "17"), ("<|begin_of_box|>17<|end_of_box|>", "17"), ("y = 2x - 1", "y=2x-1"),
    ("y = x -1", "y = x - 1"), ("(x + 1) / 2", "(x+1)/2"), ("3÷4", "3/4"), ("(1, 2]", "(1,2]"), ("**x = 5**", "x=5"),
    ("x = 5/4", "5/4<AND>x"), ("(x = y - 1)", "x=y-1"), ("\u2212 5", "-5"), ("(2, 1/2)", "(2,1/2)"), ("3-x", "3 - x"),
    ("3-D", "3D"), ("\\boxed{\\text{cat}}", "cat"), ("<THINK>71</THINK> 17", "17"), ("<thought>71</thought>17", "17"),
    ('a "Stop" sign', "stop sign"), ("jack-in-the-box", "jack in the box"), ("the $5 note", "5 note"), ("A4", "a-4"),
    ("A, C", "(A), (C)"), ("a T-shirt", "t shirt"), ("the «Stop» sign", "stop sign"),
]  # fmt: skip
DIFFERENT = [
    ("5", "-5"), ("25", "2.5"), ("10", "100"), ("1", "10"), ("5 4", "5/4"), ("$5", "-$5"), ("not a cat", "cat"),
    ("1 and 5", "-1<AND>-5"), ("-1", "-1<AND>-5"), ("C", "C++"), ("", "cat"), ("?", "!"), ("the", "a"), (">5", "5"),
    ("काला", "केला"), ("เสือ", "เสื้อ"), ("ไม่", "ไม้"), ("பல்", "பால்"), ("\u20135", "5"), ("\u20145", "5"),
    ("0,125", "125"), ("10²", "102"), ("10⁻²", "10²"), ("x²", "x₂"), ("1½", "11/2"), ("≤5", "≥5"), ("≤5", "5"),
    ("<=5", "<5"), ("x ≠ 5", "x = 5"), ("±5", "5"), ("√2", "2"), ("y = -x", "y = x"), ("-x", "x"), ("-(a+b)", "a+b"),
    ("-sin x", "sin x"), ("x+1", "x-1"), ("x/2", "x-2"), ("x*y", "x-y"), ("3\u00d74", "3÷4"), ("$5", "€5"),
    ("5 £", "5 ¥"), ("5%", "$5"), ("5%", "5‰"), ("5'", '5"'), ("5'10", "510"), ("(1,2)", "1.2"), ("A-", "A"),
    ("vitamin A", "vitamin"), ("A♠", "A♥"), ("1.10.2020", "1.1.2020"), ("a → b", "a ← b"), ("3:4", "3/4"),
    ("<think>71? No.</think> 17", "71"), ("<think>17", "17"), ("◁think▷17", "17"), ("y = 3 - x", "y = 3x"),
    ("2(x+1)", "2x+1"), ("(x+1)/2", "(x+1)*2"), ("2π/3", "2π3"), ("y = |x|", "y = x"), ("(1,2]", "[1,2)"), ("-∞", "∞"),
    ("A4", "4"), ("A-1", "1"), ("A, C", "C"), ("A and B", "and B"), ("3-x", "3x"), ("1 - 2x", "1, 2x"), ("|x|", "x"),
    ("\u2013 5", "5"), ("a*b", "x b"),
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


def test_a_date_that_could_be_read_in_two_ways_has_no_label_without_its_order():
    item = Item(0, answers=("2018-03-04",))
    assert [is_correct(item, "04/03/2018", date_order=x) for x in (None, "dmy", "mdy")] == [None, True, False]


def test_choices_that_differ_only_in_a_sign_or_are_letters_or_empty():
    assert [chosen(x, ["$5", "€5", "≤5"]) for x in ("€5", "5", "≤ 5")] == [1, None, 2]
    assert [chosen(x, ["s", "", "b", "f"]) for x in ("B", "C", "b", "f", "")] == [1, 2, 2, 3, None]


@pytest.mark.parametrize(
    ("answer", "truth", "label"),
    [
        ("03/06/2013", "06/03/2018", False), ("3 June 2013", "2013-06-03", True), ("19.60", "19.50", False),
        ("RM 1,234.50", "1234.5", True), ("Room 102", "Room 101", False), ("Rom 101", "Room 101", True),
        ("May 2018", "March 2018", False), ("$5 million", "€5 million", False), ("≤50 kg", "≥50 kg", False),
        ("2019-01-09", "09/01/2019", None), ("5 million", "5 billion", False), ("12 mg", "12 kg", False),
        ("10:30 am", "10:30 pm", False), ("Monday", "Sunday", False), ("fifty", "sixty", False),
        ("1500", "1500 mg", True), ("25°C", "25°F", False),
    ],
)  # fmt: skip
def test_anls_forgives_a_typo_but_not_another_number_or_date(answer, truth, label):
    assert is_correct(Item(0, answers=(truth,)), answer, "anls") is label


@pytest.mark.parametrize("match", ["exact", "contains", "anls"])
def test_only_the_final_answer_is_labelled(match):
    answer = "<think>71? No.</think> 17"
    assert [is_correct(Item(0, answers=(truth,)), answer, match) for truth in ("17", "71")] == [True, False]
    assert is_correct(Item(0, answers=("dog",), choices=("cat", "dog")), "<think>A. Or not?</think>B", match)


@pytest.mark.parametrize(
    ("reply", "right"),
    [
        ("Incorrect. The correct answer is 3.", False), ("The answer isn't correct.", False),
        ("Correct, nothing wrong.", True), ("**Correct**", True), ("Verdict: INCORRECT", False), ("Wrong", False),
        ("Not correct.", False), ("Incorrect. Correct answer: 3", False), ("Incorrect (correct: 3)", False),
        ("Correct. The other options are wrong.", True), ("The answer is not incorrect.", True),
        ("The answer isn\u2019t quite correct", False), ("Partially correct.", False), ("That's correct!", True),
        ("The answer is wrong; 3 would be correct.", False), ("This is not the correct answer.", False),
        ("The reference answer is correct and the given answer is wrong", False), ("Correct: both say 3", True),
        ("Is it correct? The reference says 3, so: Incorrect", False), ("Incorrect because 3 is correct", False),
        ("<think>Incorrect. Or is it?</think>Correct", True), ("<think>Correct.", None), ("Hmm", None),
        ("The correct answer is 3.", None), ("I cannot tell whether it is correct.", None),
        ("Correct answer", True), ('{"verdict": "correct"}', True), ("The answer 3.5 is correct.", True),
        ("The model's answer, 4, is incorrect.", False), ("The answer is correct and nothing is wrong", True),
        ("The answer is far from correct.", False), ("Absolutely correct", True), ("Not quite correct.", False),
        ("❌ Incorrect", False), ('{"correct": false}', False), ('{"correct": true}', True), ("Correct? No.", False),
        ("Incorrect. Correct: yes", False), ("Incorrect.\nCorrect answer\n3", False),
        ("The answer isnt correct", False),
        ('The answer "not visible" is correct.', True), ("The model answered incorrectly.", False),
        ("The answer is incorrect. It would be correct to say 3", False), ("<verdict>Correct</verdict>", True),
        ("The answer is wrong. The reference answer, 3, is correct.", False), ("Correct, no mistakes.", True),
        ("I don't think the answer is correct.", False), ("I wouldn't say it is wrong.", True),
        ("The answer doesn't match so it is incorrect.", False), ("The answer does not differ so it is correct", True),
        ("The answer does not match the reference and is incorrect.", False), ("The answer is not so correct", False),
        ("It's close but not correct.", False), ("The answer is correct in format but wrong in value.", False),
        ("The answer differs from the correct answer.", False), ("The answer is not only correct but full", True),
        ("The answer is wrong because it is 3 that is correct", False), ("None of it is correct.", False),
        ("The model correctly sees the dog but miscounts.", None), ("Incorrect.\nReference: 3 (correct)", False),
        ("Incorrect.\n- Colour: correct\n- Count: 4, not 3", False), ("Correct. Wait, it says 4. Incorrect.", False),
        ("Correct answer\n3\nIncorrect", False),
    ],
)  # fmt: skip
def test_a_judges_verdict(reply, right):
    assert verdict(reply) is right
