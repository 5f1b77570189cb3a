"""All the wrong statements in some descriptions, by the labels of `wrong.json`.

A language model made the labels, from the photos and the plain texts, before it saw any doubt. For each photo, they
are the wrong words, each with enough of the text before it to find it: "a white [plastic]". A wrong thing that is said
again is labelled once, and the properties of an invented object are not labelled.
"""

import json
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace

from bench.claims.data import Row
from bench.claims.intervals import rate
from uqkernels.scoring.claims.unchecked import unchecked
from uqkernels.text.alignment import words


def labels() -> dict[str, list[str]]:
    return json.loads(Path(__file__).with_name("wrong.json").read_text())


def _span(text: str, label: str) -> tuple[int, int]:
    before, _, rest = label.rpartition("[")
    words, _, after = rest.partition("]")
    start = text.index(before + words + after) + len(before)
    return start, start + len(words)


def _stem(claim: Row) -> str:
    return (claim["name"] or claim["text"]).rpartition(" ")[2].lower()


def figures(rows: Sequence[Row]) -> Row:
    """A flag is false unless it is on a wrong statement, on the same thing said again, or on a property of that."""
    marked, caught, covered, false, left_out = labels(), [], [], [], []
    for row in (rows := [row for row in rows if row["id"] in marked]):
        spans, image = [_span(row["text"], label) for label in marked[row["id"]]], row["image"]
        left = unchecked(row["text"], [SimpleNamespace(**own) for own in row["claims"]])
        left_out += [(image, any(a <= start < b for a, b in left)) for start, _ in words(row["text"])]
        wrong = []
        for start, stop in spans:
            on_it = [own for own in row["claims"] if own["start"] < stop and start < own["stop"]]
            caught.append((image, hit := any(own["doubtful"] for own in on_it)))
            covered.append((image, hit or any(a < stop and start < b for a, b in left)))
            wrong += on_it
        invented = {_stem(own) for own in wrong if own["kind"] == "object"}
        said = {(own["kind"], own["name"] or own["text"]) for own in wrong}
        flags = {(own["kind"], own["name"] or own["text"]): own for own in row["claims"] if own["doubtful"]}
        false += [(image, key not in said and _stem(own) not in invented) for key, own in flags.items()]
    found = {"caught": caught, "or_unchecked": covered, "false": false, "words_unchecked": left_out}
    return {"photos": len(rows), **{name: rate(own) for name, own in found.items()}}
