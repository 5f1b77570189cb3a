"""True and false statements about a photo, from people's captions, SugarCrepe's pairs and COCO's boxes."""

import collections
import json
import random
import re
from collections.abc import Iterator
from pathlib import Path

from bench.claims.data import SEED, Row, read
from uqkernels.scoring.claims import rivals
from uqkernels.scoring.claims.mentions import find_mentions

PAIR_KINDS = ("add_obj", "replace_obj", "replace_att")
_CAPTIONS, _MOST_DENIED, _SMALLEST_AREA = 3, 5, 400  # a photo's true captions; objects of a kind, and their pixels


def _plain(text: str) -> str:
    return " ".join(text.split())


class Statements:
    """`of` gives a photo's rows. Each has a `set`, a `text`, whether it is `wrong`, and any `at`, its word's offset."""

    def __init__(self, data: Path) -> None:
        captions, instances = (json.loads((data / f"{name}.json").read_bytes()) for name in ("captions", "instances"))
        files = {own["id"]: own["file_name"] for own in captions["images"]}
        self._names = {own["id"]: own["name"] for own in instances["categories"]}
        self._captions, self._pairs = collections.defaultdict(list), collections.defaultdict(list)
        self._areas: dict[str, dict[str, list[float]]] = collections.defaultdict(dict)
        for own in captions["annotations"]:
            self._captions[files[own["image_id"]]].append(_plain(own["caption"]))
        for own in read(data / "pairs.jsonl"):
            self._pairs[Path(own["image"]).name].append(own)
        for own in instances["annotations"]:
            areas = self._areas[files[own["image_id"]]].setdefault(self._names[own["category_id"]], [])
            areas.append(own["bbox"][2] * own["bbox"][3])
        # Planted words are drawn as often as people use them, so that rarity does not give them away.
        self._usage = re.findall(r"[a-z]+", " ".join(x for own in self._captions.values() for x in own).lower())
        self._usage = [word for word in self._usage if rivals.group_of(word) in (rivals.COLOUR, *rivals.ACTIONS)]

    def _swapped(self, photo: str, chance: random.Random) -> Iterator[Row]:
        said = set(re.findall(r"[a-z]+", " ".join(self._captions[photo]).lower()))
        for text in self._captions[photo]:
            for own in find_mentions(text, short=False):
                group = rivals.group_of(word := text[own.start : own.stop].lower())
                if group is not rivals.COLOUR and not (own.kind == "relation" and word.endswith("ing")):
                    continue
                free = {x for sense in group.senses if said.isdisjoint(sense) for x in sense}
                others = [x for x in self._usage if x in free and x.endswith("ing") == word.endswith("ing")]
                if others and own.kind in ("attribute", "relation"):
                    name, other = "colour" if group is rivals.COLOUR else "action", chance.choice(others)
                    other = other.capitalize() if text[own.start].isupper() else other
                    before = re.sub(r"\b([Aa])n? $", rf"\1{'n' * (other[0] in 'aeiou')} ", text[: own.start])
                    yield {"set": name, "text": text, "wrong": False, "at": own.start}
                    yield {"set": name, "text": before + other + text[own.stop :], "wrong": True, "at": len(before)}
                    break

    def _denied(self, photo: str, chance: random.Random) -> Iterator[Row]:
        areas = self._areas[photo]
        clear = [x for x, own in areas.items() if len(own) < _MOST_DENIED and min(own) > _SMALLEST_AREA]
        said = " ".join(self._captions[photo]).lower()
        absent = [name for name in self._names.values() if name not in areas and name not in said and name != "person"]
        for names, wrong in ((absent, False), (clear, True)):
            if names:
                yield {"set": "absence", "text": f"There is no {chance.choice(names)} here.", "wrong": wrong}

    def of(self, photo: str) -> list[Row]:
        chance = random.Random(f"{SEED} {photo}")
        rows = [{"set": "caption", "text": text, "wrong": False} for text in self._captions[photo][:_CAPTIONS]]
        for own in (own for own in self._pairs[photo] if own["kind"] in PAIR_KINDS):
            true, false = _plain(own["caption"]), _plain(own["negative_caption"])
            rows += [{"set": own["kind"], "text": true, "wrong": False}] * (own["kind"] == "replace_att")
            rows.append({"set": own["kind"], "text": false, "wrong": True, "true": true})
        return [*rows, *self._swapped(photo, chance), *self._denied(photo, chance)]
