"""Puts scores into the replies that vLLM's chat route has made, plain and streamed."""

import json
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

from uqkernels.serving.abstaining import Hold, with_score
from uqkernels.serving.calls import Received
from uqkernels.serving.uncertainty import Uncertainty

# From a choice's index and what its client gets, to its `uncertainty` object.
Describe = Callable[[int, Received], Awaitable[Uncertainty]]


async def add_to_reply(reply: Any, describe: Describe) -> None:
    for place, choice in enumerate(reply.choices):
        plain, received = choice.model_dump(), Received()
        received.add(plain)
        found = await describe(choice.index, received)
        reply.choices[place] = type(choice).model_validate(with_score(plain, found))


def _event(chunk: dict[str, Any]) -> str:
    return f"data: {json.dumps(chunk, separators=(',', ':'))}\n\n"


async def add_to_stream(events: AsyncIterator[str], describe: Describe, hold: bool) -> AsyncIterator[str]:
    """The score goes into the chunk that ends each choice. With `hold`, a choice's earlier chunks wait for it."""
    received: dict[int, Received] = defaultdict(Received)
    held = Hold[str](hold)
    async for event in events:
        chunk = json.loads(event.removeprefix("data: ")) if event.startswith("data: {") else {}
        if not chunk.get("choices"):  # the usage, an error or the end
            yield event
            continue
        (choice,) = chunk["choices"]
        index = choice["index"]
        received[index].add(choice)
        if choice.get("finish_reason"):
            found = await describe(index, received[index])
            for earlier in held.release(index, found):
                yield earlier
            yield _event({**chunk, "choices": [with_score(choice, found)]})
        elif held.add(index, event):
            yield event
