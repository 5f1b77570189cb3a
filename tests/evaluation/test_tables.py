"""Tables as spreadsheets, pandas and published data sets write them."""

import contextlib
import csv
import datetime
import io
import json
import re
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pytest
import xlsxwriter

from tests.evaluation.conftest import photo, questions, write_lines
from tests.evaluation.test_data import read
from uqkernels import Calibration, InputError
from uqkernels.cli import main
from uqkernels.errors import InputWarning
from uqkernels.evaluation.datasets.labels import is_correct
from uqkernels.evaluation.datasets.matching_data import read_cases
from uqkernels.files import sheets
from uqkernels.tlc import Concepts

pytestmark = pytest.mark.filterwarnings("error::uqkernels.errors.InputWarning")
ROWS = [
    ["image", "question", "answers"],
    ["a.png", 'Is the café\u2019s sign 12" wide,\nor more?', "€5"],
    ["b.png", "¿Qué señal?", '["“Stop”", "Alto"]'],
]
EXPECTED = [(ROWS[1][1], ("€5",)), (ROWS[2][1], ("“Stop”", "Alto"))]
ACCOUNTS = '_($* #,##0.00_);_($* (#,##0.00);_($* "-"??_);_(@_)'


def asked(path, **options):
    return [item.error or (item.question, item.answers) for item in read(path, **options)]


def workbook(path, **named_rows):
    with xlsxwriter.Workbook(path) as book:
        for name, rows in named_rows.items():
            sheet = book.add_worksheet(name)
            for number, row in enumerate(rows):
                sheet.write_row(number, 0, row)
    return path


