"""Gives a row of results its labels. It needs only the row and the item, so a corrected truth costs no generation."""

import copy
from dataclasses import dataclass

from uqkernels.evaluation.datasets.items import Item
from uqkernels.evaluation.datasets.judge import Judge
from uqkernels.evaluation.datasets.labels import is_correct
from uqkernels.evaluation.datasets.truth import Truth
from uqkernels.evaluation.datasets.values import same_value
from uqkernels.files import older_formats
from uqkernels.files.lines import Row
from uqkernels.text.alignment import final_text


@dataclass(frozen=True)
class Labeller:
    """A run's rules for labels: `--match`, `--date-order`, `--judge` and `--truth`."""

    match: str | None = None
    date_order: str | None = None
    judge: Judge | None = None
    truth: Truth | None = None

    def label(self, item: Item, row: Row, judged: bool = True) -> None:
        """Fill in every label of `row`. With `judged` false, text matching stands in for the judge."""
        answer = row.get("final_answer", final_text(row["answer"]))
        row.pop("ambiguous_date", None)
        if "fields" in row:
            self._label_fields(item, row)
        elif judged and self.judge and item.answers and item.correct is None and not item.choices:
            row["correct"] = bool(answer) and self.judge(item.question, item.answers, answer)
        else:
            row["correct"] = is_correct(item, answer, self.match, self.date_order)
            if item.answers and row["correct"] is None:
                row["ambiguous_date"] = True
        by_path = {name: entry["correct"] for name, entry in row.get("fields", {}).items()}
        by_path |= {older_formats.field_name(name): label for name, label in by_path.items()}
        for claim in row.get("claims", ()):
            if claim["kind"] == "field":
                claim["correct"] = by_path.get(claim["name"])
            elif claim["kind"] == "answer":  # a short answer is its own one claim
                claim["correct"] = row["correct"]
        self._label_objects(item, row)

    def _label_fields(self, item: Item, row: Row) -> None:
        """A field that the answer lacks is wrong. The answer is right when every field with a true value is."""
        labels = []
        for name, entry in row["fields"].items():
            entry["truth"], entry["correct"] = (truth := item.fields[name]), None
            if truth is not None:
                text = entry["text"]
                entry["correct"] = text is not None and same_value(text, truth, self.match, self.date_order)
                labels.append(entry["correct"])
        whole = False if False in labels else None if None in labels or not labels else True
        row["correct"] = whole if item.correct is None else item.correct

    def _label_objects(self, item: Item, row: Row) -> None:
        for claim in row.get("claims", ()):
            if self.truth and "concept" in claim and (claim["kind"] != "answer" or row["correct"] is None):
                claim["correct"] = claim["concept"] in self.truth.present(item)

    def relabelled(self, item: Item, earlier: Row) -> Row:
        """`earlier` with the item's columns and truth. If only the columns changed, labels put in by hand stay."""
        row = copy.deepcopy(earlier) | {"columns": item.columns}
        if row["item"] != item.fingerprint():
            row |= {"item": item.fingerprint(), "answers": list(item.answers)}
            self.label(item, row)
        elif earlier["columns"].get("image_id") != item.columns.get("image_id"):
            self._label_objects(item, row)
        return row
