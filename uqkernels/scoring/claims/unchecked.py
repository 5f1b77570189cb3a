"""The parts of an answer that state something which no claim covers. A low doubt does not vouch for them."""

import re
from collections.abc import Iterator, Sequence

from uqkernels.scoring.claims import lexicon, prose
from uqkernels.scoring.claims.claim import Claim
from uqkernels.text.alignment import REASONING, Range, words

_STATING = ("NN", "NP", "AJ", "VV", "AV0", "AVP", "PRP", "CRD", "ORD", "UNC", "XX0", "PNI")
_AMOUNTS = ("all", "another", "both", "each", "every", "few", "lots", "many", "neither", "none", "plenty", "several")
_ACTING = {("reads", "a"), ("reads", "the"), ("looks", "at"), ("look", "at"), ("photograph", "a")}  # and not framing
_BRIDGE = re.compile(r"(?:[ \t,'\u2019-]|\b(?:a|an|and|as|by|for|from|its|of|or|the|to|s)\b)*", re.IGNORECASE)
_JSON = re.compile(r'(?:```\w*\s*)?\[?\s*\{\s*".*(?:\}\s*\]?\s*(?:```)?|\Z)|</?s_.*>', re.DOTALL)


def _stating(sentence: prose.Sentence, denied: set[int]) -> Iterator[Range]:
    """The words that say something. `denied` has the places of the absences that are claims."""
    words, said = sentence.words, set[int]()
    for phrase in sentence.phrases:
        if words[phrase.named[-1]].folded in lexicon.THE_PICTURE and not phrase.modifiers:  # "in the image"
            said |= {phrase.whole.start - 1} if words[phrase.whole.start - 1].tag == "PRP" else set()
        elif phrase.denial is not None and words[phrase.named.start].start in denied:  # "is not carrying a"
            said |= set(range(phrase.denial, phrase.whole.stop))
    for index, word in enumerate(words):
        following = words[index + 1].folded if index + 1 < len(words) else ""
        states = (
            word.tag.startswith(_STATING) or word.folded in _AMOUNTS or (word.folded == "no" and following.isalpha())
        )
        acts = (word.folded, following) in _ACTING
        if states and index not in said and (acts or word.folded not in lexicon.FRAMING | lexicon.LINKING):
            yield word.start, word.stop


def _without_reasoning(text: str, thinking: bool) -> str:
    """Reasoning that was never closed stays, since no answer follows it and a reader may take it for one."""
    opening, closing = REASONING
    closed = re.compile(f"(?:{'^|' * thinking}{opening}).*?{closing}", re.DOTALL)
    end = text.rfind(closing) + len(closing)  # or each opening after the last close would be searched to the end
    return closed.sub(lambda found: "\n" * len(found[0]), text[:end]) + text[end:]


def unchecked(text: str, claims: Sequence[Claim], thinking: bool = False) -> list[Range]:
    """In order. They overlap neither each other nor a claim."""
    plain = _without_reasoning(text, thinking)
    found, plain = _JSON.search(plain), prose.without_markup(plain)
    if found and any(claim.kind == "field" for claim in claims):
        end = max(text.rfind("}") + 1, text.rfind(">") + 1, claims[-1].stop)
        plain = plain[: found.start()] + "\n" * (end - found.start()) + plain[end:].replace("`", " ")
    unquoted = prose.without_quotations(plain)
    if prose.language(unquoted) == "en":
        denied = {claim.start for claim in claims if claim.kind == "absence"}
        spans = [span for sentence in prose.parsed(unquoted) for span in _stating(sentence, denied)]
    else:
        known = prose.function_words().get(prose.language(unquoted), set())
        spans = [span for span in words(unquoted) if text[slice(*span)].casefold() not in known]
    quoted = (*prose.QUOTED.finditer(plain), *prose.ADDRESS.finditer(plain))
    spans += sorted({(x.start() + a, x.start() + b) for x in quoted for a, b in words(x[0])})
    covered = bytearray(len(text))
    for claim in claims:
        covered[claim.start : claim.stop] = b"\1" * (claim.stop - claim.start)
    joined: list[Range] = []
    for start, stop in sorted(span for span in spans if not any(covered[slice(*span)])):
        gap = slice(joined[-1][1] if joined else 0, start)
        bridged = joined and not any(covered[gap]) and _BRIDGE.fullmatch(text[gap])
        joined.append((joined.pop()[0] if bridged else start, stop))
    return joined
