"""The helper models of the sampling methods: one judges entailment, and one rephrases questions."""

import functools
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from uqkernels.errors import InputError
from uqkernels.hf.fuse.api import fuse
from uqkernels.hf.loop.sampling import sample
from uqkernels.hf.models.anatomy import CACHE
from uqkernels.hf.models.defaults import ENTAILMENT_MODEL, REPHRASING_MODEL

Entails = Callable[[Sequence[tuple[str, str]]], Sequence[bool]]

_REMEMBERED_PAIRS, _PAIRS_AT_ONCE = 4096, 32
_REQUEST = "Rephrase this question and keep its meaning. Do not answer it.\n{}"
_EXAMPLES = (
    ("What colour is the boat on the left?", "Which colour does the boat on the left have?"),
    ("Is anyone standing near the door?", "Is a person standing close to the door?"),
)


def _load(auto: Any, name: str, device: str) -> tuple[Any, Any]:
    try:
        model = auto.from_pretrained(name, dtype=torch.float32 if device == "cpu" else "auto", trust_remote_code=False)
        return fuse(model.to(device).eval()), AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot load {name}: {str(error).strip().splitlines()[0]}") from None


class Entailment:
    """Whether each premise entails its hypothesis, by a classifier with an "entailment" label."""

    def __init__(self, name: str = ENTAILMENT_MODEL, device: str = "cpu") -> None:
        self.model, self.tokenizer = _load(AutoModelForSequenceClassification, name, device)
        labels = {label.lower(): index for index, label in self.model.config.id2label.items()}
        if "entailment" not in labels:
            raise InputError(f'{name} is not an entailment model: it has no label "entailment"')
        self._label = labels["entailment"]
        self._known: OrderedDict[tuple[str, str], bool] = OrderedDict()

    @torch.no_grad()
    def __call__(self, pairs: Sequence[tuple[str, str]]) -> list[bool]:
        new = sorted({pair for pair in pairs if pair not in self._known}, key=lambda p: (len(p[0] + p[1]), p))
        for start in range(0, len(new), _PAIRS_AT_ONCE):
            some = new[start : start + _PAIRS_AT_ONCE]
            inputs = self.tokenizer(
                *map(list, zip(*some, strict=True)),
                padding=True,
                truncation=True,
                split_special_tokens=True,
                return_tensors="pt",
            )
            labels = self.model(**inputs.to(self.model.device)).logits.argmax(-1)
            self._known.update(zip(some, (labels == self._label).tolist(), strict=True))
        verdicts = [self._known[pair] for pair in pairs]
        while len(self._known) > _REMEMBERED_PAIRS:
            self._known.popitem(last=False)
        return verdicts


class Rephraser:
    """Rewords a prompt up to its first question mark, and keeps what follows: the choices and instructions."""

    def __init__(self, name: str = REPHRASING_MODEL, device: str = "cpu") -> None:
        self.model, self.tokenizer = _load(AutoModelForCausalLM, name, device)
        if not self.tokenizer.chat_template:
            raise InputError(f"{name} has no chat template, which rephrasing needs")
        self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token

    def _chat(self, question: str) -> str:
        turns = [turn for given, wanted in _EXAMPLES for turn in (_REQUEST.format(given), wanted)]
        texts = enumerate([*turns, _REQUEST.format(question)])
        messages = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in texts]
        return self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)

    @torch.no_grad()
    def _inputs(self, questions: Sequence[str]) -> dict[str, Any]:
        """Most of each prompt is the same worked examples, so they are cached once, and the padding follows them."""
        rows = self.tokenizer(list(map(self._chat, questions)), add_special_tokens=False).input_ids
        last = min(map(len, rows)) - 1
        common = next((index for index in range(last) if len({row[index] for row in rows}) > 1), last)
        own = self.tokenizer.pad(
            {"input_ids": [row[common:] for row in rows]}, padding_side="left", return_tensors="pt"
        )
        head = torch.tensor([rows[0][:common]] * len(rows), dtype=torch.long)
        inputs = {
            "input_ids": torch.cat([head, own.input_ids], 1).to(self.model.device),
            "attention_mask": torch.cat([torch.ones_like(head), own.attention_mask], 1).to(self.model.device),
        }
        cache = self.model(inputs["input_ids"][:1, :common], use_cache=True, logits_to_keep=1)[CACHE]
        cache.batch_repeat_interleave(len(rows))
        return {**inputs, CACHE: cache}

    def __call__(self, prompts: Sequence[str], temperatures: Sequence[float], seeds: Sequence[int]) -> list[str]:
        """One rewording for each prompt, at its own temperature. A reply that is no question leaves it as it was."""
        asked = [prompt[: prompt.find("?") + 1] or prompt.partition("\n")[0] for prompt in prompts]
        limits = [8 + 2 * len(ids) for ids in self.tokenizer(asked, add_special_tokens=False).input_ids]
        drawn = sample(self.model, self._inputs(asked), seeds, 1, temperatures, max(limits))
        reworded = []
        for prompt, old, (ids,), limit in zip(prompts, asked, drawn.token_ids, limits, strict=True):
            new = self.tokenizer.decode(ids[:limit], skip_special_tokens=True).strip()
            new = new[: new.find("?") + 1] if old.endswith("?") else new
            reworded.append((new or old) + prompt[len(old) :])
        return reworded


# Methods hold names, so that they stay plain data. Each process loads a model once.
entailment = functools.cache(Entailment)
rephraser = functools.cache(Rephraser)
