"""The ops written a second time, row by row from their description, sharing nothing with their `reference`.

In float64 they are the truth. In the inputs' dtype they are the plain PyTorch that sets the tolerance.
"""

import itertools
import math

import torch


def key_count(k, block_table=None, **_):
    return k.shape[2] if block_table is None else block_table.shape[1] * k.shape[1]


def seen_keys(q, k, *, key_mask=None, kv_len=None, causal=True, window=None, positions=None, block_table=None, **_):
    """For each sequence and row, the list of the slots that it sees."""
    rows, keys = q.shape[2], key_count(k, block_table)
    seen = []
    for b in range(len(q)):
        length = keys if kv_len is None else min(max(int(kv_len[b]), 0), keys)
        shown = [True] * keys if key_mask is None else key_mask[b].tolist()
        slots = [j for j in range(length) if shown[j]]
        if block_table is not None:
            pages = block_table[b].tolist()
            slots = [j for j in slots if 0 <= pages[j // k.shape[1]] < len(k)]
        position = range(keys) if positions is None else positions[b].tolist()
        seen.append([])
        for own in range(length - rows, length):
            row = [j for j in slots if j <= own] if causal else slots
            seen[b].append(row if window is None else [j for j in row if position[own] - position[j] < window])
    return seen


def _take(cache, b, slots, block_table):
    """[Hkv, len(slots), D]"""
    if block_table is None:
        return cache[b][:, slots]
    return cache[block_table[b, slots // cache.shape[1]].long(), slots % cache.shape[1]].transpose(0, 1)


def attention(q, k, v, dtype, *, scale=None, row_weight=None, softcap=None, sinks=None, **visibility):
    """out [B, H, Q, D], lse [B, H, Q] and mass [B, H, N], all computed in `dtype`."""
    batch, heads, rows, size = q.shape
    table = visibility.get("block_table")
    out = torch.zeros(q.shape, dtype=dtype)
    lse = torch.zeros(batch, heads, rows, dtype=dtype)
    mass = torch.zeros(batch, heads, key_count(k, table), dtype=dtype)
    q, k, v = q.to(dtype), k.to(dtype), v.to(dtype)
    for b, sequence in enumerate(seen_keys(q, k, **visibility)):
        for i, row in enumerate(sequence):
            if not row:
                lse[b, :, i] = -math.inf if sinks is None else sinks
                continue
            slots = torch.tensor(row)
            keys, values = _take(k, b, slots, table), _take(v, b, slots, table)
            scores = (q[b, :, i].reshape(len(keys), -1, size) @ keys.mT).flatten(0, 1)
            scores = scores * (size**-0.5 if scale is None else scale)
            if softcap is not None:
                scores = (scores / softcap).tanh() * softcap
            if sinks is not None:
                scores = torch.cat([scores, sinks.to(dtype)[:, None]], dim=1)
            p = scores.softmax(1)[:, : len(row)]
            lse[b, :, i] = scores.logsumexp(1)
            out[b, :, i] = (p.reshape(len(keys), -1, len(row)) @ values).flatten(0, 1)
            weight = 1 if row_weight is None else float(row_weight[b, i])
            if weight != 0:
                mass[b].index_add_(1, slots, p * weight)
    return out, lse, mass


def _segment_starts(row_starts, rows):
    return list(itertools.accumulate((min(max(start, 0), rows) for start in row_starts.tolist()), max))


def packed_seen(
    q, k_cache, *, row_starts, sequence, prefix_len, key_mask=None, row_mask=None, positions=None, window=None,
    block_table=None, **_,
):  # fmt: skip
    """For each row that is in a segment: (segment, its cached sequence, the slots it sees, the rows it sees)."""
    keys, batch = key_count(k_cache, block_table), len(k_cache if block_table is None else block_table)
    starts = _segment_starts(row_starts, len(q))
    seen = {}
    for s, (b, prefix) in enumerate(zip(sequence.tolist(), prefix_len.tolist(), strict=True)):
        prefix, rows = min(max(prefix, 0), keys), range(starts[s], starts[s + 1])
        shown = [True] * keys if key_mask is None else key_mask[s].tolist()
        slots = [j for j in range(prefix) if shown[j] and 0 <= b < batch]
        if block_table is not None:
            slots = [j for j in slots if 0 <= block_table[b, j // k_cache.shape[1]] < len(k_cache)]
        own = [j for j in rows if row_mask is None or row_mask[j]]
        position = {i: prefix + i - starts[s] if positions is None else int(positions[i]) for i in rows}
        for i in rows:
            oldest = -math.inf if window is None else position[i] - window + 1
            seen[i] = s, b, [j for j in slots if j >= oldest], [j for j in own if j <= i and position[j] >= oldest]
    return seen


def packed_attention(q, k, v, k_cache, v_cache, dtype, *, scale=None, softcap=None, sinks=None, mass_rows=None, **rest):
    """out [T, H, D], lse [T, H] and mass [G, H, N]: `attention` for one row at a time, over the keys that it sees."""
    table, seen = rest.get("block_table"), packed_seen(q, k_cache, **rest)
    out, lse = torch.zeros(q.shape, dtype=dtype), torch.zeros(q.shape[:2], dtype=dtype)
    by_row = torch.zeros(*q.shape[:2], key_count(k_cache, table), dtype=dtype)
    for i in range(len(q)):
        _, b, slots, rows = seen.get(i, (None, None, [], []))
        keys, values = (x[rows].transpose(0, 1) for x in (k, v))
        if slots:
            keys = torch.cat([_take(k_cache, b, torch.tensor(slots), table), keys], dim=1)
            values = torch.cat([_take(v_cache, b, torch.tensor(slots), table), values], dim=1)
        one = attention(q[None, i, :, None], keys[None], values[None], dtype, scale=scale, softcap=softcap, sinks=sinks)
        out[i], lse[i], by_row[i, :, slots] = one[0][0, :, 0], one[1][0, :, 0], one[2][0, :, : len(slots)]
    spans = (
        list(itertools.pairwise(_segment_starts(rest["row_starts"], len(q))))
        if mass_rows is None
        else mass_rows.tolist()
    )
    mass = torch.zeros(len(spans), *by_row.shape[1:], dtype=dtype)
    for line, (start, stop) in zip(mass, spans, strict=True):
        if (first := max(start, 0)) in seen:
            line += by_row[[i for i in seen if first <= i < stop and seen[i][0] == seen[first][0]]].sum(0)
    return out, lse, mass


def token_stats(logits, targets):
    """entropy, logprob and logsumexp of [R, V], in the logits' dtype."""
    lse = logits.logsumexp(1)
    logp = logits - lse[:, None]
    entropy = -torch.where(logp == -math.inf, 0, logp.exp() * logp).sum(1)
    logprob = [row[t] if 0 <= t < len(row) else math.nan for row, t in zip(logp, targets.tolist(), strict=True)]
    return entropy, torch.tensor(logprob, dtype=logits.dtype), lse


def topk_mask(scores, eligible, ratio):
    mask = torch.zeros(scores.shape, dtype=torch.bool)
    for b, (row, allowed) in enumerate(zip(scores.tolist(), eligible.tolist(), strict=True)):
        ranked = sorted((1, 0, j) if math.isnan(x) else (0, -x, j) for j, x in enumerate(row) if allowed[j])
        count = max(1, int(len(ranked) * ratio)) if ratio else 0
        mask[b, [j for *_, j in ranked[:count]]] = True
    return mask


def beam_confidence(confidence, span_ids, reduce):
    """float64 [B, beams]"""
    result = torch.zeros(confidence.shape[:2], dtype=torch.float64)
    for b, beam in itertools.product(*map(range, result.shape)):
        tokens = zip(span_ids[b, beam].tolist(), confidence[b, beam].tolist(), strict=True)
        spans = [[x for _, x in run] for span, run in itertools.groupby(tokens, lambda t: t[0]) if span >= 0]
        values = [min(span) if reduce == "min" else sum(span) / len(span) for span in spans]
        broken = any(math.isnan(x) for span in spans for x in span)
        result[b, beam] = math.nan if broken else min(values, default=math.inf)
    return result
