"""VAUQ inside an engine, from the ops alone: `python examples/paged_vauq.py`.

The model is a toy with random weights. Its cache has vLLM's paged layout, and the pages are out of order.
Generation uses `ops.attention`, and the replay uses `ops.packed_attention`, which writes nothing to the cache.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from uqkernels import ops

LAYERS, HEADS, KV_HEADS, SIZE, VOCABULARY, PAGE, PAGES = 4, 4, 2, 16, 100, 16, 32
WATCHED, MASK_RATIO, ALPHA = range(1, 3), 0.6, 0.6
WIDTH = HEADS * SIZE

torch.manual_seed(0)
EMBED, HEAD = torch.randn(VOCABULARY, WIDTH), torch.randn(VOCABULARY, WIDTH) / 4
QKV = torch.randn(LAYERS, (HEADS + 2 * KV_HEADS) * SIZE, WIDTH) / 6
# Per layer [pages, Hkv, page, 2 * D], of which the ops take two views [pages, page, Hkv, D]. Unused slots hold NaN.
CACHE = torch.full((LAYERS, PAGES, KV_HEADS, PAGE, 2 * SIZE), torch.nan)


def decoder(x: Tensor, attend: Callable[[int, Tensor, Tensor, Tensor], Tensor]) -> Tensor:
    """Run the rows x [T, width] through the model. `attend(layer, q, k, v)` takes and returns [T, heads, D]."""
    for layer in range(LAYERS):
        projected = F.linear(F.rms_norm(x, [WIDTH]), QKV[layer]).view(len(x), -1, SIZE)
        x = x + attend(layer, *projected.split([HEADS, KV_HEADS, KV_HEADS], dim=1)).flatten(1)
    return F.rms_norm(x, [WIDTH])


def pages_of(layer: int) -> tuple[Tensor, ...]:
    return CACHE[layer].transpose(1, 2).chunk(2, dim=-1)


def int32(*values: int) -> Tensor:
    return torch.tensor(values, dtype=torch.int32)


def forward(x: Tensor, start: int, table: Tensor, mass: Tensor | None = None) -> Tensor:
    """Append the rows x to one sequence, at positions `start` and on."""
    at = torch.arange(start, start + len(x))
    page = table[0, at // PAGE].long()

    def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        keys, values = pages_of(layer)
        keys[page, at % PAGE], values[page, at % PAGE] = k, v
        out = ops.attention(
            q.transpose(0, 1)[None], keys, values, block_table=table, kv_len=int32(start + len(x)),
            mass=mass if layer in WATCHED else None,
        )  # fmt: skip
        return out[0].transpose(0, 1)

    return decoder(x, attend)


def replay(x: Tensor, start: int, table: Tensor, visible: Tensor) -> Tensor:
    """Run the rows x again after the sequence's first `start` slots. Only the `visible` rows are attended to."""

    def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        keys, values = pages_of(layer)
        return ops.packed_attention(
            q, k, v, keys, values, block_table=table,
            row_starts=int32(0, len(x)), sequence=int32(0), prefix_len=int32(start), row_mask=visible,
        )  # fmt: skip

    return decoder(x, attend)


def answer_and_score(prompt: Tensor, is_image: Tensor, count: int) -> tuple[list[int], float]:
    """Generate `count` tokens and return them with their VAUQ score. `prompt` is [P, width], `is_image` bool [P]."""
    table = torch.randperm(PAGES, dtype=torch.int32)[None]
    slots = table.shape[1] * PAGE

    # Generate as usual. Entropy and attention are gathered on the way, the last token's row included.
    mass, tokens, entropies = torch.zeros(1, slots), [], []
    hidden = forward(prompt, 0, table)
    for step in range(count):
        logits = hidden[-1] @ HEAD.T
        tokens.append(int(logits.argmax()))
        entropies.append(ops.token_stats(logits).entropy)
        hidden = forward(EMBED[tokens[-1:]], len(prompt) + step, table, mass=mass)

    # The core is the image tokens that got the most attention. Replay from its first token on, with it hidden.
    core = ops.topk_mask(mass, F.pad(is_image, (0, slots - len(prompt)))[None], MASK_RATIO)[0]
    first = int(core.nonzero()[0])
    rows = torch.cat([prompt[first:], EMBED[tokens[:-1]]])
    hidden = replay(rows, first, table, visible=~core[first : first + len(rows)])
    masked = ops.linear_token_stats(hidden[-count:], HEAD).entropy.mean()

    entropy = torch.stack(entropies).mean()
    return tokens, float(entropy - ALPHA * (masked - entropy))


PROMPT = torch.randn(70, WIDTH)
IS_IMAGE = (torch.arange(70) >= 20) & (torch.arange(70) < 60)

if __name__ == "__main__":
    print("tokens {}, VAUQ {:.4f}".format(*answer_and_score(PROMPT, IS_IMAGE, 6)))
