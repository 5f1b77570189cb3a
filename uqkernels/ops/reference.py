"""The definition of each op in plain PyTorch. It runs on any device, and builds every intermediate matrix."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, inf, nan

from uqkernels.ops._options import AttentionOptions, LinearOptions, PackedOptions, key_shape


def unsupported(op: str, *args: object) -> str | None:
    return None


def _in_float32(op: Callable[..., Any]) -> Callable[..., Any]:
    """Keep a caller's autocast from rounding the matrix products to 16 bits."""

    @functools.wraps(op)
    def run(first: Tensor, *rest: Any, **named: Any) -> Any:
        device = first.device.type
        available = torch.amp.is_autocast_available(device)
        with torch.autocast(device, enabled=False) if available else contextlib.nullcontext():
            return op(first, *rest, **named)

    return run


def _per_head(x: Tensor, heads: int, block_table: Tensor | None) -> Tensor:
    """Keys or values, paged or not, as float32 [B, H, N, D]."""
    if block_table is not None:
        x = x[block_table.long().clamp(0, len(x) - 1)].flatten(1, 2).transpose(1, 2)
    return x.float().repeat_interleave(heads // x.shape[1], dim=1)


def _visible(q: Tensor, k: Tensor, o: AttentionOptions) -> Tensor:
    """bool [B, 1, Q, N]: which keys each row sees."""
    batch, _, rows, _ = q.shape
    keys = key_shape(k, o.block_table)[1]
    slot = torch.arange(keys, device=q.device)
    length = slot.new_full((batch,), keys) if o.kv_len is None else o.kv_len.long().clamp(0, keys)
    own_slot = length[:, None] - rows + torch.arange(rows, device=q.device)
    visible = (slot < length[:, None, None]).expand(batch, rows, keys)
    if o.key_mask is not None:
        visible = visible & o.key_mask[:, None]
    if o.block_table is not None:
        exists = (o.block_table >= 0) & (o.block_table < len(k))
        visible = visible & exists.repeat_interleave(k.shape[1], dim=1)[:, None]
    if o.causal:
        visible = visible & (slot <= own_slot[..., None])
    if o.window is not None:
        position = slot.expand(batch, keys) if o.positions is None else o.positions.long()
        own_position = position.gather(1, own_slot.clamp(min=0))
        visible = visible & (own_position[..., None] - position[:, None] < o.window)
    return visible[:, None]


def _scaled(products: Tensor, visible: Tensor, o: AttentionOptions | PackedOptions) -> Tensor:
    scores = products * o.scale
    if o.softcap is not None:
        scores = o.softcap * torch.tanh(scores / o.softcap)
    return scores.masked_fill(~visible, -inf)


def _scores(q: Tensor, k: Tensor, visible: Tensor, o: AttentionOptions) -> Tensor:
    return _scaled(q.float() @ _per_head(k, q.shape[1], o.block_table).mT, visible, o)


def _probabilities(scores: Tensor, visible: Tensor, lse: Tensor) -> Tensor:
    return torch.where(visible & ~lse.isinf()[..., None], (scores - lse[..., None]).exp(), 0.0)


def _add_mass(p: Tensor, visible: Tensor, o: AttentionOptions) -> None:
    if o.mass is None:
        return
    if o.row_weight is not None:
        weight = o.row_weight[:, None, :, None]
        p = torch.where(visible & (weight != 0), p * weight, 0.0)
    o.mass.add_(p.sum(2) if o.mass.dim() == 3 else p.sum((1, 2)))


@_in_float32
def attention(q: Tensor, k: Tensor, v: Tensor, o: AttentionOptions) -> tuple[Tensor, Tensor]:
    visible = _visible(q, k, o)
    scores = _scores(q, k, visible, o)
    lse = scores.logsumexp(-1)
    if o.sinks is not None:
        lse = torch.logaddexp(lse, o.sinks[:, None])
    p = _probabilities(scores, visible, lse)
    _add_mass(p, visible, o)
    values = torch.where(visible.any(2)[..., None], _per_head(v, q.shape[1], o.block_table), 0.0)
    return (p @ values).to(q.dtype), lse


@_in_float32
def attention_mass(q: Tensor, k: Tensor, lse: Tensor, o: AttentionOptions) -> None:
    visible = _visible(q, k, o)
    _add_mass(_probabilities(_scores(q, k, visible, o), visible, lse), visible, o)


def segments_of_rows(rows: int, o: PackedOptions) -> tuple[Tensor, Tensor]:
    """Where each segment starts [S + 1], and each row's segment [T]."""
    starts = o.row_starts.long().clamp(0, rows).cummax(0).values
    return starts, (torch.arange(rows, device=starts.device)[:, None] >= starts[1:-1]).sum(1)


def packed_visible(starts: Tensor, segment: Tensor, k_cache: Tensor, o: PackedOptions, part: slice) -> Tensor:
    """bool [rows in `part`, N + T]: which slots of its cached sequence, and then which rows, each row sees."""
    keys = key_shape(k_cache, o.block_table)[1]
    every, slot = torch.arange(len(segment), device=starts.device), torch.arange(keys, device=starts.device)
    prefix = o.prefix_len.long().clamp(0, keys)[segment]
    position = prefix + every - starts[segment] if o.positions is None else o.positions.long()
    row, prefix, segment = every[part], prefix[part], segment[part]
    sequence = o.sequence[segment]
    batch = len(k_cache if o.block_table is None else o.block_table)
    cached = (slot < prefix[:, None]) & ((sequence >= 0) & (sequence < batch))[:, None]
    if o.key_mask is not None:
        cached = cached & o.key_mask[segment]
    if o.block_table is not None:
        pages = o.block_table[sequence.clamp(0, batch - 1)]
        cached = cached & ((pages >= 0) & (pages < len(k_cache))).repeat_interleave(k_cache.shape[1], dim=1)
    own = (every >= starts[segment, None]) & (every <= row[:, None])
    if o.row_mask is not None:
        own = own & o.row_mask
    visible = torch.cat([cached, own], dim=1) & ((row >= starts[0]) & (row < starts[-1]))[:, None]
    if o.window is not None:
        visible = visible & (position[part, None] - torch.cat([slot, position]) < o.window)
    return visible


def _mix(p: Tensor, visible: Tensor, values: Tensor) -> Tensor:
    """`p @ values`, in which a value that is not finite spoils only the rows that see it."""
    broken = ~values.isfinite()
    return (p @ values.masked_fill(broken, 0)).masked_fill(visible.float() @ broken.float() > 0, nan)


@_in_float32
def packed_attention(
    q: Tensor, k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, o: PackedOptions, part: slice = slice(None)
) -> tuple[Tensor, Tensor]:
    """Every row is multiplied with every cached sequence and keeps its own, so no index is read on the host.

    `part` picks the rows to compute, for `pieces.py`.
    """
    rows, heads, _ = q.shape
    keys = key_shape(k_cache, o.block_table)[1]
    batch = len(k_cache if o.block_table is None else o.block_table)
    starts, segment = segments_of_rows(rows, o)
    visible = packed_visible(starts, segment, k_cache, o, part)
    row, segment = torch.arange(rows, device=q.device)[part], segment[part]
    sequence = o.sequence[segment, None]

    def cached(x: Tensor, b: int) -> Tensor:
        one = (x[b : b + 1], None) if o.block_table is None else (x, o.block_table[b : b + 1])
        return _per_head(one[0], heads, one[1])[0]

    queries, own_k, own_v = (_per_head(x.transpose(0, 1)[None], heads, None)[0] for x in (q[part], k, v))
    products = queries.new_zeros(heads, len(row), keys)
    for b in range(batch):
        products = torch.where(sequence == b, queries @ cached(k_cache, b).mT, products)
    scores = _scaled(torch.cat([products, queries @ own_k.mT], dim=2), visible, o)
    lse = scores.logsumexp(-1)
    if o.sinks is not None:
        lse = torch.logaddexp(lse, o.sinks[:, None])
    p = _probabilities(scores, visible, lse)
    out = _mix(p[..., keys:], visible[:, keys:], own_v)
    for b in range(batch):
        out = torch.where(sequence == b, out + _mix(p[..., :keys], visible[:, :keys], cached(v_cache, b)), out)
    if o.mass is not None:
        first, stop = (starts[:-1], starts[1:]) if o.mass_rows is None else o.mass_rows.long().clamp(0, rows).unbind(1)
        summed = (row >= first[:, None]) & (row < stop[:, None]) & (first[:, None] >= starts[segment])
        lines = _mix(summed.float(), summed, p[..., :keys])
        o.mass.add_(lines.transpose(0, 1) if o.mass.dim() == 3 else lines.sum(0))
    return out.transpose(0, 1).contiguous().to(q.dtype), lse.T.contiguous()


def topk_mask(scores: Tensor, eligible: Tensor, ratio: float) -> Tensor:
    count = (eligible.sum(-1, keepdim=True).double() * ratio).floor().clamp(min=1 if ratio > 0 else 0)
    # Two stable sorts: by score, then numbers before NaN before the ineligible.
    order = scores.float().argsort(dim=-1, descending=True, stable=True)
    tier = torch.where(eligible, scores.isnan().long(), 2)
    order = order.gather(-1, tier.gather(-1, order).argsort(dim=-1, stable=True))
    return (order.argsort(-1) < count) & eligible


def token_stats(logits: Tensor, targets: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """[R, V] and int64 [R] -> entropy, logprob (NaN with no targets) and logsumexp, float32 [R] each."""
    logits = logits.float()
    # Not `log_softmax`: its running sum costs 2e-4 nats of entropy on a vocabulary of 262144.
    shifted = logits - logits.amax(-1, keepdim=True)
    logp = shifted - shifted.logsumexp(-1, keepdim=True)
    entropy = torch.special.entr(logp.exp()).sum(-1)
    if targets is None:
        return entropy, torch.full_like(entropy, nan), logits.logsumexp(-1)
    inside = targets.clamp(0, logits.shape[1] - 1)
    logprob = torch.where(inside == targets, logp.gather(1, inside[:, None])[:, 0], nan)
    return entropy, logprob, logits.logsumexp(-1)


@_in_float32
def linear_token_stats(
    hidden: Tensor, weight: Tensor, targets: Tensor | None, bias: Tensor | None, softcap: float | None
) -> tuple[Tensor, Tensor, Tensor]:
    """`token_stats` for hidden [R, K] and weight [V, K]."""
    logits = F.linear(hidden.float(), weight.float(), None if bias is None else bias.float())
    return token_stats(logits if softcap is None else softcap * torch.tanh(logits / softcap), targets)


ACTIVATION_FUNCTIONS: dict[str | None, Callable[[Tensor], Tensor]] = {
    None: lambda x: x,
    "relu": F.relu,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
}


@_in_float32
def linear(x: Tensor, weight: Tensor, o: LinearOptions) -> Tensor:
    """[R, K] and [N, K] -> [R, N], rounded once, at the end."""
    rows, activate = x.float(), ACTIVATION_FUNCTIONS[o.activation]
    if o.norm_weight is not None:
        rows = rows - rows.mean(-1, keepdim=True) if o.norm == "layer" else rows
        rows = rows * torch.rsqrt(rows.square().mean(-1, keepdim=True) + o.eps) * o.norm_weight
        rows = rows if o.norm_bias is None else rows + o.norm_bias

    def product(matrix: Tensor, bias: Tensor | None) -> Tensor:
        return F.linear(rows, matrix.float(), None if bias is None else bias.float())

    out = product(weight, o.bias)
    out = activate(out) if o.gate is None else activate(product(o.gate, o.gate_bias)) * out
    return (out if o.residual is None else out + o.residual).to(x.dtype)


def beam_rerank(
    confidence: Tensor, span_ids: Tensor, threshold: float, reduce: str, valid: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """[B, beams, T] -> index int64 [B], accepted bool [B], beam_confidence float32 [B, beams]."""
    inside = span_ids >= 0
    value = torch.where(inside, confidence.float(), inf)
    if reduce == "mean":
        span = (span_ids != span_ids.roll(1, -1)).cumsum(-1)
        same = span[..., None] == span[..., None, :]
        value = torch.where(same, value[..., None, :], 0.0).sum(-1) / same.sum(-1)
    beam_confidence = F.pad(value, (0, 1), value=inf).amin(-1)
    passes = beam_confidence >= threshold
    if valid is not None:
        passes = passes & valid
    return passes.int().argmax(-1), passes.any(-1), beam_confidence
