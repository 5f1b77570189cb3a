"""Turns a record into items. A layout is one convention for the columns: ours ("plain"), or a published data set's.

A layout's function takes the record with its names in lower case, an `Item` that has only its id and extra columns,
and the images' folder. It returns a list, because one record may hold several questions.
"""

import functools
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from uqkernels.errors import InputError
from uqkernels.evaluation.datasets import cells
from uqkernels.evaluation.datasets.items import Item

Values = dict[str, Any]
_FINAL_ANSWER = "\nGive only the final answer."
_DOCUMENTS = {"docvqa", "dude", "infographicsvqa", "sroie"}
_VISUAL_COT_FOLDERS = {"textcap": "textvqa", "visual7w": "v7w"}


def _question(row: Values, name: str = "question") -> str:
    return cells.text(row.get(name), name)


def asks_for_fields(row: Values) -> bool:
    """Beside a question, `fields` may be just another column, such as subject areas. Then it must be an object."""
    value = row.get("fields")
    if cells.is_empty(value) or not all(cells.is_empty(row.get(name)) for name in ("answers", "choices")):
        return False
    is_object = isinstance(value, dict) or (isinstance(value, str) and value.lstrip().startswith("{"))
    return is_object or cells.is_empty(row.get("question"))


def _plain(row: Values, item: Item, folder: Path, corners: bool = False) -> list[Item]:
    answers = cells.texts(row.get("answers"), "answers")
    choices = cells.choices(row.get("choices"))
    answer = None if cells.is_empty(row.get("answer")) else cells.model_text(row["answer"], "answer")
    correct = None if cells.is_empty(row.get("correct")) else cells.flag(row["correct"], "correct")
    if correct is not None and answer is None:
        raise InputError("it has 'correct', and no 'answer' that this would be the label of")
    boxes = cells.boxes(row.get("boxes"), corners)
    if any(x1 < x0 or y1 < y0 for x0, y0, x1, y1 in boxes):
        raise InputError("a box has a negative size: check --box-format")
    if boxes and max(map(max, boxes)) <= 2:
        raise InputError("the boxes look like shares of the image: give them in pixels")
    fields = cells.fields(row["fields"]) if asks_for_fields(row) else {}
    return [
        replace(
            item,
            images=cells.images(row.get("image"), folder),
            question="" if fields and cells.is_empty(row.get("question")) else _question(row),
            fields=fields,
            answers=cells.among(answers, choices) if choices else answers,
            choices=choices,
            boxes=boxes,
            answer=answer,
            correct=correct,
        )
    ]


def _vilp(row: Values, item: Item, folder: Path, pairs: int = 2) -> list[Item]:
    return [
        Item(
            f"{item.id}-{pair}",
            cells.images(row.get(f"image{pair}"), folder),
            _question(row) + _FINAL_ANSWER,
            (cells.text(row.get(f"answer{pair}"), f"answer{pair}"),),
            columns={"kind": "factual" if pair == 1 else "counterfactual"},
        )
        for pair in range(1, pairs + 1)
    ]


def _mmvet(row: Values, item: Item, folder: Path) -> list[Item]:
    question, image = _question(row), row.get("imagename") or row.get("image")
    if "<IMG>" in question:  # version 2 names its images inside the question
        parts = question.split("<IMG>")
        names = [part for part in parts if re.fullmatch(r"\S+\.(png|jpe?g|webp)", part.strip(), re.I)]
        question, image = " ".join(part.strip() for part in parts if part not in names).strip(), names
    kind = ",".join(sorted(re.findall(r"\w+", str(row.get("capability") or ""))))
    images = cells.images(image, folder / "images", folder)
    answers = (cells.text(row.get("answer"), "answer"),)
    return [Item(item.id, images, question + _FINAL_ANSWER, answers, columns={"kind": kind}, needs_judge=True)]


def _visual_cot_item(item: Item, source: str, **known: Any) -> list[Item]:
    match = "anls" if source in _DOCUMENTS else "exact"
    return [replace(item, **known, columns=item.columns | {"kind": source}, match=match)]


