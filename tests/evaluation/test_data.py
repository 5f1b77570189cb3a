import io
import json
import tracemalloc
from dataclasses import replace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.evaluation.conftest import photo, write_lines
from uqkernels import InputError
from uqkernels.evaluation.datasets.data import DataSet
from uqkernels.evaluation.datasets.items import Item
from uqkernels.evaluation.datasets.labels import is_correct
from uqkernels.evaluation.run.runner import Run

photo(0).save(_file := io.BytesIO(), "PNG")
PNG = _file.getvalue()


def read(path, **options):
    return list(DataSet(str(path), **options))


def parquet(path, rows):
    pq.write_table(pa.Table.from_pylist(rows), path)
    return path


CSV = "id,image,question,answers,choices,boxes,kind\n"
CSV += 'q,a.png,"Café, or tea?",B,"[""tea"", ""café""]","[[1, 2, 30, 40]]",x\n'


@pytest.mark.parametrize(
    "text",
    [
        CSV,
        "\ufeff" + CSV.replace("\n", "\r\n"),
        "My questions,,\n\n" + CSV + ",,,,,,\n",
        "ID; Image; QUESTION ;Answers;Choices;Boxes;Kind\nq;a.png;Café, or tea? ;Café;['tea', 'café'];[1, 2, 30, 40];x",
        CSV.replace("é", "e\u0301"),
    ],
)
def test_csv_as_people_save_it(tmp_path, text):
    (path := tmp_path / "data.CSV").write_bytes(text.encode())
    known = {"boxes": ((1, 2, 31, 42),), "columns": {"kind": "x"}}
    assert read(path) == [Item("q", (tmp_path / "a.png",), "Café, or tea?", ("café",), ("tea", "café"), **known)]
    assert read(path)[0].prompt() == "Café, or tea?\nA. tea\nB. café\nAnswer with the letter."


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"question": " "}, "no 'question'"),
        ({"image": 3}, "path or embedded"),
        ({"correct": True}, "no 'answer'"),
        ({"answer": "a", "correct": "maybe"}, "true or false"),
        ({"choices": ["a", "b"], "answers": [1]}, "neither one of the choices"),
        ({"choices": "a; b"}, "must be a list"),
        ({"answers": "['a' 'b' ... 'z']"}, "must be a list"),
        ({"answers": "#N/A"}, "spreadsheet's error"),
        ({"answers": "[cat, dog]"}, "must be a list"),
        ({"boxes": [[1, 2, 3]]}, "four numbers"),
        ({"boxes": [[0.1, 0.2, 0.3, 0.4]]}, "in pixels"),
        ({"Question": "Why?"}, "letter case"),
    ],
)
def test_a_bad_record_names_its_line_and_cause(tmp_path, change, reason):
    (item,) = read(write_lines(tmp_path / "data.jsonl", [{"image": "a.png", "question": "What?"} | change]))
    assert item.error.startswith("line 1") and reason in item.error


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        ("a.csv", b'image,question\na.png,"Why?\n', "not valid CSV"),
        ("a.csv", b"image,question\na.png,Why, then?\n", "more cells"),
        ("a.csv", b"image,prompt\na.png,Why?\n", "--column question="),
        ("a.jsonl", b'{"image": "a.png", "question": "Why?"}', "--images"),
        ("a.jsonl", b"\n", "is empty"),
        ("a.parquet", b"text", "as Parquet"),
        ("a.xlsx", b"", "as an Excel workbook"),
        ("a.xls", b"", "cannot tell the format"),
    ],
)
def test_a_file_with_nothing_to_score_is_refused(tmp_path, name, content, reason):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=reason):
        DataSet(str(tmp_path / name)).survey()


def test_hugging_face_data_with_renamed_columns_and_class_labels(tmp_path):
    import datasets

    features = {
        "photo": datasets.Image(),
        "q": datasets.Value("string"),
        "answer": datasets.ClassLabel(names=["no", "yes"]),
    }
    data = datasets.Dataset.from_dict({"photo": [photo(0)], "q": ["Red?"], "answer": [1]}, datasets.Features(features))
    datasets.DatasetDict(train=data.select([0, 0]), test=data).save_to_disk(tmp_path / "saved")
    data.to_parquet(tmp_path / "data.parquet")
    columns = {"image": "photo", "question": "Q", "answers": "answer"}
    for name in ("saved", "data.parquet"):
        (item,) = read(tmp_path / name, columns=columns)
        assert replace(item, images=()) == Item(0, question="Red?", answers=("yes",))
        assert item.load().images[0].tobytes() == photo(0).tobytes()
    assert len(read(tmp_path / "saved", columns=columns, split="train")) == 2


