import functools

import pytest

from uqkernels.evaluation.datasets.labels import matches
from uqkernels.evaluation.datasets.values import same_value

pytestmark = pytest.mark.smoke


@pytest.mark.parametrize(
    ("said", "truth", "same"),
    [
        ("RM 9.50", "9.5", True),
        ("$1,234.50", "1.234,50", True),
        ("1 234,5 €", "1234.50", True),
        ("1,23,456.00", "123456", True),
        ("9,50", "9.50", True),
        (".5", "0.50", True),
        ("-$5", "\u22125.00", True),
        ("0", "0.00", True),
        ("-5", "5", False),
        ("95.0", "9.50", False),
        ("1,234", "1.234", False),
        ("€5", "$5", False),
        ("7", "007", False),
        ("9.50 9.50", "9.50", False),
        ("A12", "B12", False),
        ("9" * 10_000, "9", False),
        ("29 Mar 2018", "2018-03-29", True),
        ("March 29th, 2018", "29/03/18", None),  # or the 18th of March 2029
        ("March 29th, 2018", "29/03/2018", True),
        ("05-AUG-2017", "5 august 2017", True),
        ("04/22/2018", "22.04.2018", True),
        ("9/1/19", "09-01-2019", True),
        ("01/09/2019", "09/01/2019", False),
        ("09/01/2018", "09/01/2019", False),
        ("09/01/1919", "09/01/2019", False),
        ("2019-01-09", "09/01/2019", None),
        ("2019-02-09", "09/01/2019", False),
        ("2018-03-17", "18-03-2017", False),
        ("29 Mar 18", "29 MAR 2018", True),
        ("31/02/2019", "03/03/2019", False),
        ("Mr D.I.Y. (Johor) Sdn. Bhd.", "MR DIY JOHOR SDN BHD", True),
        ("LOT 1851", "LOT 1851-A", False),
        ("JALAN 32", "JALAN 3/2", False),
        ("किताब", "कताब", False),
        ("", "", True),
        ("x", "", False),
        ("-5 kg", "5 kg", False),
        ("04MAR2018", "04 MAR 2018", True),
        ("US$5", "5", True),
        ("\u20135", "-5.00", True),
        ("10²", "102", False),
        ("y = -x", "y = x", False),
        ("LOT 1851 -A", "LOT 1851-A", True),
        ("1.2 kg", "1/2 kg", False),
        ("1-2 kg", "1/2 kg", False),
        ("1,2kg", "1.2 kg", True),
        ("\u00bd kg", "1/2 kg", True),
        ("7 kg", "(7 kg)", False),
        ("5%", "5%-", False),
        ("5 kg", ".5 kg", False),
        ("0.5 kg", ".5 kg", True),
        ("7", "7.-", True),
        ("500", "500/-", True),
        ("11-2026", "11/2026", True),
        ("12.5%", "12.50%", True),
        ("25%", "25.0%", True),
        ("1%", "10%", False),
        ("7", "7.00 zł", True),
        ("7", "R$ 7.00", True),
        ("03.1234.5678", "03-1234 5678", True),
        ("LOT 5,JALAN 7", "LOT 5 JALAN 7", True),
    ],
)
def test_values(said, truth, same):
    assert same_value(said, truth) is same


@pytest.mark.parametrize("debit", ["7.00-", "(7.00)", "$7.00-", "($7.00)", "$(7.00)", "7,00- \u20ac", "(7.00) USD"])
def test_a_debit_is_negative(debit):
    for same in (same_value, *(functools.partial(matches, match=rule) for rule in ("exact", "anls"))):
        assert not same("7.00", debit) and not same(debit, "7.00") and same("-7", debit) and same(debit, "-7.00")
    assert not matches("It is 7.00", debit, "contains") and matches("It is -7.00.", debit, "contains")
    assert matches("(7)", "7", "exact") and not matches("1.2 kg", "1/2 kg", "exact")


@pytest.mark.parametrize(
    ("debit", "size"),
    [
        ("(7.5%)", "7.5%"), ("(7.5)%", "7.5%"), ("7%-", "7%"), ("7.00- kg", "7.00 kg"), ("(7.00) kg", "7.00 kg"),
        ("(7.00 kg)", "7.00 kg"), ("(R$ 7,00)", "R$ 7,00"), ("7,00- zł", "7,00 zł"),
    ],
)  # fmt: skip
def test_a_debit_with_a_unit_is_negative(debit, size):
    for same in (same_value, *(functools.partial(matches, match=rule) for rule in ("exact", "anls", "contains"))):
        assert not same(size, debit) and same(f"-{size}", debit) and same(debit, debit)


def test_a_spreadsheets_number_for_a_date_is_that_day():
    for same in (same_value, functools.partial(matches, match="exact")):
        assert same("29 March 2018", "43188") and same("43188", "43188") and not same("30 March 2018", "43188")


def test_a_date_order_settles_only_what_is_ambiguous():
    assert [same_value("2019-01-09", "09/01/2019", date_order=x) for x in ("dmy", "mdy")] == [True, False]
    assert same_value("2018-04-22", "22/04/2018", date_order="mdy")


def test_a_loose_match_never_forgives_a_digit():
    assert same_value("Dion Realis", "DION REALTIES", "anls")
    assert not same_value("19.60", "19.50", "anls") and not same_value("12/01/2018", "12/01/2019", "anls")
