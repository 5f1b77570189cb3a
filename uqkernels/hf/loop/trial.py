"""Holding a fused stack to the decoder's own forward pass, on the user's device, before it is first used.

A few tokens go through as a prompt, as a step of one row and as a step of two. Each fused layer gets the input that
the model's own layer had, so errors do not add up. On a GPU it also gets that layer's attention output. Some models
have attention scores in the thousands, at which one rounding of a key in 16 bits changes the softmax.
"""

from collections.abc import Callable, Iterator
from typing import Any, cast

import torch
from torch import Tensor

from uqkernels.engine.cache import KeyCache
from uqkernels.engine.layers import LayerCache
from uqkernels.engine.rows import Rows
from uqkernels.engine.transfers import to_device, to_host
from uqkernels.hf import patching
from uqkernels.hf.backend import Call
from uqkernels.hf.fuse.stack import Stack
from uqkernels.hf.loop.calling import Calling
from uqkernels.hf.models.anatomy import Anatomy
from uqkernels.hf.passes.rows_tap import RowsTap

# The most by which a row may differ, as a share of what its layer adds to it.
_TOLERANCE = {torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 5e-2}
_PROMPT = 4


class _Watching(RowsTap):
    """Keeps each layer's queries and attention output [T, H, D], and its own output [T, hidden]."""

    seen: list[tuple[Tensor, Tensor]]
    outputs: list[Tensor]

    def attend(self, call: Call) -> Tensor:
        out = super().attend(call)
        self.seen.append((call.q[0].transpose(0, 1), out[0].transpose(0, 1)))
        return out

    def _keep_output(self, forward: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        self.outputs.append((out := forward(*args, **kwargs))[0].clone())
        return out

    def run(self) -> Any:
        # Asking transformers for the states would make it add hooks, after which each layer is examined again.
        self.seen, self.outputs, decoder = [], [], cast(Any, self._anatomy.decoder)
        with patching.override_all((layer, "forward", self._keep_output) for layer in decoder.layers):
            return super().run()


class _Answered(Rows):
    """Rows whose attention is given. The C++ never asks for it."""

    given: Tensor
    queries: Tensor | None = None

    def attend(self, q: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        self.queries = q
        return self.given


def _passes(device: torch.device) -> Iterator[Rows]:
    def numbers(*values: Any) -> Tensor:
        return to_device(values, device, torch.int32)

    prompt, zero = range(1, _PROMPT + 1), numbers(0)
    table = numbers([*prompt, _PROMPT + 1, _PROMPT + 2], [*prompt, _PROMPT + 3, -1])
    yield Rows(numbers(*prompt), table[:1], zero, numbers(0, _PROMPT), zero)
    yield Rows(numbers(_PROMPT + 1), table[:1], numbers(_PROMPT + 1))
    yield Rows(numbers(_PROMPT + 2, _PROMPT + 3), table, numbers(_PROMPT + 2, _PROMPT + 1))


def _differs(found: Tensor, expected: Tensor, before: Tensor | None = None) -> Tensor:
    """Whether any row does. `before` is the residual stream, which both have rounded as they added to it."""
    tolerance, rounding = _TOLERANCE[expected.dtype], 2 * torch.finfo(expected.dtype).eps
    found, expected = found.flatten(1).float(), expected.flatten(1).float()
    added = expected if before is None else expected - before.float()
    allowed = tolerance * added.norm(dim=1) + rounding * expected.norm(dim=1)
    return (allowed.isfinite() & ~((found - expected).norm(dim=1) <= allowed)).any()


def first_wrong_layer(anatomy: Anatomy, calling: Calling, stack: Stack) -> int | None:
    """None if every layer gives the queries, the cached keys and values, and the output that the model's own does."""
    device, generator = anatomy.device, torch.Generator().manual_seed(0)
    theirs, ours, wrong = KeyCache(), KeyCache(), []
    for cache in (theirs, ours):
        cache.reserve(_PROMPT + 3)
    for number, rows in enumerate(_passes(device)):
        count, slots = len(rows.slots), rows.slots.long()
        ids, positions = (
            to_device(torch.randint(top, shape, generator=generator, device="cpu"), device)
            for top, shape in ((anatomy.text_config.vocab_size, (1, count)), (64, (*calling.position_axes, 1, count)))
        )
        embeds = anatomy.model.get_input_embeddings()(ids)
        tokens, masses = {"inputs_embeds": embeds}, [None] * stack.depth
        tap = _Watching(anatomy, calling.inputs(tokens, positions), theirs, rows, masses, calling.windows)
        last, rotation = tap.run().last_hidden_state[0], stack.rotation(embeds, positions)
        states = [embeds[0], *tap.outputs]
        for layer, (queries, attended) in enumerate(tap.seen):
            expected = [x.index_select(0, slots)[:, 0] for x in theirs.pages(layer)]
            if number == 0:
                ours.store(layer, slots, *(torch.zeros_like(x).transpose(0, 1) for x in expected))
            answered, pages, x = _Answered(*rows), ours.pages(layer), states[layer]
            answered.given = attended
            out = stack.layers.run(layer, [LayerCache(*pages, None, calling.windows[layer])], x, rotation, answered)
            checks = [_differs(out, states[layer + 1], x)]
            checks += [_differs(stack.norm(states[-1]), last)] if layer + 1 == stack.depth else []
            checks += [_differs(own.index_select(0, slots), y) for own, y in zip(pages, expected, strict=True)]
            checks += [] if answered.queries is None else [_differs(answered.queries, queries)]
            wrong.append(torch.stack(checks).any())
    (found,) = to_host(torch.stack(wrong).view(-1, stack.depth).any(0))
    return next(iter(found.nonzero()[:, 0].tolist()), None)
