"""What travels between vLLM's processes: an order from the front end, a job for the scoring thread, and its result."""

import logging
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

from uqkernels.errors import UQKernelsError
from uqkernels.scoring.answer import Answer
from uqkernels.scoring.claims.claim import Claim
from uqkernels.scoring.config import VAUQConfig

# Plain data, as vLLM's messages need: an `answer` from `pack` with any `methods` and `grid`, or else an `error`.
Result = dict[str, Any]


class Order(BaseModel):
    """A request's wish for a score, in its `extra_args`. Some of vLLM's routes let a client write those.

    Attributes:
        ticket: tells the front end whose score this is.
        answer: tokens to score in place of those that the request generates.
        truncated: whether that `answer` was cut off, if it is known.
        seed: for the methods that draw random numbers.
        check: the `answer` is somebody else's text about the images, as for `uq.check`.
        grid: also return what `uqkernels run` records.
        timed: no other request may generate while this one is scored, since the scores' times are recorded.
    """

    model_config = ConfigDict(extra="forbid", strict=True, frozen=True)

    ticket: Annotated[str, Field(max_length=64)]
    claims: bool = False
    answer: Annotated[list[Annotated[int, Field(ge=0)]], Field(min_length=1, fail_fast=True)] | None = None
    truncated: bool | None = None
    methods: Annotated[list[str], Field(max_length=64, fail_fast=True)] = []
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    check: bool = False
    grid: bool = False
    timed: bool = False


@dataclass(frozen=True)
class Job:
    """A request that has ended, and whose keys are still in the cache.

    Attributes:
        image_columns: the prompt's image tokens, ascending.
        blocks: the request's blocks in each group of layers.
        features: what an M-RoPE model needs to know of the images to place the tokens after them.
        stop: the stop string that ended the answer, if one did.
        adapter: the request's `LoRARequest`.
    """

    order: Order
    prompt: list[int]
    answer: list[int]
    image_columns: list[int]
    blocks: tuple[list[int], ...]
    features: list[Any]
    truncated: bool | None
    stop: str | None = None
    adapter: Any = None

    @property
    def image_end(self) -> int:
        return self.image_columns[-1] + 1 if self.image_columns else 0

    @property
    def cached(self) -> int:
        """How many tokens have their keys in the cache. A generated answer's last token was never fed."""
        return len(self.prompt) + (len(self.answer) - 1 if self.order.answer is None else 0)

    @property
    def rows(self) -> int:
        """The rows of its longest segment: the answer, and the text between the last image and it."""
        return len(self.answer) + (max(len(self.prompt) - self.image_end - 1, 1) if self.image_columns else 1)


def reason(error: Exception) -> str:
    """What a client is told of a failure. One that we did not expect goes to the log with its traceback."""
    if isinstance(error, UQKernelsError):
        return str(error)
    logging.getLogger("vllm.uqkernels").error("scoring failed", exc_info=error)
    return f"scoring failed with {type(error).__name__}"


def pack(answer: Answer) -> dict[str, Any]:
    claims = None if answer.claims is None else [claim.to_json(attention=True) for claim in answer.claims]
    return {**vars(answer), "config": answer.config.to_json(), "claims": claims}


def unpack(packed: dict[str, Any]) -> Answer:
    config = VAUQConfig(**{**packed["config"], "layers": range(*packed["config"]["layers"])})
    claims = packed["claims"] and [Claim(**claim) for claim in packed["claims"]]
    return Answer(**{**packed, "config": config, "claims": claims})
