"""Beam search over prompts that were read once. It keeps each token's statistics."""

from dataclasses import dataclass

import torch
from torch import Tensor, inf

from uqkernels import ops
from uqkernels.errors import InputError
from uqkernels.hf.branches.shared_prompts import SharedPrompts
from uqkernels.hf.observe.prompt import repeat


@dataclass(frozen=True)
class Continuations:
    """n token sequences for each of B prompts. What lies beyond a sequence's length means nothing."""

    tokens: Tensor  # int64 [B, n, T]
    lengths: Tensor  # int64 [B, n], end token included; 0 where there is no sequence
    logprob: Tensor  # float32 [B, n, T], like the next two from the raw logits
    entropy: Tensor
    logsumexp: Tensor
    states: Tensor | None = None  # [B, n, T, D]: the last state after each token is fed in, end tokens aside
    scores: Tensor | None = None  # [B, n], from a search: transformers' `sequences_scores`
    likeliest: Tensor | None = None  # int64 [B, n, T], from teacher forcing: the model's own choice
    cache_bytes: int = 0  # from a search


@dataclass
class _Hypotheses:
    scores: Tensor  # [B, n]; -inf for none
    path: Tensor  # int64 [B, n, T, 2]: the token (-1 beyond the end), and the beam that it was fed to
    stats: Tensor  # [B, n, T, 3]

    def take(self, index: Tensor, scores: Tensor) -> "_Hypotheses":
        prompt = torch.arange(len(index), device=index.device)[:, None]
        return _Hypotheses(scores, self.path[prompt, index], self.stats[prompt, index])

    def best(self, count: int, scores: Tensor) -> tuple["_Hypotheses", Tensor]:
        scores, index = scores.topk(count)
        return self.take(index, scores), index


@torch.no_grad()
def search(prompts: SharedPrompts, beams: int, length_penalty: float = 0.0, states: bool = False) -> Continuations:
    """The beams and scores of transformers' beam search, best first."""
    batch, steps, device = len(prompts), prompts.max_new_tokens, prompts.ids.device
    branches = prompts.branches(beams, steps if states else steps - 1)
    ends = torch.tensor(prompts.ends, dtype=torch.long, device=device)
    prompt, slot = torch.arange(batch, device=device)[:, None], torch.arange(beams, device=device)
    finished = _Hypotheses(
        torch.full((batch, beams), -inf, device=device),
        torch.full((batch, beams, steps, 2), -1, device=device),
        torch.zeros(batch, beams, steps, 3, device=device),
    )
    # The beams start out equal, so only the first may branch.
    running = _Hypotheses(torch.where(slot == 0, 0.0, finished.scores), finished.path, finished.stats)
    improvable = torch.ones(batch, 1, dtype=torch.bool, device=device)
    logits, process, fed = repeat(prompts.logits, beams), prompts.processors(beams), []

    for step in range(steps):
        last = step == steps - 1
        logits = logits.to(device)
        stats = ops.token_stats(logits)
        logprobs = process(branches.ids, logits - stats.logsumexp[:, None])
        totals = (logprobs + running.scores.view(-1, 1)).view(batch, -1)
        # Enough that `beams` of them go on, even if every beam's best tokens are end tokens.
        scores, choice = totals.topk(min(max(2, 1 + len(ends)) * beams, totals.shape[1]))
        parent, token = choice // logits.shape[1], choice % logits.shape[1]
        row = prompt * beams + parent
        candidates = running.take(parent, scores)
        logsumexp = stats.logsumexp[row]
        candidates.stats[:, :, step] = torch.stack([logits[row, token] - logsumexp, stats.entropy[row], logsumexp], -1)
        candidates.path[:, :, step, 0] = token
        candidates.path[:, :beams, step, 1] = slot  # right on the last step, where the best are fed as they are
        ended = torch.isin(token, ends) | last

        final = torch.where(ended & improvable, scores / (step + 1) ** length_penalty, -inf)[:, :beams]
        pool = _Hypotheses(
            torch.cat([finished.scores, final], 1),
            torch.cat([finished.path, candidates.path[:, :beams]], 1),
            torch.cat([finished.stats, candidates.stats[:, :beams]], 1),
        )
        finished, _ = pool.best(beams, pool.scores)
        if last:
            if not states:
                break
            kept = slot.expand(batch, -1)  # one closing step gives the last token's state
        else:
            running, kept = candidates.best(beams, scores.masked_fill(ended, -inf))
            running.path[:, :, step, 1] = slot
            hope = steps if prompts.early_stopping == "never" and length_penalty > 0 else step + 1
            worst = finished.scores[:, -1:]
            improvable &= running.scores[:, :1] / hope**length_penalty > worst
            if prompts.early_stopping is True:
                improvable &= worst == -inf
            if not improvable.any():
                break
        branches.reorder(row.gather(1, kept).flatten())
        logits, hidden = branches.feed(token.gather(1, kept).view(-1, 1), states=states)
        logits = logits[:, 0]
        fed.append(hidden)

    tokens, beam = finished.path.unbind(-1)
    lengths = (tokens >= 0).sum(-1).masked_fill(~finished.scores.isfinite(), 0)
    if not lengths[:, 0].all():
        raise InputError("no beam has a finite score: the logits are NaN, or the options forbid every token")
    width = int(lengths.max())
    gathered = None
    if states:
        # A search of one step may have fed nothing; its captions are bare end tokens, which have no state.
        table = torch.cat(fed or [branches.feed(token[:, :beams].reshape(-1, 1), states=True)[1]], 1).to(device)
        time = torch.arange(width, device=device).clamp(max=table.shape[1] - 1)
        gathered = table[prompt[..., None] * beams + beam[..., :width].clamp(min=0), time]
    logprob, entropy, logsumexp = finished.stats[:, :, :width].unbind(-1)
    return Continuations(
        tokens[..., :width].clamp(min=0), lengths, logprob, entropy, logsumexp,
        states=gathered, scores=finished.scores, cache_bytes=branches.cache_bytes(),
    )  # fmt: skip
