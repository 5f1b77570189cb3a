"""Reads the data of `uqkernels match`: plain caption pairs, Winoground and SVO-Probes."""

import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from uqkernels.errors import InputError
from uqkernels.evaluation._extra import require
from uqkernels.evaluation.captions.matching import Case, Pair
from uqkernels.evaluation.datasets.caption_data import read_id
from uqkernels.files.records import Fields, read_fields
from uqkernels.tlc.concepts import words

_DETERMINERS = {"a", "an", "the", "his", "its", "their", "my", "your", "our"}
_FLAGS = {"true": True, "1": True, "false": False, "0": False}


class Cases(NamedTuple):
    format: str
    cases: list[Case]
    skipped: dict[str, int]  # rows, by the reason


def read_cases(path: Path, images: Path | None = None) -> Cases:
    """Read SVO-Probes, Winoground or plain pairs, which their columns tell apart. `images` is their folder."""
    rows = read_fields(path, ("negative_caption", "caption_0", "pos_triplet"), ", and is not Winoground or SVO-Probes")
    if "pos_triplet" in rows[0]:
        return _svo_probes(rows, path, images or path.parent / "images")
    if "caption_0" in rows[0]:
        return Cases("winoground", [_winoground(row, images or path.parent / "images") for row in rows], {})
    return Cases("pairs", [_caption_pair(row, images or path.parent) for row in rows], {})


def _existing(row: Fields, path: Path) -> Path:
    if not path.is_file():
        raise InputError(f"{row.where}: there is no image at {path} (--images names the folder)")
    return path


def _kind(row: Fields, name: str) -> str | None:
    value = row.values.get(name)
    return None if value is None else str(value).strip() or None


def _caption_pair(row: Fields, folder: Path) -> Case:
    image = _existing(row, folder / row.text("image").replace("\\", "/"))
    rivals = Pair(image, row.text("caption")), Pair(image, row.text("negative_caption"))
    return Case(_kind(row, "kind"), {"accuracy": [rivals]})


def _winoground(row: Fields, folder: Path) -> Case:
    def pair(image: int, caption: int) -> Pair:
        name = row.text(f"image_{image}")
        file = folder / name if (folder / name).is_file() else folder / f"{name}.png"
        return Pair(_existing(row, file), row.text(f"caption_{caption}"))

    text = [(pair(i, i), pair(i, 1 - i)) for i in (0, 1)]
    image = [(pair(i, i), pair(1 - i, i)) for i in (0, 1)]
    return Case(_kind(row, "collapsed_tag"), {"text": text, "image": image, "group": text + image})


def find_verb(sentence: str, triplets: str) -> tuple[str, int] | None:
    """Find the verb of a triplet such as "girl,sit,shore": its spelling in `sentence`, and which occurrence it is."""
    lemminflect = require("lemminflect")
    listed = re.findall(r"""(['"])(.*?)\1""", triplets) if triplets.startswith("[") else [("", triplets)]
    verbs = {parts[1].strip().lower() for _, one in listed if len(parts := one.split(",")) == 3}
    spelled = [word[0].lower() for word in words(sentence)]
    for index, word in enumerate(spelled):
        lemmas = {word, *lemminflect.getAllLemmas(word, upos="VERB").get("VERB", ())}
        # "A fish" is a noun, where "a fishing man" still has the verb.
        noun = index and spelled[index - 1] in _DETERMINERS and not word.endswith(("ing", "ed"))
        if lemmas & verbs and not noun:
            return word, spelled[:index].count(word)
    return None


def _flag(row: Fields, name: str) -> bool:
    given = str(row.get(name, str, int)).strip()
    if (value := _FLAGS.get(given.lower())) is None:
        raise InputError(f"{row.where}: {name!r} must be True or False, not {given!r}")
    return value


def _svo_probes(rows: list[Fields], path: Path, folder: Path) -> Cases:
    if not folder.is_dir():
        raise InputError(f"there is no folder of images at {folder} (--images names it)")
    files = {file.stem.lstrip("0"): file for file in sorted(folder.iterdir())}
    cases: dict[tuple[Pair, Pair], Case] = {}
    skipped: Counter[str] = Counter()
    for row in rows:
        if [_flag(row, name) for name in ("subj_neg", "verb_neg", "obj_neg")] != [False, True, False]:
            skipped["not a contrast of the verb alone"] += 1
            continue
        true, false = (files.get(read_id(row, name).lstrip("0")) for name in ("pos_image_id", "neg_image_id"))
        sentence = row.text("sentence")
        if true is None or false is None:
            skipped["image missing"] += 1
        elif (verb := find_verb(sentence, row.text("pos_triplet"))) is None:
            skipped["verb not in the sentence"] += 1
        elif (rivals := (Pair(true, sentence, *verb), Pair(false, sentence, *verb))) in cases:
            skipped["repeated"] += 1
        else:
            cases[rivals] = Case(None, {"accuracy": [rivals]})
    if not cases:
        reasons = "; ".join(f"{reason}: {count}" for reason, count in skipped.items())
        raise InputError(f"no row of {path} can be used ({reasons}); images are {folder}/<image id>.<any type>")
    return Cases("svo-probes", list(cases.values()), dict(skipped))
