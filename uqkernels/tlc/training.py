"""Training TLC-L. A step depends only on the seed and its number, so a resumed run gives the same weights."""

import functools
import io
import math
import random
import time
from dataclasses import asdict

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from uqkernels.errors import InputError
from uqkernels.files.hashing import digest
from uqkernels.files.writing import write_file
from uqkernels.tlc.estimator import Estimator
from uqkernels.tlc.items import Progress, TrainingItem, TrainingItems, silent
from uqkernels.tlc.recipe import Recipe

_VERSION = 1
_SECONDS_BETWEEN_CHECKPOINTS = 15.0


def draw_epoch(by_image: list[list[TrainingItem]], seed: int, epoch: int) -> list[tuple[int, TrainingItem]]:
    generator = random.Random(f"{seed} {epoch}")
    drawn = []
    for image, items in enumerate(by_image):
        reference = generator.choice(sorted({item.reference for item in items}))
        drawn.append((image, generator.choice([item for item in items if item.reference == reference])))
    generator.shuffle(drawn)
    return drawn


def _padded(rows: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
    lengths = torch.tensor([len(row) for row in rows])
    return pad_sequence(list(rows), batch_first=True), torch.arange(int(lengths.max())) < lengths[:, None]


def _loss(estimator: Estimator, items: TrainingItems, batch: list[tuple[int, TrainingItem]]) -> Tensor:
    images, tokens = zip(*(items.features(*drawn) for drawn in batch), strict=True)
    (image, image_mask), (token, token_mask) = _padded(images), _padded(tokens)
    logits = estimator(image, token, image_mask, token_mask)
    at_step = logits[range(len(batch)), [item.step for _, item in batch]]
    return F.binary_cross_entropy_with_logits(at_step, at_step.new_tensor([item.label for _, item in batch]))


def train(
    items: TrainingItems, recipe: Recipe, device: torch.device | str = "cpu", progress: Progress = silent
) -> tuple[Estimator, list[float]]:
    """Returns the trained estimator and each step's loss. It resumes from a checkpoint beside the items."""
    device = torch.device(device)
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        return _train(items, recipe, device, progress)


def _train(
    items: TrainingItems, recipe: Recipe, device: torch.device, progress: Progress
) -> tuple[Estimator, list[float]]:
    image, tokens = items.features(0, items.by_image[0][0])
    torch.manual_seed(recipe.seed)
    estimator = Estimator(
        image.shape[1], tokens.shape[1], width=recipe.width, layers=recipe.layers, heads=recipe.heads,
        hidden=recipe.hidden, captioner=items.manifest["captioner"],
    ).to(device)  # fmt: skip
    optimizer = torch.optim.Adam(estimator.parameters())
    losses: list[float] = []
    path = items.folder / f"checkpoint-{digest(_VERSION, asdict(recipe))[:12]}.pt"
    if path.exists():
        saved = torch.load(path, map_location="cpu", weights_only=True)
        estimator.load_state_dict(saved["estimator"])
        optimizer.load_state_dict(saved["optimizer"])
        losses = saved["losses"]

    # Batches run on across epochs: with few images, each epoch's remainder would be a tiny, noisy batch.
    images = len(items.by_image)
    draws = recipe.epochs * images
    steps = math.ceil(draws / recipe.batch_size)
    epoch = functools.lru_cache(2)(functools.partial(draw_epoch, items.by_image, recipe.seed))
    saved_at = time.monotonic()
    for step in progress(range(len(losses), steps), "Training"):
        places = range(step * recipe.batch_size, min(draws, (step + 1) * recipe.batch_size))
        torch.manual_seed(random.Random(f"dropout {recipe.seed} {step}").getrandbits(63))
        optimizer.param_groups[0]["lr"] = recipe.rate(step, steps)
        optimizer.zero_grad()
        with torch.enable_grad():
            loss = _loss(estimator, items, [epoch(place // images)[place % images] for place in places])
            loss.backward()
        torch.nn.utils.clip_grad_norm_(estimator.parameters(), recipe.clip)
        optimizer.step()
        losses.append(loss.item())
        if not math.isfinite(losses[-1]):
            raise InputError(f"the loss is {losses[-1]} at step {step}: try a lower learning rate, or float32")
        if step == steps - 1 or time.monotonic() - saved_at >= _SECONDS_BETWEEN_CHECKPOINTS:
            state = {"estimator": estimator.state_dict(), "optimizer": optimizer.state_dict(), "losses": losses}
            torch.save(state, packed := io.BytesIO())
            write_file(path, packed.getvalue())
            saved_at = time.monotonic()
    return estimator.eval(), losses
