"""Branches that run through the model's own forward pass, for a captioner that the decode loop does not know."""

import copy
from typing import Any

import torch
from torch import Tensor

from uqkernels.hf.branches.prefill import Start, forward
from uqkernels.hf.branches.shared_cache import Probe, SharedCache, halves, holds_only_keys
from uqkernels.hf.fuse import requests
from uqkernels.hf.models.anatomy import CACHE
from uqkernels.hf.observe.prompt import repeat


def _cache_tensors(cache: Any) -> list[Tensor]:
    layers = [layer for half in halves(cache) if half is not None for layer in half.layers]
    return [x for layer in layers for x in vars(layer).values() if isinstance(x, Tensor)]


class _CopiedCache:
    """A cache for each branch, for attention that we cannot take over. The prefill still happens once."""

    def __init__(self, prompt_cache: Any, parents: Tensor, count: int) -> None:
        own, cross = halves(prompt_cache)
        self.cache = self._own = copy.deepcopy(own)
        self._own.reorder_cache(parents)
        if cross is not None:  # the same for all of a prompt's branches, so never reordered
            self.cache = copy.copy(prompt_cache)
            self.cache.self_attention_cache = self._own
            self.cache.cross_attention_cache = copy.copy(cross)
            self.cache.cross_attention_cache.layers = layers = [copy.copy(layer) for layer in cross.layers]
            for layer in layers:
                if layer.keys is not None:
                    layer.keys, layer.values = repeat(layer.keys, count), repeat(layer.values, count)

    def reorder(self, parents: Tensor) -> None:
        self._own.reorder_cache(parents)

    def nbytes(self) -> int:
        return sum(x.nbytes for x in _cache_tensors(self._own))


class Branches:
    """`count` continuations of each prompt, through the model's own forward pass and a cache of transformers'."""

    def __init__(self, prompts: Start, output: Any, probe: Probe, count: int, steps: int) -> None:
        """`output` is the prefill's, which `probe` watched."""
        self._decoder, self._output, self._cache, batch = prompts.decoder, output, output[CACHE], len(prompts.ids)
        self.ids = repeat(prompts.ids, count)
        self.shared = probe.can_share(self._cache, prompts.ids.shape[1], steps)
        self._keys: SharedCache | _CopiedCache
        if self.shared:
            self._keys = SharedCache(self._cache, probe, batch * count, steps)
        else:
            parents = torch.arange(batch, device=self.ids.device).repeat_interleave(count)
            self._keys = _CopiedCache(self._cache, parents, count)

        def per_branch(name: str, value: Any) -> Any:
            if name == "encoder_outputs":
                return type(value)(**{key: per_branch(key, x) for key, x in value.items()})
            if not isinstance(value, Tensor) or value.dim() == 0:
                return value
            dim = 1 if name == "position_ids" and value.dim() == 3 else 0  # Qwen's are [axes, B, P]
            return repeat(value, count, dim) if value.shape[dim] == batch else value

        self._kwargs = {name: per_branch(name, value) for name, value in prompts.kwargs.items()}

    def feed(self, tokens: Tensor, *, logits: bool = True, states: bool = False) -> tuple[Any, Any]:
        """Append tokens [B * count, Q]. Returns logits [B * count, Q, V] and states [.., Q, D], as asked."""
        if tokens.shape[1] > 1 and not holds_only_keys(self._cache):
            # Recurrent layers resume from their state for a single token only.
            steps = [self.feed(token, logits=logits, states=states) for token in tokens.split(1, dim=1)]
            first, second = (None if part[0] is None else torch.cat(part, 1) for part in zip(*steps, strict=True))
            return first, second
        # One token at a time, since transformers extends token types by copying as many as it adds.
        for _ in range(tokens.shape[1]):
            self._kwargs = self._decoder._update_model_kwargs_for_generation(
                self._output, self._kwargs, is_encoder_decoder=self._decoder.config.is_encoder_decoder
            )
        self._kwargs[CACHE] = self._keys.cache
        self.ids = torch.cat([self.ids, tokens], dim=1)
        tap = None
        if isinstance(self._keys, SharedCache):
            tap = self._keys
            tap.reserve(tokens.shape[1])
        with requests.same_request():
            output, hidden = forward(
                self._decoder,
                self.ids,
                self._kwargs,
                tap,
                states,
                all_logits=logits,
                next_sequence_length=tokens.shape[1],
            )
        return output.logits if logits else None, hidden

    def reorder(self, parents: Tensor) -> None:
        """Row r becomes a copy of row `parents[r]`, which must belong to the same prompt."""
        self.ids = self.ids[parents]
        self._keys.reorder(parents)

    def cache_bytes(self) -> int:
        """The prompts' keys and values, and the branches'."""
        return sum(x.nbytes for x in _cache_tensors(self._cache)) + self._keys.nbytes()
