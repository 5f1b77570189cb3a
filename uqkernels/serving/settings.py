"""The settings of a server. They are plain data, so that they can be sent to a Ray replica."""

from dataclasses import dataclass, field
from typing import Any

from uqkernels.scoring.calibration import Calibration
from uqkernels.scoring.config import VAUQConfig


def _limit(default: int, meaning: str) -> Any:
    return field(default=default, metadata={"help": meaning})


@dataclass(frozen=True)
class Limits:
    """Each field is an option of `uqkernels serve`."""

    max_bytes: int = _limit(20 << 20, "bytes in a request, and in a fetched image")
    max_messages: int = _limit(4096, "messages in a request")
    max_images: int = _limit(8, "images in a request, each page of a document being one")
    max_pixels: int = _limit(25_000_000, "pixels in all of a request's images; larger ones are scaled to fit")
    max_prompt_tokens: int = _limit(8192, "tokens in a prompt; larger photos are scaled to fit")
    max_tokens: int = _limit(1024, "tokens in an answer, whatever a request asks for")
    max_batch: int = _limit(8, "sequences that run together, and so the largest n")
    max_requests: int = _limit(64, "requests held at once, running or queued; the next gets 429")
    read_timeout: int = _limit(30, "seconds to receive a request, or fetch an image")
    write_timeout: int = _limit(30, "seconds to wait for a client that has stopped reading")
    upstream_timeout: int = _limit(600, "seconds of silence from the upstream")
    queue_memory: int = _limit(256, "MiB of prepared images in the queue; later requests wait unprepared")
    prompt_cache: int = _limit(4096, "tokens of recent prompts and answers whose keys are kept for reuse")
    feature_cache: int = _limit(256, "MiB of vision features kept for repeated images")


@dataclass(frozen=True)
class Settings:
    model: dict[str, Any]  # the arguments of `loading.load`
    config: VAUQConfig | None = None
    calibration: Calibration | None = None
    limits: Limits = field(default_factory=Limits)
    api_key: str | None = field(default=None, repr=False)
    image_hosts: tuple[str, ...] = ()
    upstream: str | None = None
    upstream_key: str | None = field(default=None, repr=False)
    methods: tuple[str, ...] = ()  # those that a request may ask for, as `baselines.catalogue.select` takes them
    method_options: dict[str, Any] = field(default_factory=dict)
    claims: bool = True  # whether a reply has claims unless its request turns them off
    names: tuple[str, ...] = ()  # what clients call the model, if not by its own name. Replies have the first.
