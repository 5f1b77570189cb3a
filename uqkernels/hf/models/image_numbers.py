"""Which of a prompt's images each image token belongs to, worked out from the prompt's tokens."""

import re
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

# What stands between two parts of one image: Idefics3's tiles, Pixtral's rows, Gemma 3's crops and Llama 4's tiles.
_INSIDE_AN_IMAGE = re.compile(
    r"<row_(?!1_col_1>)\d+_col_\d+>\Z|\A\s+<fake_token_around_image><global-img>\Z"
    r"|\[IMG_BREAK\]|_separator\|>|some crops"
)


def _fixed_size(config: Any) -> int | None:
    """The tokens of each image, for the families whose images may follow each other with nothing between them."""
    if config.model_type not in ("llava", "vipllava", "llava_onevision"):
        return None
    vision = config.vision_config
    return (vision.image_size // vision.patch_size) ** 2 + (config.model_type == "llava_onevision")


def image_numbers(config: Any, tokenizer: Any, ids: Sequence[int], columns: Sequence[int]) -> list[int]:
    """For each of the image tokens' `columns` in `ids`, the number of its image, from 0."""
    if not columns:
        return []
    size = _fixed_size(config)
    if size is not None and len(columns) % size == 0 and config.vision_config.model_type != "pixtral":
        return [index // size for index in range(len(columns))]
    gaps = (ids[before + 1 : column] for before, column in pairwise(columns))
    return list(
        accumulate((bool(gap) and not _INSIDE_AN_IMAGE.search(tokenizer.decode(gap)) for gap in gaps), initial=0)
    )
