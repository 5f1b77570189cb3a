"""Whole models with random weights in bfloat16, their prompts, and the stock pass that results are checked against."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import transformers
from torch import Tensor

from bench.gpu.rig import Rig
from uqkernels.hf.backend import NAME
from uqkernels.hf.definition import eager_decoder, with_answer
from uqkernels.hf.models import random_llava

Inputs = dict[str, Tensor]

# In nats, on average. bfloat16 moves a log-probability by hundredths, and wrong attention by about one.
_ROUNDING = 0.25
_REHEARSAL_VOCABULARY = 512  # The interpreter would spend most of its time on a real one.


class RandomModel:
    """A subclass sets `model`, and gives `image` and `image_tokens`."""

    model: Any
    image_tokens: list[int]

    def __init__(self, rig: Rig) -> None:
        self.rig = rig

    def image(self, ids: Tensor) -> Inputs:
        """The other inputs of the prompt `ids`, with new pixels."""
        raise NotImplementedError

    def prompt(self, number: int = 0) -> Inputs:
        """Each `number` has another length, and a 32-token answer to one shares no length with that to another.

        Real prompts seldom repeat a length, and a kernel that is planned or compiled for each one must pay for it.
        """
        before, question = (torch.randint(3, 256, (count,)).tolist() for count in (5 + 40 * number, 24 + number))
        ids = torch.tensor([before + self.image_tokens + question], device=self.rig.device)
        return {"input_ids": ids, "attention_mask": torch.ones_like(ids), **self.image(ids)}

    @contextlib.contextmanager
    def under(self, implementation: str) -> Iterator[None]:
        self.model.set_attn_implementation(implementation)
        try:
            yield
        finally:
            self.model.set_attn_implementation(NAME)

    def generate(self, inputs: Inputs, tokens: int, **options: Any) -> Any:
        return self.model.generate(**inputs, max_new_tokens=tokens, **options)

    def rounds(
        self, contestants: Sequence[Callable[[Inputs], dict[str, float]]], count: int = 5
    ) -> dict[str, list[float]]:
        """The seconds that the contestants report, after a warm-up. A round gives all of them one new prompt."""
        times: dict[str, list[float]] = {}
        # The longest goes first, so that a static cache never has to grow.
        for place, number in enumerate(self.rig.pick([count + 1, *range(1, count + 1)], [1])):
            inputs = self.prompt(number)
            for contestant in contestants[:: -1 if place % 2 else 1]:
                for name, seconds in contestant(inputs).items():
                    times.setdefault(name, []).append(seconds)
        return {name: own[self.rig.pick(1, 0) :] for name, own in times.items()}

    def check_logprobs(
        self, inputs: Inputs, tokens: Sequence[int], logprobs: Sequence[float], hidden: Sequence[int] = ()
    ) -> float:
        """The mean distance from the stock model's, with the prompt's columns `hidden` masked."""
        whole = with_answer(self.model, inputs, tokens)
        ids = whole["input_ids"]
        whole["attention_mask"] = whole["attention_mask"].index_fill(1, ids.new_tensor(hidden), 0)
        with eager_decoder(self.model):
            logits = self.model(**whole, use_cache=False, logits_to_keep=len(tokens) + 1).logits
        stock = logits[0, :-1].float().log_softmax(-1).gather(1, ids[0, -len(tokens) :, None])[:, 0]
        error = (stock - stock.new_tensor(logprobs)).abs().mean().item()
        if not error <= _ROUNDING:
            raise AssertionError(f"the log-probabilities are {error:.3g} from the stock model's")
        return error


class Llava(RandomModel):
    """LLaVA-1.5-7B. An image is 576 tokens."""

    def __init__(self, rig: Rig) -> None:
        super().__init__(rig)
        self.model = random_llava.llava(rig.pick("7b", "toy"), torch.bfloat16, rig.device)
        self.image_tokens = [random_llava.IMAGE_TOKEN] * 576
        if rig.rehearse:
            head = self.model.lm_head
            head.weight.data = head.weight.data[:_REHEARSAL_VOCABULARY]
            head.out_features = self.model.config.text_config.vocab_size = _REHEARSAL_VOCABULARY

    def image(self, ids: Tensor) -> Inputs:
        return {"pixel_values": self.rig.randn(1, 3, 336, 336)}


class Qwen(RandomModel):
    """Qwen2.5-VL-7B: grouped heads, three positions for each token, and a large vocabulary. An image is 784 tokens."""

    def __init__(self, rig: Rig) -> None:
        super().__init__(rig)
        layers, width, ffn, heads, kv_heads = rig.pick((28, 3584, 18944, 28, 4), (4, 256, 64, 2, 1))
        vocabulary, self._side = rig.pick((152064, 56), (_REHEARSAL_VOCABULARY, 8))
        tower = rig.pick(
            {"hidden_size": 1280, "intermediate_size": 3420},
            {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2},
        )
        start, image, video = range(vocabulary - 3, vocabulary)
        config = transformers.Qwen2_5_VLConfig(
            text_config={
                "vocab_size": vocabulary, "num_hidden_layers": layers, "hidden_size": width, "intermediate_size": ffn,
                "num_attention_heads": heads, "num_key_value_heads": kv_heads,
                "bos_token_id": None, "eos_token_id": None,
                "rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]},
            },
            vision_config={**tower, "out_hidden_size": width},
            vision_start_token_id=start, image_token_id=image, video_token_id=video,
        )  # fmt: skip
        with torch.device(rig.device):
            auto = transformers.AutoModelForImageTextToText
            self.model = auto.from_config(config, dtype=torch.bfloat16, attn_implementation=NAME).eval()
        self.model.generation_config.update(eos_token_id=None, pad_token_id=0, suppress_tokens=[start, image, video])
        self.image_tokens = [start, *[image] * (self._side**2 // 4)]

    def image(self, ids: Tensor) -> Inputs:
        return {
            "pixel_values": self.rig.randn(self._side**2, 3 * 2 * 14 * 14),
            "image_grid_thw": ids.new_tensor([[1, self._side, self._side]]),
            "mm_token_type_ids": (ids == self.model.config.image_token_id).long(),
        }
