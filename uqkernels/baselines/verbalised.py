"""Verbalised confidence: asks the model how sure it is of its answer.

Kadavath et al. (2022), https://arxiv.org/abs/2207.05221
"""

import re
from dataclasses import dataclass

from uqkernels.hf.loop.generating import generate_unscored
from uqkernels.scoring.batches.batch import Batch
from uqkernels.scoring.batches.needs import Needs

PROMPT = (
    "{question}\nProposed answer: {answer}\n"
    "From 0 to 100, how confident are you that the proposed answer is correct? Answer with a number."
)
_REPLY_TOKENS = 12


def stated_confidence(reply: str) -> float | None:
    """The reply's first number, 0 to 100, as a share. Between 0 and 1 it is a share already, unless it has a %."""
    found = re.search(r"(-?\d*\.?\d+)\s*(%?)", re.sub(r"\b0 to 100\b", "", reply))
    if found is None or not 0 <= (value := float(found[1])) <= 100:
        return None
    return value if "." in found[1] and value <= 1 and not found[2] else value / 100


@dataclass(frozen=True)
class Verbalised:
    """One minus the stated confidence. A reply with no number gives no score."""

    name = "verbalised"
    needs = Needs(model=True)

    def __call__(self, batch: Batch) -> list[float | None]:
        pairs = zip(batch.questions, batch.answers, strict=True)
        inputs = batch.inputs([q._replace(text=PROMPT.format(question=q.text, answer=answer)) for q, answer in pairs])
        model, options = (
            batch.loaded.model,
            {**inputs, "max_new_tokens": _REPLY_TOKENS, "do_sample": False, "num_beams": 1},
        )
        generation, start = generate_unscored(model, **options), inputs["input_ids"].shape[1]
        replies = model.generate(**options)[:, start:].tolist() if generation is None else generation.token_ids
        stated = (stated_confidence(batch.text(ids)) for ids in replies)
        return [None if value is None else 1 - value for value in stated]
