"""TLC-L's training items, on disk.

An item is one position (a "step") in a reference caption. The captioner predicts the token there from the tokens
before it, and then reads the reference with its own token put in that place. The item is labelled correct if any
reference that starts in the same way has that token. Each image has one file, with its features and all its items.
"""

import json
import random
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from PIL import Image
from safetensors import SafetensorError, safe_open
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from uqkernels.errors import InputError
from uqkernels.files import older_formats
from uqkernels.files.hashing import digest
from uqkernels.files.images import picture_hash
from uqkernels.files.records import read_json
from uqkernels.files.writing import write_file
from uqkernels.hf.branches import given_captions
from uqkernels.hf.branches.shared_prompts import SharedPrompts
from uqkernels.hf.models.captioner import Captioner
from uqkernels.hf.models.features import write_tensors
from uqkernels.hf.models.fingerprints import quantised_fingerprint, sign_fingerprint

_VERSION = 1
_HASHES = "photos.json"  # from an image's index to its hash, for the files that hold none or have been removed

Progress = Callable[[Sequence[Any], str], Iterable[Any]]


def silent(items: Sequence[Any], description: str) -> Iterable[Any]:
    return items


class Example(NamedTuple):
    name: str
    image: Callable[[], Image.Image]
    references: Sequence[str]
    file: Path | None = None  # the image's, so that a work folder can notice that it changed


class TrainingItem(NamedTuple):
    reference: int
    step: int
    label: int
    sequence: int  # its row in the file's states
    length: int


def is_correct(references: Sequence[Sequence[int]], reference: int, step: int, token: int) -> bool:
    predicted = [*references[reference][:step], token]
    return any(list(other[: step + 1]) == predicted for other in references)


def sample_steps(
    references: Sequence[Sequence[Sequence[int]]], count: int | None, seed: int, first: int = 0
) -> list[list[tuple[int, int]]]:
    """Draws `count` (reference, step) pairs from all the images, and groups them by image. Skips the end tokens."""
    every = [
        [(index, step) for index, ids in enumerate(own) for step in range(first, len(ids) - 1)] for own in references
    ]
    total = sum(map(len, every))
    if count is None or count >= total:
        return every
    drawn, place = set(random.Random(seed).sample(range(total), count)), iter(range(total))
    return [[pair for pair in own if next(place) in drawn] for own in every]


def _extract(prompts: SharedPrompts, references: list[list[int]], steps: list[tuple[int, int]]) -> dict[str, Tensor]:
    used = sorted({reference for reference, _ in steps})
    sequences = [references[reference][:-1] for reference in used]
    read = given_captions.force(prompts, [sequences], states=True)
    assert read.likeliest is not None and read.states is not None
    likeliest, items = read.likeliest[0].tolist(), []
    for reference, step in steps:
        row = used.index(reference)
        ids, token = sequences[row], likeliest[row][step]
        if token != ids[step]:  # otherwise the decoder has just read this very sequence
            row = len(sequences)
            sequences.append([*ids[:step], token, *ids[step + 1 :]])
        items.append(TrainingItem(reference, step, int(is_correct(references, reference, step, token)), row, len(ids)))
    states = list(read.states[0])
    if altered := sequences[len(used) :]:
        states += given_captions.read_states(prompts, [altered])[0]
    image = prompts.features[0][prompts.feature_mask[0]]
    return {"image": image, "states": pad_sequence(states, batch_first=True), "items": torch.tensor(items)}


