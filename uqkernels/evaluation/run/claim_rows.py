"""The `fields` and `claims` of a row of results, each with its label."""

import json
from typing import Any

from uqkernels.claims.claim import Claim
from uqkernels.evaluation.datasets.items import Item
from uqkernels.evaluation.datasets.truth import Truth
from uqkernels.evaluation.datasets.values import same_value
from uqkernels.fields.shape import field_path
from uqkernels.vauq.answer import Answer


def _value(answer: Answer, claim: Claim) -> str:
    """The field's text with JSON's escapes undone."""
    assert answer.text is not None
    if answer.text[claim.start - 1] == '"':
        return json.loads(f'"{claim.text}"')
    return "" if claim.text in ('""', "null") else claim.text


def field_entries(item: Item, answer: Answer, match: str | None, date_order: str | None) -> dict[str, dict[str, Any]]:
    """An entry for each field that was asked for. One that the answer lacks is wrong, and has no text or signals."""
    entries, found = {}, answer.fields
    for name, truth in item.fields.items():
        entry: dict[str, Any] = {"text": None, "truth": truth, "correct": None if truth is None else False}
        entry |= {"doubt": 1.0, "doubtful": True, "logprob": None}
        if (claim := found.get(field_path(name))) is not None:
            entry |= {"text": _value(answer, claim), "doubt": claim.doubt, "doubtful": claim.doubtful}
            entry |= {"logprob": claim.signals["logprob"], "signals": claim.signals}
            if truth is not None:
                entry["correct"] = same_value(entry["text"], truth, match, date_order)
        entries[name] = entry
    return entries


def all_correct(entries: dict[str, dict[str, Any]]) -> bool | None:
    """The label of the whole answer: whether every field that has a true value is right."""
    labels = [entry["correct"] for entry in entries.values() if entry["truth"] is not None]
    return False if False in labels else None if None in labels or not labels else True


def claim_entries(
    item: Item, answer: Answer, fields: dict[str, dict[str, Any]], truth: Truth | None
) -> list[dict[str, Any]]:
    """An object's label comes from `truth`, and a field's from its entry in `fields`."""
    assert answer.claims is not None and answer.text is not None
    concepts = truth.concepts_of(answer.text, answer.claims) if truth else [None] * len(answer.claims)
    present, labels = truth.present(item) if truth else (), {field_path(x): own["correct"] for x, own in fields.items()}
    return [
        claim.to_json()
        | ({"concept": concept, "correct": concept in present} if concept else {"correct": None})
        | ({"correct": labels.get(claim.name)} if claim.kind == "field" else {})
        for claim, concept in zip(answer.claims, concepts, strict=True)
    ]
