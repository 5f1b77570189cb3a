"""Where in the photo each image token lies."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from transformers.image_processing_utils import select_best_resolution
from transformers.models.got_ocr2.image_processing_got_ocr2 import get_optimal_tiled_canvas

from uqkernels.errors import UnsupportedError
from uqkernels.hf.models.anatomy import unwrap
from uqkernels.hf.models.loading import LoadedModel

Box = tuple[float, float, float, float]
_WHOLE: Box = (0.0, 0.0, 1.0, 1.0)
_SEPARATOR = torch.full((1, 4), math.nan)


def _grid(rows: int, columns: int, box: Sequence[float] = _WHOLE) -> Tensor:
    """[rows * columns, 4]: the cells of `box`, row by row."""
    x, y = torch.linspace(box[0], box[2], columns + 1), torch.linspace(box[1], box[3], rows + 1)
    starts, stops = torch.cartesian_prod(y[:-1], x[:-1]), torch.cartesian_prod(y[1:], x[1:])
    return torch.cat([starts.flip(1), stops.flip(1)], dim=1)


def _tiles(rows: int, columns: int, side: int, box: Box = _WHOLE) -> Tensor:
    """[rows * columns, side * side, 4]: the cells of each tile of `box`."""
    return torch.stack([_grid(side, side, tile) for tile in _grid(rows, columns, box).tolist()])


def _centred(image: Image.Image, aspect: float, choose: Callable[[float, float], float]) -> Box:
    """A box of this width over height around the image's centre: padded (`max`) or cropped (`min`)."""
    width = choose(image.width, image.height * aspect)
    half_x, half_y = width / image.width / 2, width / aspect / image.height / 2
    return (0.5 - half_x, 0.5 - half_y, 0.5 + half_x, 0.5 + half_y)


def _patches_across(config: Any) -> int:
    return config.vision_config.image_size // config.vision_config.patch_size


def _llava(loaded: LoadedModel, image: Image.Image, alone: bool) -> Tensor:
    processor, box = loaded.processor.image_processor, _WHOLE
    if getattr(processor, "do_pad", False):
        box = _centred(image, 1, max)
    elif getattr(processor, "do_center_crop", False) and processor.size.get("shortest_edge"):
        box = _centred(image, processor.crop_size["width"] / processor.crop_size["height"], min)
    side = _patches_across(loaded.model.config)
    return _grid(side, side, box)


def _any_resolution(loaded: LoadedModel, image: Image.Image, alone: bool) -> Tensor:
    """A thumbnail, then rows that run across the tiles of a padded canvas, each ending in a separator."""
    model = unwrap(loaded.model)
    config, size = model.config, [image.height, image.width]
    side, tile = _patches_across(config), config.vision_config.image_size
    if config.model_type == "llava_next":
        options = {"vision_feature_select_strategy": config.vision_feature_select_strategy}
    elif alone:
        options = {"vision_aspect_ratio": config.vision_aspect_ratio}
    else:  # OneVision does not tile a prompt that has several images
        return torch.cat([_grid(side, side, _centred(image, 1, max)), _SEPARATOR])
    height, width = select_best_resolution(size, config.image_grid_pinpoints)
    tiles = _tiles(height // tile, width // tile, side, _centred(image, width / height, max))
    # The model's own packing drops the padding, shrinks and orders the boxes as it does the features.
    packed, _ = model.model.pack_image_features(
        [torch.cat([_tiles(1, 1, side), tiles])], [size], image_newline=_SEPARATOR[0], **options
    )
    return packed[0]


def _qwen(loaded: LoadedModel, image: Image.Image, alone: bool) -> Tensor:
    processor = loaded.processor.image_processor
    _, rows, columns = processor(images=[image], return_tensors="pt").image_grid_thw[0] // processor.merge_size
    return _grid(int(rows), int(columns))


def _tiles_then_thumbnail(rows: int, columns: int, tokens: int) -> Tensor:
    side = math.isqrt(tokens)
    thumbnail = _grid(side, side)
    return torch.cat([*_tiles(rows, columns, side), thumbnail]) if rows * columns > 1 else thumbnail


def _internvl(loaded: LoadedModel, image: Image.Image, alone: bool) -> Tensor:
    processor, config = loaded.processor.image_processor, loaded.model.config
    tile = (processor.size["height"], processor.size["width"])
    columns, rows = get_optimal_tiled_canvas(image.size[::-1], tile, processor.min_patches, processor.max_patches)
    side = int(tile[0] // config.vision_config.patch_size[0] * config.downsample_ratio)
    return _tiles_then_thumbnail(rows, columns, side * side)


def _idefics(loaded: LoadedModel, image: Image.Image, alone: bool) -> Tensor:
    config = loaded.model.config
    split = loaded.processor.image_processor(images=[[image]], return_row_col_info=True, **loaded.image_options())
    side = _patches_across(config) // config.scale_factor
    return _tiles_then_thumbnail(int(split["rows"][0][0]), int(split["cols"][0][0]), side * side)


def _gemma(loaded: LoadedModel, image: Image.Image, alone: bool) -> Tensor:
    return _tiles_then_thumbnail(1, 1, loaded.model.config.mm_tokens_per_image)


_LAYOUTS = {
    "llava": _llava,
    "vipllava": _llava,
    "llava_next": _any_resolution,
    "llava_onevision": _any_resolution,
    "qwen2_vl": _qwen,
    "qwen2_5_vl": _qwen,
    "qwen3_vl": _qwen,
    "qwen3_vl_moe": _qwen,
    "qwen3_5": _qwen,
    "qwen3_5_moe": _qwen,
    "internvl": _internvl,
    "idefics3": _idefics,
    "smolvlm": _idefics,
    "gemma3": _gemma,
}


def token_boxes(loaded: LoadedModel, images: Sequence[Image.Image]) -> list[Tensor]:
    """For each image of one prompt, [tokens, 4] in sequence order: x0, y0, x1, y1 as shares of the image.

    A separator is NaN. A box reaches outside 0 to 1 where the model saw padding.
    """
    family = loaded.model.config.model_type
    if family not in _LAYOUTS:
        raise UnsupportedError(f"there is no map from {family}'s image tokens to pixels, so no heat map")
    return [_LAYOUTS[family](loaded, loaded.fit(image), len(images) == 1) for image in images]