def _visual_cot(row: Values, item: Item, folder: Path) -> list[Item]:
    source = cells.text(row.get("dataset"), "dataset").lower()
    own = _VISUAL_COT_FOLDERS.get(source, source)
    ((_, _, width, height),) = cells.boxes([0, 0, row.get("width"), row.get("height")], corners=True)
    if min(width, height) <= 0:
        raise InputError("'width' and 'height' must be positive")
    others = cells.texts(row.get("possible_answers"), "possible_answers")
    return _visual_cot_item(
        item,
        source,
        images=cells.images(row.get("image"), *(folder / top / own for top in ("cot", "cot_image_data", "")), folder),
        question=_question(row) + _FINAL_ANSWER,
        answers=tuple(dict.fromkeys([cells.text(row.get("answer"), "answer"), *others])),
        boxes=cells.boxes(row.get("bboxs"), corners=True),
        frame=(width, height),
    )


def _visual_cot_benchmark(row: Values, item: Item, folder: Path) -> list[Item]:
    """The box is read from the image's name, in pixels. The one in the conversation is for a padded square image."""
    paths, turns = cells.texts(row.get("image"), "image"), cells.listed(row.get("conversations"), "conversations")
    if not paths or len(turns) < 2 or not all(isinstance(turn, dict) for turn in turns):
        raise InputError("it needs an 'image', and 'conversations' from the question to the answer")
    question = _question(turns[0], "value").replace("<image>", "")
    question = re.sub(r"Please provide the bounding box[^\n]*$", "", question, flags=re.I).strip()
    path = paths[0].partition("###")[0]
    return _visual_cot_item(
        item,
        item.columns.get("dataset", "").lower() or next(iter(Path(path.removeprefix("cot/")).parts[:-1]), ""),
        images=cells.images(path, folder, folder / "cot"),
        question=question + _FINAL_ANSWER,
        answers=(_question(turns[-1], "value"),),
        boxes=cells.boxes(paths[-1].partition("###")[2], corners=True),
    )


def _cvbench(row: Values, item: Item, folder: Path) -> list[Item]:
    choices = cells.choices(row.get("choices"))
    return [
        replace(
            item,
            images=cells.images(row.get("image") or row.get("filename"), folder),
            question=_question(row, "prompt"),
            answers=cells.among([cells.text(row.get("answer"), "answer")], choices),
            choices=choices,
            lists_choices=True,
            columns=item.columns | {"kind": item.columns.get("task")},
        )
    ]


def _pope(row: Values, item: Item, folder: Path) -> list[Item]:
    """The authors' files have `text` and `label`. The hub's copy has `question`, `answer` and `category`."""
    question, label = ("text", "label") if "label" in row else ("question", "answer")
    if (truth := cells.text(row.get(label), label).lower()) not in ("yes", "no"):
        raise InputError(f"{label!r} must be yes or no, not {truth!r}")
    images = cells.images(row.get("image"), folder, folder / "val2014", folder / "images")
    kind = {"kind": item.columns["category"]} if "category" in item.columns else {}
    known: Values = {"images": images, "question": _question(row, question), "answers": (truth,)}
    return [replace(item, **known, columns=item.columns | kind, match="pope")]


LAYOUTS: dict[str, Callable[..., list[Item]]] = {
    "plain": _plain,
    "vilp": _vilp,
    "vilp-all": functools.partial(_vilp, pairs=3),
    "mmvet": _mmvet,
    "visualcot": _visual_cot,
    "visualcot-benchmark": _visual_cot_benchmark,
    "cvbench": _cvbench,
    "pope": _pope,
}
_MARKS = {
    "vilp": {"image1", "answer1"},
    "mmvet": {"capability", "answer"},
    "visualcot": {"bboxs", "dataset"},
    "visualcot-benchmark": {"conversations", "question_id"},
    "cvbench": {"prompt", "choices", "answer"},
}
_POPE_MARKS = ({"question_id", "text", "label"}, {"question_id", "image_source", "answer"})


def detect(row: Values) -> str:
    """The layout that a record's columns indicate.

    In the published layouts `answer` is the truth. If there is also `answers` or `correct`, it must be an answer to
    score, and so the layout is ours.
    """
    if row.keys() & {"answers", "correct"}:
        return "plain"
    if any(marks <= row.keys() for marks in _POPE_MARKS):
        return "pope"
    return next((name for name, marks in _MARKS.items() if marks <= row.keys()), "plain")
