import json
import math
from pathlib import Path

import pytest

from tests.support import captioners
from uqkernels import InputError
from uqkernels.evaluation.captions import chair, matching
from uqkernels.evaluation.datasets.caption_data import Annotations, read_captions
from uqkernels.evaluation.datasets.matching_data import find_verb, read_cases
from uqkernels.tlc import Concepts


def write(path, content):
    path.write_bytes((content if isinstance(content, str) else json.dumps(content)).encode())
    return path


def test_chair_counts_every_mention():
    captions = {"A dog, a cat and two cats.": {"dog"}, "A bus.": {"bus", "car"}, "Clouds.": set(), "A tv": set()}
    measured = chair.chair([chair.tally(text, truth, Concepts.coco()) for text, truth in captions.items()])
    assert measured == {"chair_s": 50, "chair_i": 60, "words_per_caption": 3, "objects_per_caption": 1.25}
    assert chair.chair([chair.tally("Clouds.", set(), Concepts.coco())])["chair_i"] is None


def test_diversity():
    measured = chair.diversity(["A b c d e.", "a b c d", "f"], training=["A b c d!"])
    assert measured == pytest.approx({"vocabulary": 6, "novel": 200 / 3, "div_2": 40, "re_4": 100 / 3})


def test_cider_of_a_copy_and_of_a_miss():
    pytest.importorskip("pycocoevalcap")
    references = [["one two three four five"], ["six seven eight nine ten"]]
    assert chair.cider(["One two, three four five.", "nothing alike"], references) == pytest.approx(500)


def test_bleu_by_hand():
    """Of 6 words, 5 bigrams, 4 trigrams and 3 four-grams, the reference has 5, 4, 3 and 2. It is one word longer."""
    pytest.importorskip("pycocoevalcap")
    found = chair.bleu(["A cat sits on the rug."], [["a cat sits on the red mat"]])
    precisions = [5 / 6, 4 / 5, 3 / 4, 2 / 3]
    expected = [100 * math.exp(1 - 7 / 6) * math.prod(precisions[:n]) ** (1 / n) for n in (1, 2, 3, 4)]
    assert [found[f"bleu_{n}"] for n in (1, 2, 3, 4)] == pytest.approx(expected)


def test_truth_joins_boxes_and_reference_captions(tmp_path):
    images = [{"id": 1, "file_name": "2.jpg"}, {"id": 2, "file_name": "1.jpg"}]
    boxes = {"categories": [{"id": 7, "name": "Dog"}], "annotations": [{"image_id": 1, "category_id": 7}]}
    texts = {"annotations": [{"image_id": "1", "caption": "Two cats."}]}
    annotations = Annotations.read([write(tmp_path / "a", {"images": images, **boxes}), write(tmp_path / "b", texts)])
    assert annotations.truth(["1", "2"], Concepts.coco()) == [{"dog", "cat"}, set()]
    assert annotations.find(file="photos\\2.jpg") == "1"  # by name, not by the number in it
    with pytest.raises(InputError, match="do not cover"):
        annotations.find(file="002.jpg")
    with pytest.raises(InputError, match="among the concepts"):
        annotations.truth(["1"], Concepts(["unicorn"]))


def test_a_map_is_keyed_by_id_or_by_file(tmp_path):
    annotations = Annotations.read([write(tmp_path / "map", {"42": ["dog"], "park.png": []})])
    assert annotations.find(file="val/COCO_val2014_000000000042.jpg") == "42"
    assert annotations.find(file="mine/park.png") == "park.png"


@pytest.mark.parametrize(
    "content",
    ['\ufeff{"Image_ID": "0042", "Caption": "x"}\r\n\r\n', '[\n {"image_id": 42.0, "caption": "x"}\n]'],
)
def test_captions_as_people_save_them(tmp_path, content):
    assert read_captions(write(tmp_path / "captions", content)) == [("x", "42", None)]


@pytest.mark.parametrize(
    ("content", "message"),
    [("", "empty"), ('{"caption": "x"}', "line 1 has no 'image_id'"), ('\n{"image_id": 1,', "line 2: it is not valid")],
)
def test_bad_captions(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read_captions(write(tmp_path / "captions", content))


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "images").mkdir()
    for seed in range(2):
        captioners.photo(seed).save(tmp_path / "images" / f"{seed}.png")
    return tmp_path


@pytest.mark.parametrize(
    ("table", "expected"),  # scores by image, then by caption
    [
        ([[4, 1], [2, 3]], (100, 100, 100)),
        ([[2, 1], [3, 4]], (100, 0, 0)),
        ([[2, 3], [1, 4]], (0, 100, 0)),
        ([[2, 2], [2, 3]], (0, 0, 0)),
    ],
)
def test_winoground_scores(folder, table, expected):
    row = {"caption_0": "0", "caption_1": "1", "image_0": "0", "image_1": "1", "collapsed_tag": "Object"}
    cases = read_cases(write(folder / "examples.jsonl", row)).cases
    scores = {p: table[int(p.image.stem)][int(p.caption)] for own in matching.by_image(cases).values() for p in own}
    report = matching.accuracy(cases, scores)
    assert (report["text"], report["image"], report["group"]) == expected
    assert report["kinds"]["Object"]["cases"] == 1


@pytest.mark.parametrize(
    ("sentence", "triplets", "expected"),
    [
        ("A girl Sits on the shore", "girl,sit,shore", ("sits", 0)),
        ("The man ran home", "['man,walk,home', \"man,run,o'neil\"]", ("ran", 0)),
        ("A fish watches men fish", "man,fish,lake", ("fish", 1)),
        ("A woman lying on grass", "woman,lie,grass", ("lying", 0)),
        ("The glasses fogged up", "person,wear,glasses", None),
    ],
)
def test_finding_the_verb(sentence, triplets, expected):
    pytest.importorskip("lemminflect")
    assert find_verb(sentence, triplets) == expected


SVO = """sentence|pos_triplet|neg_triplet|pos_image_id|neg_image_id|subj_neg|verb_neg|obj_neg
a cat sitting|"cat,sit,bed"|"cat,walk,bed"|0|1|False|True|False
a cat sitting|"cat,sit,bed"|"cat,walk,bed"|0|1|False|True|False
a cat sitting|"cat,sit,bed"|"dog,walk,bed"|0|1|True|True|False
a cat sitting|"cat,sit,bed"|"cat,walk,bed"|0|9|False|True|False
a cat|"cat,sit,bed"|"cat,walk,bed"|0|1|False|True|False
"""


@pytest.mark.parametrize(
    "content",
    [SVO.replace("|", ","), "\ufeffSVO-Probes\r\n\r\n" + SVO.replace("|", ";").replace("True", "TRUE") + ";;;\r\n"],
)
def test_svo_probes(folder, content):
    pytest.importorskip("lemminflect")
    data = read_cases(write(folder / "svo_probes.csv", content))
    ((true, false),) = data.cases[0].measures["accuracy"]
    assert (len(data.cases), true.image.name, false.image.name, true.word) == (1, "0.png", "1.png", "sitting")
    assert list(data.skipped.values()) == [1, 1, 1, 1]


def test_a_blank_image_makes_every_image_tie():
    pairs = [matching.Pair(Path(name), "a dog") for name in "ab"]
    cases, calls = [matching.Case(None, {"accuracy": [tuple(pairs)]})], []
    scores = matching.score_pairs(cases, lambda image, some: calls.append(image) or [0.5] * len(some), blank=True)
    assert (len(calls), len(calls[0].getcolors()), matching.accuracy(cases, scores)["accuracy"]) == (1, 1, 0)
