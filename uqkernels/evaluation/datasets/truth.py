"""Labels for the objects that an answer names, from annotations of its images. The rule is CHAIR's, as in `chair`."""

from collections.abc import Sequence
from pathlib import Path

from uqkernels.errors import InputError
from uqkernels.evaluation.datasets.caption_data import Annotations, read_id
from uqkernels.evaluation.datasets.items import Item
from uqkernels.files.hashing import digest
from uqkernels.files.records import Fields
from uqkernels.scoring.claims.claim import Claim
from uqkernels.tlc.concepts import Concepts


class Truth:
    """The `concepts` that each image holds, by the annotation files `paths`."""

    def __init__(self, paths: Sequence[Path], concepts: Concepts, concepts_file: Path | None = None) -> None:
        self._annotations, self._concepts = Annotations.read(paths), concepts
        images = list(self._annotations.objects)
        self._present = dict(zip(images, self._annotations.truth(images, concepts), strict=True))
        # Of what the labels depend on, so that a run does not resume under other ones.
        listed = [(image, sorted(self._present[image])) for image in sorted(images)]
        self.fingerprint = digest(listed, concepts_file and concepts_file.read_bytes())[:16]

    def present(self, item: Item) -> set[str]:
        """What is in any of the item's images. They are found by an `image_id` column, or else by file name."""
        if "image_id" in item.columns:
            return self._present[self._annotations.find(read_id(Fields(item.columns, "the item"), "image_id"))]
        if not all(isinstance(image, Path) for image in item.images):
            raise InputError("an embedded image needs an 'image_id' column, by which to find it in --truth")
        return set().union(*(self._present[self._annotations.find(file=str(image))] for image in item.images))

    def concepts_of(self, text: str, claims: Sequence[Claim]) -> list[str | None]:
        """The concept that each claim names, or None. Of several it is the last: an "orange cat" is a cat."""
        mentions = self._concepts.find(text)[::-1]
        return [
            next((own.concept for own in mentions if own.start < claim.stop and claim.start < own.end), None)
            if claim.kind in ("object", "word", "answer")
            else None
            for claim in claims
        ]