class TrainingItems:
    """The items in `folder`, by image."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.manifest = read_json(folder / "manifest.json")
        self._files = [folder / f"{index}.safetensors" for index in self.manifest["images"]]
        self.by_image: list[list[TrainingItem]] = []
        for path in self._files:
            with safe_open(path, "pt") as file:
                self.by_image.append([TrainingItem(*row) for row in file.get_tensor("items").tolist()])

    def features(self, image: int, item: TrainingItem) -> tuple[Tensor, Tensor]:
        """The features of the image, [S, D], and of the item's tokens, [T, D]."""
        with safe_open(self._files[image], "pt") as file:
            return file.get_tensor("image"), file.get_slice("states")[item.sequence, : item.length]

    @classmethod
    def build(
        cls,
        captioner: Captioner,
        examples: Sequence[Example],
        folder: Path,
        count: int | None = None,
        seed: int = 0,
        progress: Progress = silent,
    ) -> "TrainingItems":
        """Extract `count` items (all by default), going on from what an earlier call left in `folder`."""
        model, loaded = captioner.model, captioner.loaded
        references = [
            [captioner.caption_ids(text) for text in example.references] for example in progress(examples, "Tokenising")
        ]
        first = int(model.generation_config.forced_bos_token_id is not None)
        steps = sample_steps(references, count, seed, first)
        if not any(steps):
            raise InputError("there are no reference captions to train on")
        manifest: dict[str, Any] = {
            "format_version": _VERSION,
            "captioner": {
                "name": model.name_or_path,
                "fingerprint": sign_fingerprint(model),
                "prompt": captioner.prompt,
                **quantised_fingerprint(model),
            },
            "image settings": [loaded.resolution, loaded.system, *filter(None, [loaded.template_args])],
            "sample": digest([example.name for example in examples], references, steps),
            "images": [index for index, own in enumerate(steps) if own],
        }
        _claim(folder, manifest)
        hashes = read_json(folder / _HASHES) if (folder / _HASHES).exists() else {}
        try:
            for index in progress(manifest["images"], "Extracting features"):
                path, example = folder / f"{index}.safetensors", examples[index]
                then, now = _stored_hash(path) or hashes.get(str(index)), example.file and picture_hash(example.file)
                if path.exists() and (then == now or not now):
                    continue
                prompts = SharedPrompts(model, captioner.inputs([example.image()]), features=True)
                tensors = _extract(prompts, references[index], steps[index])
                if not _holds(path, tensors["image"]):
                    for checkpoint in (
                        folder.glob("checkpoint-*.pt") if path.exists() or then not in (None, now) else ()
                    ):
                        checkpoint.unlink()  # it has learnt from the old image
                    write_tensors(path, tensors, {"image": now or ""})
                elif _stored_hash(path):  # the photo was only saved again
                    write_tensors(path, tensors, {"image": now or ""})
                hashes[str(index)] = now
        finally:
            write_file(folder / _HASHES, json.dumps(hashes))
        return cls(folder)


def _claim(folder: Path, manifest: dict[str, Any]) -> None:
    path = folder / "manifest.json"
    if path.exists():
        earlier = read_json(path)
        if isinstance(earlier.get("captioner"), dict):
            earlier["captioner"] = older_formats.with_weights_hash(earlier["captioner"], manifest["captioner"])
        if other := next((key for key in manifest if earlier.get(key) != manifest[key]), None):
            raise InputError(f"{folder} holds features that differ in their {other}: remove it, or name another")
        return
    folder.mkdir(parents=True, exist_ok=True)
    if any(folder.glob("*.safetensors")):
        raise InputError(f"{folder} holds other files: name an empty folder for the features")
    write_file(path, json.dumps(manifest))


def _stored_hash(features: Path) -> str | None:
    """The hash of the image that a file of features was made from. Those of the first release have none."""
    try:
        with safe_open(features, "pt") as file:
            return (file.metadata() or {}).get("image")
    except FileNotFoundError:
        return None
    except SafetensorError:
        raise InputError(f"{features} is damaged: remove it, and it will be made again") from None


def _holds(features: Path, image: Tensor) -> bool:
    """Whether a file has these features of an image, up to rounding."""
    if not features.exists():
        return False
    with safe_open(features, "pt") as file:
        stored = file.get_tensor("image")
    return stored.shape == image.shape and torch.allclose(stored.float(), image.float().cpu(), rtol=1e-3, atol=1e-3)
