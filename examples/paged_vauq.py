"""VAUQ inside an engine, from the ops alone: `python examples/paged_vauq.py`.

The model is a toy with random weights. The cache has vLLM's layout, and its pages are out of order.
"""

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


def forward(x: Tensor, start: int, table: Tensor, visible: Tensor | None = None, mass: Tensor | None = None) -> Tensor:
    """Feed the rows x [Q, width] of one sequence at positions `start` and on."""
    at = torch.arange(start, start + len(x))
    page, kv_len = table[0, at // PAGE].long(), torch.tensor([start + len(x)], dtype=torch.int32)
    for layer in range(LAYERS):
        projected = F.linear(F.rms_norm(x, [WIDTH]), QKV[layer]).view(len(x), -1, SIZE)
        q, k, v = projected.split([HEADS, KV_HEADS, KV_HEADS], dim=1)
        keys, values = CACHE[layer].transpose(1, 2).chunk(2, dim=-1)
        keys[page, at % PAGE], values[page, at % PAGE] = k, v
        out = ops.attention(
            q.transpose(0, 1)[None], keys, values, block_table=table, kv_len=kv_len,
            key_mask=visible, mass=mass if layer in WATCHED else None,
        )  # fmt: skip
        x = x + out[0].transpose(0, 1).flatten(1)
    return F.rms_norm(x, [WIDTH])


def answer_and_score(prompt: Tensor, is_image: Tensor, count: int) -> tuple[list[int], float]:
    """`prompt` is [P, width] and `is_image` bool [P]."""
    table, spare = torch.randperm(PAGES, dtype=torch.int32).view(2, 1, -1)
    slots = table.shape[1] * PAGE

    # Generate as usual. Entropy and attention are gathered on the way, the last token's row included.
    mass, tokens, entropies = torch.zeros(1, slots), [], []
    hidden = forward(prompt, 0, table)
    for step in range(count):
        logits = hidden[-1] @ HEAD.T
        tokens.append(int(logits.argmax()))
        entropies.append(ops.token_stats(logits).entropy)
        hidden = forward(EMBED[tokens[-1:]], len(prompt) + step, table, mass=mass)

    # Replay with the core hidden. The pages before its first token are shared, and the rest are written anew.
    core = ops.topk_mask(mass, F.pad(is_image, (0, slots - len(prompt)))[None], MASK_RATIO)
    shared = int(core[0].nonzero()[0]) // PAGE
    fork = torch.cat([table[:, :shared], spare[:, shared:]], dim=1)
    rows = torch.cat([prompt[shared * PAGE :], EMBED[tokens[:-1]]])
    masked = ops.linear_token_stats(forward(rows, shared * PAGE, fork, visible=~core)[-count:], HEAD).entropy.mean()

    entropy = torch.stack(entropies).mean()
    return tokens, float(entropy - ALPHA * (masked - entropy))


PROMPT = torch.randn(70, WIDTH)
IS_IMAGE = (torch.arange(70) >= 20) & (torch.arange(70) < 60)

if __name__ == "__main__":
    print("tokens {}, VAUQ {:.4f}".format(*answer_and_score(PROMPT, IS_IMAGE, 6)))
