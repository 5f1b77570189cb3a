"""Takes evenly spaced frames from a video with PyAV. `confined.py` runs this in a process of its own.

The caller names the container. Left to guess it, FFmpeg would take a playlist too, and open the files that it lists.
"""

import io
import json
import math
from collections.abc import Iterator
from typing import Any

import av
from PIL import Image

MAX_FRAME_PIXELS = 1920 * 1080  # a larger video is scaled down


def _open(data: bytes, container: str) -> tuple[Any, Any, list[int]]:
    """The file, its video stream, and the time of each frame in order. Nothing is decoded."""
    file: Any = av.open(io.BytesIO(data), format=container, options={"protocol_whitelist": "none"})
    stream = file.streams.best("video")
    if stream is None:
        raise ValueError("it has no picture")
    stream.thread_count = 1  # each thread's memory would count towards the cap
    packets = (packet for packet in file.demux(stream) if packet.size and not packet.is_discard)
    times = sorted(packet.dts if packet.pts is None else packet.pts for packet in packets)
    if not times:
        raise ValueError("it has no frames")
    return file, stream, times


def _frame_at(file: Any, stream: Any, time: int) -> Any:
    for start in (time, min(stream.start_time or 0, 0)):  # an index may lead past the frame
        file.seek(start, stream=stream)
        found = None
        for frame in file.decode(stream):
            if frame.pts is not None and frame.pts > time and (found is not None or start == time):
                break
            found = frame
        if found is not None:
            return found
    raise ValueError("its frames cannot be decoded")


def _shown(frame: Any, stream: Any) -> Image.Image:
    """With square pixels, and upright: a phone stores its videos on their side."""
    width, height = frame.width * float(stream.sample_aspect_ratio or 1), frame.height
    scale = min(math.sqrt(MAX_FRAME_PIXELS / (width * height)), 1)
    image = frame.to_image().resize((math.ceil(width * scale), math.ceil(height * scale)))
    return image.rotate(frame.rotation, expand=True)


def measure(data: bytes, container: str) -> Iterator[bytes]:
    """As JSON, the number of frames and the size at which they will be drawn."""
    file, stream, times = _open(data, container)
    yield json.dumps([len(times), *_shown(_frame_at(file, stream, times[0]), stream).size]).encode()


def draw(data: bytes, container: str, width: int, height: int, *indices: int) -> Iterator[bytes]:
    """The RGB pixels of these frames."""
    file, stream, times = _open(data, container)
    for index in indices:
        yield _shown(_frame_at(file, stream, times[index]), stream).resize((width, height)).tobytes()
