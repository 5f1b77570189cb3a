"""Labels for measured descriptions, from COCO's boxes and reference captions and from CHAIR's synonyms."""

import collections
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from uqkernels.evaluation.datasets.caption_data import Annotations
from uqkernels.tlc.concepts import Concepts

GRID, PIXELS = 8, 128  # SmolVLM's tokens across one tile; the side of the masks that boxes are drawn on
LARGEST_SHARE = 0.4  # a heat map counts only for an object that covers less of its photo


class Named(NamedTuple):
    """A description's first mention of a COCO category. `claim` is None where no claim covers it."""

    image: str
    concept: str
    start: int
    stop: int
    invented: bool
    claim: dict[str, Any] | None


class Truth:
    def __init__(self, data: Path) -> None:
        self._concepts = Concepts.load(data / "chair" / "synonyms.txt")
        annotations = Annotations.read([data / "instances.json", data / "captions.json"])
        self._objects = dict(
            zip(annotations.files.values(), annotations.truth(list(annotations.files), self._concepts), strict=True)
        )
        coco = json.loads((data / "instances.json").read_bytes())
        names = {one["id"]: self._concepts.named(one["name"]) for one in coco["categories"]}
        images = {one["id"]: one for one in coco["images"]}
        self._boxes = collections.defaultdict(list)
        for one in coco["annotations"]:
            image, (x, y, width, height) = images[one["image_id"]], one["bbox"]
            corners = np.array([x, y, x + width, y + height]) / ([image["width"], image["height"]] * 2)
            self._boxes[image["file_name"], names[one["category_id"]]].append(corners)

    def named(self, row: dict[str, Any]) -> Iterator[Named]:
        first: dict[str, Any] = {}
        for mention in self._concepts.find(row["text"]):
            first.setdefault(mention.concept, mention)
        for concept, start, stop in first.values():
            claim = next((one for one in row["claims"] if one["start"] < stop and start < one["stop"]), None)
            yield Named(row["image"], concept, start, stop, concept not in self._objects[row["image"]], claim)

    def mask(self, named: Named) -> np.ndarray | None:
        """bool [PIXELS, PIXELS]: the object's boxes. None if it has none, or if they cover too much of the photo."""
        mask = np.zeros((PIXELS, PIXELS), dtype=bool)
        for box in self._boxes.get((named.image, named.concept), ()):
            (x0, y0), (x1, y1) = np.floor(box[:2] * PIXELS).astype(int), np.ceil(box[2:] * PIXELS).astype(int)
            mask[y0:y1, x0:x1] = True
        return mask if 0 < mask.mean() < LARGEST_SHARE else None


def cells(mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each image token: whether its cell touches the object, and whether the cell's centre is on it."""
    side = PIXELS // GRID
    touched = mask.reshape(GRID, side, GRID, side).any((1, 3))
    return touched.ravel(), mask[side // 2 :: side, side // 2 :: side].ravel()
