"""The figures of `check`, from the stages "captions" and "control" of `bench/claims/measure.py`."""

from collections.abc import Sequence

from bench.claims.data import Row
from bench.claims.intervals import auroc, rate
from uqkernels.scoring.claims.claim import Claim
from uqkernels.scoring.claims.doubt import DEFAULT


def _claims(row: Row) -> list[Claim]:
    return [DEFAULT.judge(Claim(**own, image_attention=[])) for own in row["claims"]]


def _word(row: Row) -> Claim | None:
    """The claim on the planted word, or on the word that it replaced."""
    kind = {"colour": "attribute", "action": "relation", "absence": "absence"}[row["set"]]
    return next((own for own in _claims(row) if own.kind == kind and own.start == row.get("at", own.start)), None)


def _planted(rows: Sequence[Row]) -> Row:
    """A word that got no claim counts as passed."""
    words = [(row["image"], row["wrong"], _word(row)) for row in rows]
    images, wrong, doubts = zip(*((image, bad, own.doubt if own else 0.0) for image, bad, own in words), strict=True)
    return {
        "auroc": auroc(wrong, doubts, images, doubts)["auroc"],
        "caught": rate([(image, bool(own and own.doubtful)) for image, bad, own in words if bad]),
        "flagged": rate([(image, bool(own and own.doubtful)) for image, bad, own in words if not bad]),
    }


def _objects(sets: dict[str, list[Row]]) -> Row:
    """A planted object is one that the false caption names, and that none of the photo's true captions does."""
    true = [(row["image"], own) for row in sets["caption"] for own in _claims(row) if own.kind == "object"]
    named, planted = {(image, own.name) for image, own in true}, []
    for row in sets["add_obj"] + sets["replace_obj"]:
        new = [x for x in _claims(row) if x.kind == "object" and x.text.lower() not in row["true"].lower()]
        if new := [own for own in new if (row["image"], own.name) not in named]:
            planted.append((row["image"], max(new, key=lambda own: own.doubt)))
    images, doubts = zip(*((image, own.doubt) for image, own in true + planted), strict=True)
    return {
        "auroc": auroc([False] * len(true) + [True] * len(planted), doubts, images, doubts)["auroc"],
        "caught": rate([(image, own.doubtful) for image, own in planted]),
        "flagged": rate([(image, own.doubtful) for image, own in true]),
    }


def foreign_texts(photos: Sequence[Row], control: Sequence[Row]) -> Row:
    sets: dict[str, list[Row]] = {}
    for row in (row | {"image": photo["image"]} for photo in photos for row in photo["texts"]):
        sets.setdefault(row["set"], []).append(row)
    doubts = {(x["image"], x["text"]): max((y.doubt for y in _claims(x)), default=0) for x in sets["replace_att"]}
    pairs = [(x["image"], x["text"], x["true"]) for x in sets["replace_att"] if x["wrong"]]
    hidden = {text: odds for photo in control for text, odds in photo["odds"].items()}
    actions = [
        (row["wrong"], own.signals["rivals"], row["image"], hidden[row["text"]])
        for row in sets["action"]
        if (own := _word(row)) and hidden.get(row["text"]) is not None
    ]
    return {
        "photos": len(photos),
        "any_flag": rate([(row["image"], any(own.doubtful for own in _claims(row))) for row in sets["caption"]]),
        "properties": rate([(image, doubts[image, false] > doubts[image, true]) for image, false, true in pairs]),
        "over_control": auroc(*zip(*actions, strict=True)) if actions else None,
        "planted": {
            "Objects": _objects(sets),
            "Colours": _planted(sets["colour"]),
            "Actions": _planted(sets["action"]),
            "Absences": _planted(sets["absence"]),
        },
    }
