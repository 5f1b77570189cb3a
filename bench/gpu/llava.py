"""The model of the last two steps, and the stock pass that their results are checked against."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from bench.gpu.rig import Rig, Timer, Work
from uqkernels.hf.models import random_llava

# In nats, on average. bfloat16 moves a log-probability by hundredths, and wrong attention by about one.
_ROUNDING = 0.25


class Llava:
    """LLaVA-1.5-7B with random weights in bfloat16, and one prompt."""

    def __init__(self, rig: Rig) -> None:
        self.rig = rig
        self.model = random_llava.llava(rig.pick("7b", "toy"), torch.bfloat16, rig.device)
        if rig.rehearse:  # The interpreter would spend most of its time on the vocabulary.
            head = self.model.lm_head
            head.weight.data = head.weight.data[:256]
            head.out_features = self.model.config.text_config.vocab_size = 256
        self.inputs = random_llava.prompt(self.model)
        self.prompt_length = self.inputs["input_ids"].shape[1]

    @contextlib.contextmanager
    def under(self, implementation: str) -> Iterator[None]:
        before = self.model.config._attn_implementation
        self.model.set_attn_implementation(implementation)
        try:
            yield
        finally:
            self.model.set_attn_implementation(before)

    def timed_under(self, implementation: str, work: Work) -> Timer:
        def timer() -> float:
            with self.under(implementation):
                return self.rig.eager(work)()

        return timer

    def generate(self, tokens: int, **options: Any) -> Any:
        return self.model.generate(**self.inputs, max_new_tokens=tokens, **options)

    def check_logprobs(self, tokens: Sequence[int], logprobs: Sequence[float], hidden: Sequence[int] = ()) -> float:
        """The mean distance from the stock model's, with the prompt's columns `hidden` masked."""
        prompt = self.inputs["input_ids"]
        ids = torch.cat([prompt, prompt.new_tensor([tokens])], dim=1)
        mask = torch.ones_like(ids).index_fill(1, prompt.new_tensor(hidden), 0)
        with self.under("eager"):
            logits = self.model(**{**self.inputs, "input_ids": ids, "attention_mask": mask}, use_cache=False).logits
        rows = logits[0, self.prompt_length - 1 : -1].float().log_softmax(-1)
        stock = rows.gather(1, ids[0, self.prompt_length :, None])[:, 0]
        error = (stock - stock.new_tensor(logprobs)).abs().mean().item()
        if not error <= _ROUNDING:
            raise AssertionError(f"the log-probabilities are {error:.3g} from the stock model's")
        return error