@pytest.mark.parametrize("name", ["data.json", "data.jsonl"])
def test_a_json_list_and_json_lines_are_read_under_either_name(tmp_path, name):
    rows, path = [{"image": "a.png", "question": "Why?"}] * 2, tmp_path / name
    expected = read(write_lines(path, rows))
    path.write_text(json.dumps(rows, indent=1))
    assert read(path) == expected == [Item(n, (tmp_path / "a.png",), "Why?") for n in (0, 1)]


def test_vilp(tmp_path):
    row = {"question": "Q?"} | {f"image{n}": PNG for n in (1, 2, 3)} | {f"answer{n}": n + 3 for n in (1, 2, 3)}
    items = read(path := parquet(tmp_path / "ViLP.parquet", [row, row]))
    expected = [("0-1", ("4",), "factual"), ("0-2", ("5",), "counterfactual")]
    assert [(x.id, x.answers, x.columns["kind"]) for x in items[:2]] == expected
    assert len(items) == 4 and len(read(path, layout="vilp-all")) == 6 and items[0].load().images[0].size == (48, 40)


def test_mm_vet(tmp_path):
    row = {"question": "x?", "answer": "-1<AND>-5"}
    (path := tmp_path / "mm-vet.json").write_text(
        json.dumps({"v1_0": row | {"imagename": "v1_0.png", "capability": ["ocr", "math"]}}, indent=1)
    )
    hub = row | {"question_id": "v1_0", "image": {"bytes": PNG, "path": "x"}, "capability": "ocr,math"}
    (one,), (other,) = read(path), read(parquet(tmp_path / "test.parquet", [hub]))
    assert one.images == (tmp_path / "images/v1_0.png",) and replace(one, images=(PNG,)) == other
    assert (one.id, one.answer, one.answers, one.columns) == ("v1_0", None, ("-1<AND>-5",), {"kind": "math,ocr"})


def test_visual_cot(tmp_path):
    for folder in ("textvqa", "docvqa"):
        (tmp_path / "cot" / folder).mkdir(parents=True)
        (tmp_path / "cot" / folder / "a.png").write_bytes(PNG)
    row = {"question": "Q?", "answer": "abcd", "image": "a.png", "width": 200, "height": 100}
    turns = ["<image>\nQ? Please provide the bounding box coordinate of the region.", "[0, 0, 1, 1]", "<image>", "abcd"]
    rows = [
        row | {"dataset": "textcap", "bboxs": [[50, 50, 300, 100], [9, 9, 3, 3]]},
        row | {"dataset": "docvqa", "bboxs": [], "possible_answers": ["abcd", "e"]},
        {
            "question_id": 7,
            "image": ["cot/docvqa/a.png", "cot/docvqa/a.png###[12, 20, 48, 40]"],
            "conversations": [{"from": "human", "value": turn} for turn in turns],
        },
    ]
    scene, document, benchmark = read(write_lines(tmp_path / "cot.jsonl", rows))
    assert scene.load().boxes == benchmark.load().boxes == [(0.25, 0.5, 1, 1)]
    assert (scene.match, document.match, benchmark.match) == ("exact", "anls", "anls")
    assert document.answers == ("abcd", "e") and (benchmark.id, benchmark.question) == (7, scene.question)


def test_cv_bench(tmp_path):
    prompt = "How many?\n(A) 3\n(B) 2\n(C) 1"
    row = {"idx": 5, "image": {"bytes": PNG}, "question": "How many?", "prompt": prompt, "task": "Count", "bbox": None}
    (item,) = read(parquet(tmp_path / "test_2d.parquet", [row | {"choices": ["3", "2", "1"], "answer": "(C)"}]))
    assert (item.id, item.columns["kind"], item.prompt()) == (5, "Count", prompt + "\nAnswer with the letter.")
    assert [is_correct(item, answer) for answer in ("C", "1", "3", "(A)")] == [True, True, False, False]


def test_ten_times_the_items_take_no_more_memory_to_read_write_and_resume(tmp_path):
    def score(jobs):
        for items, _ in jobs:
            yield [{"id": x.id, "scores": {}, "item": x.fingerprint(), "settings": {}, "methods": {}} for x in items]

    def peak(count):
        path = write_lines(tmp_path / f"{count}.jsonl", [{"image": "a.png", "question": "Why? " * 200}] * count)
        tracemalloc.start()
        for limit in (count // 2, None):
            summary = Run(tmp_path / f"{count}.out", DataSet(str(path), limit=limit), score, {}, {}).finish()
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert summary.items == count
        return most

    assert peak(60) + 200_000 > peak(600)  # to hold the 540 more questions would take 540 kB
