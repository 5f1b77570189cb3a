"""The reader and the writer that the commands share, through the commands that use them."""

import json

import filelock
import pytest

from tests.evaluation.conftest import photo, read_lines, write_lines

ROWS = [{"image": "a.png", "caption": "A cat, and a dog"}, {"image": "b.png", "caption": "A bus"}]
LINES = "".join(json.dumps(row) + "\n" for row in ROWS)


@pytest.fixture
def chair(command, tmp_path):
    def call(name, content, truth='{"a.png": ["cat"], "A.png": [], "b.png": ["bus"]}', status=0):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        (tmp_path / "truth.json").write_text(truth)
        printed = command("chair", tmp_path / name, "--truth", tmp_path / "truth.json", "--json", status=status)
        return printed if status else json.loads(printed)

    return call


@pytest.mark.parametrize(
    ("name", "content"),
    [
        *((name, LINES) for name in ("c.jsonl", "c.json", "c.txt", "c.csv")),
        ("c.jsonl", "\n" * 200 + json.dumps(ROWS, indent=1)),
        ("c.json", json.dumps(dict(zip("xy", ROWS, strict=True)))),
        ("c.csv", "\ufeffMy captions\r\n\r\nImage;Caption\r\na.png;A cat, and a dog\r\n;\r\nb.png;A bus\r\n"),
        ("c.csv", '```csv\nImage Id,Caption\na.png,"A cat, and a dog"\nb.png,A bus\n```\n'),
        ("c.tsv", "caption\timage\nA cat, and a dog\ta.png\nA bus\tb.png"),
    ],
    ids=lambda value: value if len(value) < 8 else "",
)
def test_every_format_gives_the_same_captions(chair, name, content):
    report = chair(name, content)
    assert (report["captions"], report["chair_s"], report["words_per_caption"]) == (2, 50, 3.5)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("c.json", "[" * 100_000, "nested too deeply"),
        ("c.jsonl", LINES + '{"a":' * 100_000, "line 3: it is not valid JSON (nested too deeply)"),
        ("c.json", f'[{{"image_id": {"1" * 5000}}}]', "too many digits"),
        ("c.jsonl", '{"image": "a.png", "caption": "x", "Caption": "y"}', "line 1: two of its names differ"),
        ("c.jsonl", LINES.replace("cat", "café").encode("cp1252"), "not UTF-8"),
        ("c.csv", "image,caption\na.png,A cat, and a dog\n", "line 2: it has more cells"),
        ("c.csv", "", "c.csv is empty"),
    ],
    ids=["deep", "deep line", "long number", "repeated name", "encoding", "unquoted comma", "empty"],
)
def test_an_unreadable_file_gets_one_line(chair, name, content, message):
    error = chair(name, content, status=2)
    assert message in error and error.count("\n") == 1


def test_unreadable_annotations_get_one_line(chair):
    assert "nested too deeply" in chair("c.jsonl", LINES, truth="[" * 100_000, status=2)
    assert "must be a JSON object" in chair("c.jsonl", LINES, truth="[]", status=2)


@pytest.fixture
def caption(command, model_folder, tmp_path):
    (tmp_path / "photos").mkdir()
    for seed in range(2):
        photo(seed).save(tmp_path / "photos" / f"{seed}.png")
    fixed = ("--model", model_folder, "--beams", 2, "--max-new-tokens", 2, "--out", tmp_path / "out.jsonl")
    return lambda *options, status=0: command("caption", tmp_path / "photos", *fixed, *options, status=status)


def test_caption_resumes_from_any_byte(caption, tmp_path):
    caption()
    out = tmp_path / "out.jsonl"
    whole, content = read_lines(out), out.read_bytes()
    assert len(whole) == 2
    end = content.index(b"\n")
    for size in (0, 3, end, end + 1, len(content) - 20, len(content)):
        out.write_bytes(content[:size])
        caption()
        assert [(row["image"], row["token_ids"]) for row in read_lines(out)] == [
            (row["image"], row["token_ids"]) for row in whole
        ]


def test_caption_writes_strict_json_for_an_infinite_threshold(caption, tmp_path):
    caption("--threshold=-inf")
    assert [row["threshold"] for row in read_lines(tmp_path / "out.jsonl")] == [None, None]
    assert "Added 0" in caption("--threshold=-inf")


def test_caption_refuses_a_second_writer_and_a_file_that_is_not_its_own(caption, tmp_path):
    out = tmp_path / "out.jsonl"
    with filelock.FileLock(tmp_path / ".out.jsonl.lock"):
        assert "another run is writing" in caption(status=2) and not out.exists()
    for text in ("my notes", LINES, '{"id": 0, "error": "x", "settings": {}}\n', '{"id": 0, "sco'):
        out.write_text(text)
        assert "not a result of `uqkernels caption`" in caption(status=2) and out.read_text() == text
    write_lines(out, [{"image": "a.png", "settings": {}, "version": 2}])
    assert "format version 2" in caption(status=2)
