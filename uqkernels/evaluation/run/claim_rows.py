"""The `fields` and `claims` of a row of results. `labelling.py` then fills in their labels."""

import json
from typing import Any

from uqkernels.evaluation.datasets.items import Item
from uqkernels.evaluation.datasets.truth import Truth
from uqkernels.scoring.answer import Answer
from uqkernels.scoring.claims.claim import Claim


def _value(answer: Answer, claim: Claim) -> str:
    """The field's text with JSON's escapes undone."""
    assert answer.text is not None
    if answer.text[claim.start - 1] == '"':
        return json.loads(f'"{claim.text}"')
    return "" if claim.text in ('""', "null") else claim.text


def field_entries(item: Item, answer: Answer) -> dict[str, dict[str, Any]]:
    """An entry for each field that was asked for. One that the answer lacks has no text or signals."""
    entries, found = {}, answer.fields
    for name, truth in item.fields.items():
        entry: dict[str, Any] = {"text": None, "truth": truth, "correct": None}
        entry |= {"doubt": 1.0, "doubtful": True, "logprob": None}
        if (claim := found.get(name)) is not None:
            entry |= {"text": _value(answer, claim), "doubt": claim.doubt, "doubtful": claim.doubtful}
            entry |= {"logprob": claim.signals["logprob"], "signals": claim.signals}
        entries[name] = entry
    return entries


def claim_entries(answer: Answer, truth: Truth | None) -> list[dict[str, Any]]:
    """With `truth`, a claim that names one of its concepts gets a `concept`."""
    assert answer.claims is not None and answer.text is not None
    concepts = truth.concepts_of(answer.text, answer.claims) if truth else [None] * len(answer.claims)
    return [
        claim.to_json() | ({"concept": concept} if concept else {}) | {"correct": None}
        for claim, concept in zip(answer.claims, concepts, strict=True)
    ]
