"""How well claims are found, on the sentences of `sentences.txt`. No model runs.

The sentences and their labels were written by a language model. In them, {object}, !{absence}, #{number}, @{quote},
<property> and (action) mark what is stated.
"""

import re
from collections import Counter
from pathlib import Path

from bench.claims.data import Row
from uqkernels.scoring.claims.mentions import find_mentions
from uqkernels.scoring.claims.unchecked import unchecked

_MARK = re.compile(r"([!#@]?\{|<|\()([^}>)]*)[}>)]")
_KINDS = {"{": "object", "!{": "absence", "#{": "number", "@{": "quote", "<": "attribute", "(": "relation"}


def labelled() -> list[tuple[str, list[tuple[int, int, str]]]]:
    """Each sentence, with the start, the stop and the kind of each statement."""
    found = []
    for line in Path(__file__).with_name("sentences.txt").read_text().splitlines():
        ends = ((len(_MARK.sub(r"\2", line[: own.end()])), own) for own in _MARK.finditer(line))
        found.append((_MARK.sub(r"\2", line), [(end - len(own[2]), end, _KINDS[own[1]]) for end, own in ends]))
    return found


def figures() -> Row:
    """A claim counts for a label of its kind if it ends where that does, since the last word is the one that names."""
    counts: dict[str, Counter[str]] = {kind: Counter() for kind in _KINDS.values()}
    for text, labels in labelled():
        mentions = find_mentions(text, short=False)
        spans, ends = unchecked(text, mentions), {(own.stop, own.kind) for own in mentions}
        for start, stop, kind in labels:
            left = (stop, kind) not in ends and any(a < stop and start < b for a, b in spans)
            counts[kind].update(labels=1, found=(stop, kind) in ends, unchecked=left)
        for own in mentions:
            counts[own.kind].update(claims=1, right=(own.stop, own.kind) in {label[1:] for label in labels})
    return {"sentences": len(labelled()), "kinds": counts}
