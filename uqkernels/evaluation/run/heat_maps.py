"""A row's `attention_map`: where the model looked, and where the photos are, so that `eval` can lay one over the other.

A file is used only if its pixels have the hash that the row holds. So a row cannot bring any other into a report.
"""

import base64
import contextlib
import io
import itertools
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from uqkernels.errors import UQKernelsError
from uqkernels.evaluation.datasets import tables
from uqkernels.evaluation.datasets.items import Item
from uqkernels.files.images import pixel_hashes, read_pages
from uqkernels.files.lines import Row
from uqkernels.view import attention_sheet

_MAP_SIDE, _SHOWN_SIDE = 96, 320


def stored(item: Item, boxes: Sequence[np.ndarray], attention: Sequence[float], in_core: Sequence[bool]) -> Row:
    maps = attention_sheet.attention_maps([(_MAP_SIDE, _MAP_SIDE)] * len(boxes), boxes, attention, in_core)
    paths = [str(source) for source in item.images if isinstance(source, Path)]
    return {
        "maps": base64.b64encode(zlib.compress(np.stack(maps).tobytes())).decode(),
        "paths": paths,
        "pages": item.pages and [[own.start, own.stop] for own in item.pages],
        "record": item.record if len(paths) < len(item.images) else None,
    }


def _embedded(value: Any) -> Iterator[bytes]:
    if isinstance(value, bytes):
        yield value
    elif isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _embedded(inner)


def _files(where: Row, folder: Path, moved_to: str | None) -> Iterator[Path | bytes]:
    """The places where the photos may be. `folder` is that of the results."""
    for path in map(Path, where["paths"]):
        tails = (Path(moved_to, *path.parts[start:]) for start in range(len(path.parts))) if moved_to else ()
        yield from filter(Path.is_file, (path, folder / path, *tails))
    if where["record"]:
        source, subset, split, position = where["record"]
        # A data set on the hub is fetched only if the user names it.
        if found := moved_to or next((str(x) for x in (Path(source), folder / source) if x.exists()), None):
            for _, record in itertools.islice(
                tables.records(found, ["question"], subset, split), position, position + 1
            ):
                yield from _embedded(record)


def drawn(row: Row, folder: Path, moved_to: str | None) -> str | None:
    """The row's heat map over its photos, as a JPEG in base64. None if they are gone or have changed."""
    where = row["attention_map"]
    found: dict[str, Image.Image] = {}
    with contextlib.suppress(UQKernelsError, OSError, LookupError, TypeError, ValueError, zlib.error):
        for file in _files(where, folder, moved_to):
            with contextlib.suppress(UQKernelsError):
                pages = read_pages(file, pages=where["pages"] and [range(*own) for own in where["pages"]])
                found |= dict(zip(pixel_hashes(pages), attention_sheet.fitted(pages), strict=True))
            if found.keys() >= set(row["images"]):
                break
        shape = (len(row["images"]), 2, _MAP_SIDE, _MAP_SIDE)
        values = zlib.decompressobj().decompress(base64.b64decode(where["maps"]), int(np.prod(shape)))
        maps = list(np.frombuffer(values, np.uint8).reshape(shape))
        picture = attention_sheet.sheet([found[name] for name in row["images"]], maps)
        picture.thumbnail((2 * _SHOWN_SIDE, _SHOWN_SIDE))
        picture.save(jpeg := io.BytesIO(), "JPEG", quality=70)
        return base64.b64encode(jpeg.getvalue()).decode()
    return None