def saved(path, rows, encoding="utf-8", **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows(rows)
    path.write_bytes(text.getvalue().encode(encoding))
    return path


def test_excels_own_saves(tmp_path):
    assert asked(workbook(tmp_path / "a.xlsx", notes=[["Read me"]], data=[["A title"], [], *ROWS])) == EXPECTED
    assert asked(saved(tmp_path / "a.txt", ROWS, "utf-16", delimiter="\t")) == EXPECTED
    assert asked(saved(tmp_path / "a.csv", ROWS, "utf-8-sig", delimiter=";")) == EXPECTED
    assert asked(saved(tmp_path / "a.csv", ROWS, "cp1252")) == EXPECTED


def test_the_other_files_may_be_unicode_text_too(tmp_path):
    (path := tmp_path / "a.jsonl").write_text('{"image": "a.png", "question": "Café?"}\n', "utf-16")
    assert asked(path) == [("Café?", ())]
    path.write_text("café, bistró\n", "utf-16")
    assert Concepts.load(path).named("bistró") == "café"
    path.write_text("[" * 100_000)
    with pytest.raises(InputError, match=r"not a calibration file.*nested too deeply"):
        Calibration.load(path)


def test_a_workbooks_cells_are_read_as_they_are_shown(tmp_path):
    cells = [(2.0, "General"), (0.1 + 0.2, "General"), (1e-5, "General"), (0.25, "0%"), (7, "000")]
    cells += [(datetime.date(2018, 3, 29), "dd/mm/yy"), (True, "General"), ("=1+1", "General")]
    (book := openpyxl.Workbook()).active.append(ROWS[0])
    for value, shape in cells:
        book.active.append(["a.png", "Q", value])
        book.active.cell(book.active.max_row, 3).number_format = shape
    book.save(tmp_path / "a.xlsx")
    *items, formula = read(tmp_path / "a.xlsx")
    assert [item.answers[0] for item in items] == ["2", "0.3", "0.00001", "25%", "007", "2018-03-29", "True"]
    assert "row 9: it has a formula that was never computed" in formula.error


def test_a_workbooks_times_and_percentages_are_read_as_they_were_typed(tmp_path):
    cells = [
        (datetime.time(10, 30), "h:mm", "10:30"), (datetime.time(15, 30), "h:mm\\ AM/PM", "3:30 PM"),
        (datetime.time(1, 2), "[$-F400]h:mm:ss", "1:02:00"), (datetime.time(0, 12, 5), "mm:ss", "12:05"),
        (25.5 / 24, "[h]:mm", "25:30"), (datetime.datetime(2018, 3, 29, 10, 30), "m/d/yy h:mm", "2018-03-29 10:30"),
        (datetime.date(2018, 5, 1), "mmm-yy", "May 2018"), (datetime.date(2026, 3, 5), "d-mmm", "5 March"),
        (datetime.date(2018, 5, 1), "d-mmm-yy", "2018-05-01"), (0.25, "0.0%_);[Red]\\(0.0%\\)", "25.0%"),
        (datetime.date(2026, 11, 1), "mm/yyyy", "11/2026"), (41012200, "00000-0000", "04101-2200"),
        (0.75, "# ?/?", "3/4"), (1.5, "# ?/?", "1 1/2"), (2.675, "0.00", "2.68"), (12, '0 "kg"', "12 kg"),
        (datetime.datetime(2018, 3, 29, 10, 30), "dd/mm/yy", "2018-03-29"),
        (datetime.datetime(2018, 3, 29, 10, 30), "h:mm", "10:30"), (datetime.date(2018, 3, 29), "dddd", "Thursday"),
        (datetime.date(2018, 3, 29), "[$-F800]dddd\\,\\ mmmm\\ dd\\,\\ yyyy", "2018-03-29"),
        (-7, ACCOUNTS, "$(7.00)"), (0, ACCOUNTS, "0"), (4006381333931, "0.00E+00", "4006381333931"),
        (-7, "#,##0_);(#,##0)", "-7"), (-7, "0.00;[Red]0.00", "-7.00"), (0, '0.00 "zł";-0.00 "zł";"-"?? "zł"', "0"),
        (datetime.datetime(2018, 3, 29, 10, 30), "dd.mm.yyyy hh.mm", "2018-03-29 10:30"),
        (datetime.date(2018, 3, 29), '[$-411]ggge"年"m"月"d"日"', "2018-03-29"), (-1.5, "[h]:mm", "-36:00"),
        (datetime.date(2018, 5, 1), "[$-409]mmm\\-yy;@", "May 2018"), (datetime.time(0, 3, 5), 47, "03:05.0"),
        (25, "0\\%", "25%"), ("one\r\ntwo", "General", "one\ntwo"),
    ]  # fmt: skip
    with xlsxwriter.Workbook(path := tmp_path / "a.xlsx") as book:
        (sheet := book.add_worksheet()).write_row(0, 0, ROWS[0])
        for number, (value, shape, _) in enumerate(cells, 1):
            sheet.write_row(number, 0, ["a.png", "Q", value], book.add_format({"num_format": shape}))
    assert [item.answers[0] for item in read(path)] == [typed for *_, typed in cells]


def test_a_merged_cell_counts_in_each_of_its_rows(tmp_path):
    (book := openpyxl.Workbook()).active.append(["question"])  # a title
    for row in (ROWS[0], ["a.png", "Q1", "x"], [None, "Q2"], [], ["b.png", "Q3"]):
        book.active.append(row)
    for cells in ("A1:C1", "A3:A5", "B4:B5", "C3:C5"):
        book.active.merge_cells(cells)
    book.save(tmp_path / "a.xlsx")
    found = [(item.images[0].name, item.question, item.answers) for item in read(tmp_path / "a.xlsx")]
    assert found == [("a.png", "Q1", ("x",)), ("a.png", "Q2", ("x",)), ("b.png", "Q3", ())]


def test_a_strict_workbook_is_read_and_a_locked_one_is_named(tmp_path):
    path, usual_names = tmp_path / "b.xlsx", r"schemas.openxmlformats.org/(spreadsheetml|officeDocument)/2006"
    with zipfile.ZipFile(workbook(tmp_path / "a.xlsx", data=ROWS)) as usual, zipfile.ZipFile(path, "w") as strict:
        for name in usual.namelist():
            text = usual.read(name).decode().replace("<workbook ", '<workbook conformance="strict" ')
            text = text.replace("<workbookPr ", '<workbookPr dateCompatibility="0" ')
            strict.writestr(name, re.sub(usual_names, r"purl.oclc.org/ooxml/\1", text))
    assert asked(path) == EXPECTED
    path.write_bytes(bytes.fromhex("d0cf11e0a1b11ae1") + bytes(504))
    with pytest.raises(InputError, match="has a password"):
        read(path)


def test_pandas_csv_of_fields(tmp_path):
    fields = [{"shop": "Joe's, Inc", "total": np.float64(9.5), "date": None, "tax": float("nan")}, ["shop"]]
    pd.DataFrame({"image": "a.png", "fields": fields}).to_csv(tmp_path / "a.csv")
    first, second = read(tmp_path / "a.csv")
    assert first.fields == {"shop": "Joe's, Inc", "total": "9.5", "date": None, "tax": None}
    assert second.fields == {"shop": None}


def test_the_model_is_asked_with_ordinary_spaces(tmp_path):
    (item,) = read(saved(tmp_path / "a.csv", [ROWS[0], ["a.png", "How\xa0many?", "2"]]))
    assert item.prompt() == "How many?"


def test_a_second_sheet_is_not_skipped_in_silence(tmp_path):
    path = workbook(tmp_path / "a.xlsx", one=ROWS[:2], two=ROWS[::2])
    with pytest.warns(InputWarning, match="'one' was read, and not 'two'"):
        assert asked(path) == EXPECTED[:1]
    assert asked(path, subset="two") == EXPECTED[1:]


def test_a_workbook_past_the_limits_is_refused(tmp_path, monkeypatch):
    path = workbook(tmp_path / "a.xlsx", data=ROWS)
    with zipfile.ZipFile(path, "a", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("xl/worksheets/sheet2.xml", bytes(sheets.MAX_UNPACKED_BYTES))
    with pytest.raises(InputError, match="limit of 100 MB"):
        read(path)
    with xlsxwriter.Workbook(path) as book:
        book.add_worksheet().write(1_000_000, 16_000, "far away")
    monkeypatch.setattr(sheets, "MAX_CELLS", 1000)
    with pytest.raises(InputError, match="limit of 1,000 cells"):
        read(path)


@pytest.mark.parametrize(
    "rows",
    [
        [("Sign?", '"Stop'), ("Colour?", "red"), ("Width?", '12"')],
        [('"Stop', '12"'), ("Colour?", "red")],
        [('"Stop" or "Go"?', '"Go"'), ("Width?", '12"')],
        [("Sign?", '"Stop'), ("Colour?", "red")],
    ],
)
def test_quotes_in_an_unquoted_tsv_are_text(tmp_path, rows):
    (path := tmp_path / "a.tsv").write_text("image\tquestion\tanswers\n" + "".join(f"a\t{q}\t{a}\n" for q, a in rows))
    expected = [(question, (answer,)) for question, answer in rows]
    assert asked(path) == expected
    assert asked(saved(path, [ROWS[0], *(["a", *row] for row in rows)], delimiter="\t")) == expected


def test_stray_quotes_in_a_ragged_tsv_never_join_rows_in_silence(tmp_path):
    lines = ["image\tquestion\tanswers", 'a\tSign?\t"Stop', "b\tColour?\tred", 'c\tWidth?\t12"', "Total: 3 rows"]
    (path := tmp_path / "a.tsv").write_text("\n".join(lines))
    assert asked(path)[:3] == [("Sign?", ('"Stop',)), ("Colour?", ("red",)), ("Width?", ('12"',))]
    path.write_text("\n".join(lines).replace("red", "red\ta note"))
    with pytest.warns(InputWarning, match="line 4: a quoted cell runs over lines"):
        read(path)


def test_a_quoted_tab_stays_in_its_cell_and_a_csvs_stray_quotes_are_refused(tmp_path):
    assert asked(saved(tmp_path / "a.tsv", [ROWS[0], ["a", "x\ty", "z"]], delimiter="\t")) == [("x\ty", ("z",))]
    (path := tmp_path / "a.csv").write_text('image,question,answers\na,Sign?,"Stop\nb,Width?,12"\n')
    with pytest.raises(InputError, match="line 3: a quoted cell runs over lines"):
        read(path)


@pytest.mark.parametrize("kind", [np.array, list, tuple, lambda x: list(np.array(x)), lambda x: np.array(x, object)])
def test_pandas_csv_of_lists(tmp_path, kind):
    answers = [["men's room", "toilet"], ["a, b", "c' 'd", 'the "e"', "[f]"], [f"answer {n}" for n in range(30)]]
    pd.DataFrame({"image": "a.png", "question": "Q", "answers": list(map(kind, answers))}).to_csv(tmp_path / "a.csv")
    assert [list(item.answers) for item in read(tmp_path / "a.csv")] == answers


def test_pandas_csv_of_numbers_boxes_and_objects(tmp_path):
    boxes = np.array([[1, 2, 30, 40], [5, 6, 70, 80]], np.float32)
    (nested := np.empty(2, object))[:] = list(boxes)  # as pandas reads Parquet
    answers = [np.array([1, -2]), np.array([{"answer": "1"}, {"answer": "-2"}])]
    pd.DataFrame({"image": "a", "question": "Q", "answers": answers, "boxes": [boxes, nested]}).to_csv(
        tmp_path / "a.csv"
    )
    assert [(x.answers, x.boxes) for x in read(tmp_path / "a.csv")] == [
        (("1", "-2"), ((1, 2, 31, 42), (5, 6, 75, 86)))
    ] * 2


def test_a_json_number_is_written_out_and_a_repeated_name_is_refused(tmp_path):
    (path := tmp_path / "a.jsonl").write_text(
        '{"image": "a", "question": "Q", "answers": [0.00001, 1e23, 2.0]}\n{"answers": 1, "answers": 2}'
    )
    item, repeated = read(path)
    assert item.answers == ("0.00001", "1" + "0" * 23, "2") and is_correct(item, "0.00001")
    assert "'answers' is there twice" in repeated.error


@pytest.mark.parametrize("more", [{"question": "Q", "answers": ["b"]}, {"prompt": "Q", "answer": "(C)"}])
def test_an_empty_choice_keeps_its_letter(tmp_path, more):
    (item,) = read(write_lines(tmp_path / "a.jsonl", [{"image": "a", "choices": ["s", "", "b", "f"], **more}]))
    assert [is_correct(item, letter) for letter in "ABCD"] == [False, False, True, False]
    assert item.lists_choices or "A. s\nB. \nC. b\nD. f" in item.prompt()


@pytest.mark.parametrize("ours", ["answers", "question", "image"])
def test_a_misspelt_column_is_refused(run, tmp_path, ours):
    data = saved(tmp_path / "a.csv", [["image", "question", "truth"], ["a.png", "Q", "x"]])
    error = run(data, "--column", f"{ours}=thruth", status=2)
    assert "thruth" in error and "It has image, question, truth" in error and not (tmp_path / "out.jsonl").exists()


def test_labels_that_would_be_useless_get_a_warning_before_the_model_loads(command, tmp_path):
    def errors(rows, *options):
        data = write_lines(tmp_path / "a.jsonl", [{"image": "a.png", "question": "Q"} | row for row in rows])
        return command("run", data, "--out", tmp_path / "out.jsonl", "--model", tmp_path, *options, status=2)

    photo(0).save(tmp_path / "a.png")
    assert "--column answers=answer" in errors([{"answer": "2"}])
    assert "need a judge" in errors([{"answer": "-1<AND>-5", "capability": ["math"]}])
    assert "need a judge" in errors([{"answers": "It is funny because the cat is wearing a hat."}])
    for rows, options in [
        ([{"answer": "2"}], ["--column", "answers=answer"]),
        ([{"answer": "2", "correct": True}, {"answer": "2"}], []),
        ([{"answer": "2", "capability": ["math"]}], ["--match", "contains"]),
    ]:
        assert "warning" not in errors(rows, *options)


def test_pope(tmp_path):
    row = {"question_id": 1, "image": "a.jpg", "text": "Is there a snowboard in the image?", "label": "yes"}
    hub = {
        "question_id": 2,
        "image": "a.jpg",
        "image_source": "a",
        "question": "Q",
        "answer": "no",
        "category": "random",
    }
    yes, no = read(write_lines(tmp_path / "coco_pope_random.json", [row, hub]))
    assert (yes.id, yes.prompt(), no.answer, no.columns["kind"]) == (1, row["text"], None, "random")
    said = {
        "Yes, there is a snowboard.": True,
        "There is one. It is not red.": True,
        "A notebook and a snowboard": True,
    }
    said |= {"No, there is none.": False, "There is no snowboard": False, "I do not see one": False, "**NO**": False}
    for answer, is_yes in said.items():
        assert (is_correct(yes, answer), is_correct(no, answer)) == (is_yes, not is_yes), answer
    assert is_correct(yes, "<think>Is there") is False


def test_visual_cots_own_data_set_and_dropped_boxes(command, model_folder, tmp_path):
    (tmp_path / "cot/textvqa").mkdir(parents=True)
    photo(0).save(tmp_path / "cot/textvqa/a.png")
    turns = [{"from": "human", "value": "Q?"}, {"from": "gpt", "value": "x"}]
    rows = [
        {"dataset": "textcap", "question_id": 1, "image": ["cot/textvqa/a.png", f"a###{box}"], "conversations": turns}
        for box in ([1, 1, 20, 20], [100, 100, 200, 200])
    ]
    data, out = write_lines(tmp_path / "a.jsonl", rows), tmp_path / "out.jsonl"
    assert "1 boxes were dropped" in command("run", data, "--out", out, "--model", model_folder, "--max-new-tokens", 1)
    found = [json.loads(line) for line in out.read_text().splitlines()]
    assert [(row["columns"]["kind"], row.get("dropped_boxes")) for row in found] == [("textcap", None), ("textcap", 1)]


def test_caption_pairs_may_be_a_table(tmp_path):
    photo(0).save(tmp_path / "a.png")
    rows = [["image", "caption", "negative_caption"], ["a.png", "a cat", "a dog"]]
    expected = read_cases(write_lines(tmp_path / "a.jsonl", [dict(zip(*rows, strict=True))]))
    assert read_cases(saved(tmp_path / "a.csv", rows)) == read_cases(workbook(tmp_path / "a.xlsx", a=rows)) == expected


def test_control_characters_in_a_path_are_escaped(command, model_folder, tmp_path):
    data = write_lines(tmp_path / "a.jsonl", [*questions(tmp_path, 1), {"image": "\x1b[2J\u202e.png", "question": "Q"}])
    options = ("--out", tmp_path / "\x1b[2J.jsonl", "--model", model_folder, "--max-new-tokens", 1)
    for printed in (
        command("run", data, *options),
        command("ask", "\x1b[2J.png", "Q", status=2),
        command("caption", tmp_path / "0.png", *options, "--overwrite", "--beams", 2),
    ):
        assert r"\x1b[2J" in printed and not set(printed) & set("\x1b\u202e")


def test_output_that_the_locale_cannot_spell_is_escaped(model_folder, tmp_path):
    data = write_lines(tmp_path / "a.jsonl", questions(tmp_path, 1))
    with contextlib.redirect_stdout(pipe := io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True)):
        assert (
            main(
                [
                    "run",
                    str(data),
                    "--out",
                    f"{tmp_path}/é.jsonl",
                    "--model",
                    str(model_folder),
                    "--max-new-tokens",
                    "1",
                ]
            )
            == 0
        )
    assert rb"\xe9.jsonl" in pipe.buffer.getvalue()


def test_small_numbers_reach_the_model_as_stored_results_have_them(tmp_path):
    row = {"image": "a", "question": "Q", "choices": [1e-05, 0.5, 2.0], "answers": [1e-05], "answer": 1e-05}
    (tmp_path / "data.jsonl").write_text(json.dumps(row))
    (item,) = read(tmp_path / "data.jsonl")
    assert (item.choices, item.answers, item.answer) == (("1e-05", "0.5", "2"), ("1e-05",), "1e-05")
