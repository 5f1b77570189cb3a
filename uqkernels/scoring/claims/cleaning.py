"""An answer without its doubtful statements, and still readable.

A doubtful claim is cut out of its sentence if the grammar allows. Otherwise the sentence goes, but for the things that
it brought in, and the sentences that lean on it are mended or follow it.
"""

import re
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import count

from uqkernels.scoring.claims import prose
from uqkernels.scoring.claims.claim import Claim
from uqkernels.scoring.claims.phrases import Phrase
from uqkernels.scoring.claims.shortening import GONE, Edit, article, edited, shortened, still_there
from uqkernels.text.alignment import final_start, sentences

_POINTING_BACK = re.compile(
    r"\W*(?:he|she|it|they|his|her|its|their|both|each|neither|one of|some of|these|those"
    r"|this(?! (?:image|photo|picture|scene))|[^.,]*\b(?:behind|beside|near|of|to|under) (?:him|it|them))\b",
    re.IGNORECASE,
)
_POINTING_TO_A_THING = re.compile(r"\W*(?:it|they|its|their|both|each|these|those)\b", re.IGNORECASE)
_CONNECTIVE = re.compile(r"(?:Additionally|Also|Furthermore|However|In addition|Moreover|Meanwhile), (\w)")
_SECOND = ("other", "another", "second")
_ITEM = re.compile(r"[ \t]*(?:[-*\u2022]|\d{1,3}[.)])[ \t]")
_BARE_LINE = re.compile(r"[\s#*_:.\u2022-]*(?:\d{1,3}[.)])?[\s*_:]*")


def _introductions(sentence: prose.Sentence, lost: set[str], known: set[str]) -> Iterator[Edit]:
    """ "The other man" and "the man" become "a man" once the sentence that brought in the first has gone.

    `lost` and `known` hold the nouns of the sentences that went and that stayed. `lost` also has "a man"
    if a man was brought in there, and `known` has "one man" if a single man is still spoken of.
    """
    words = sentence.words
    for phrase in sentence.phrases:
        noun, first = phrase.name.rpartition(" ")[2], phrase.whole.start
        if noun not in lost or f"one {noun}" in known:
            continue
        stop = first + (words[first].folded == "the")
        stop += words[stop].folded in _SECOND and stop < phrase.named.start
        is_one = words[phrase.named[-1]].tag == "NN1" and phrase.count is None
        is_new = any(word.folded in _SECOND for word in words[first:stop])
        is_stranded = (is_new and is_one) if noun in known else is_new or (is_one and f"a {noun}" in lost)
        if stop > first and is_stranded:
            yield words[first].start, words[stop].start, f"{article(words[stop].text)} " * is_one
        known |= _brought_in(sentence, phrase)


def _tidied(text: str) -> str:
    """Drops the lines that were emptied and the headings that lost all that stood under them, and renumbers lists."""
    kept: list[str] = []
    emptied = False  # whether lines went, and nothing that stays stands between them and the line in hand
    for line in reversed(text.split("\n")):
        plain, below = line.replace(GONE, ""), next((own for own in reversed(kept) if own.strip()), "")
        heads = plain.lstrip().startswith("#") or plain.rstrip(" *").endswith(":")
        has_more = (
            below and not below.lstrip().startswith("#") and (plain.lstrip().startswith("#") or _ITEM.match(below))
        )
        if (GONE in line and _BARE_LINE.fullmatch(plain)) or (emptied and heads and not has_more):
            emptied = True
        else:
            kept.append(re.sub(rf"(?:{GONE}[ \t]*)+", "", line).rstrip() if GONE in line else line)
            emptied = emptied and not plain.strip()
    numbers, lines = count(1), []
    for line in reversed(kept):
        if marker := prose.LIST_MARKER.match(line):
            numbers = count(1) if marker[1] == "1" else numbers
            line = line[: marker.start(1)] + str(next(numbers)) + line[marker.end(1) :]
        elif line[:1].strip() and not _ITEM.match(line):
            numbers = count(1)
        lines.append(line)
    return re.sub(r"\n{3,}", "\n\n", "\n".join(lines)).strip()


def _without_values(text: str, doubtful: Sequence[Claim]) -> str:
    """A doubtful JSON value becomes null, and one between tags becomes empty."""
    for claim in reversed(doubtful):
        quoted, tagged = text[claim.start - 1] == '"', text[: claim.start].rstrip().endswith(">")
        text = text[: claim.start - quoted] + ("" if tagged else "null") + text[claim.stop + quoted :]
    return text


def cleaned(text: str, claims: Sequence[Claim], thinking: bool = False) -> str:
    """It is `text` itself if no claim is doubtful, and empty if nothing is left. Reasoning stays as it is."""
    doubtful, first = [claim for claim in claims if claim.doubtful], final_start(text, thinking)
    if not doubtful or first is None:
        return text
    if doubtful[0].kind == "field":
        return _without_values(text, doubtful)
    if any(claim.kind == "answer" for claim in doubtful):  # all the rest only backs it up
        return text[:first].strip()
    plain = prose.without_quotations(prose.without_markup(text, first))
    is_english = prose.language(plain) == "en"
    parsed = {own.words[0].start: own for own in prose.parsed(plain)} if is_english else {}
    places, changes, lost, known = sorted(parsed), list[Edit](), set[str](), set[str]()
    leaning = None  # how a sentence would open that needs what has just gone
    for start, stop in sentences(plain):
        place = bisect_left(places, start)
        sentence = parsed[places[place]] if place < len(places) and places[place] < stop else prose.Sentence([], [])
        inside, named = [x for x in claims if start <= x.start < stop], [x for x in sentence.phrases if x.name]
        if leaning and leaning.match(text, start, stop):
            new, kept = GONE, []
        elif (edits := shortened(text, sentence, inside)) is None:
            kept = [x for x in named if text[start].isupper() and _is_news(sentence, x, inside, known)]
            new = still_there(text, sentence, inside, kept) if kept else GONE
        else:
            taken = [own[:2] for own in edits]
            mended = _introductions(sentence, lost, known)
            edits += (x for x in mended if not any(a < x[1] and x[0] < b for a, b in taken))
            new = edited(text, (start, stop), edits)
            if leaning and (opening := _CONNECTIVE.match(new)):
                new = opening[1].upper() + new[opening.end() :]
            kept = [own for own in named if sentence.words[own.named[-1]].folded in new.casefold()]
        gone = {own: own.name.rpartition(" ")[2] for own in named if own not in kept}
        lost |= {*gone.values(), *(f"a {noun}" for own, noun in gone.items() if _is_indefinite(sentence, own))}
        known = known.union(*(_brought_in(sentence, own) for own in kept))
        subject_went = new == GONE or any(own in gone for own in named[:1])
        leaning = _POINTING_BACK if subject_went else _POINTING_TO_A_THING if gone else None
        changes.append((start, stop, new))
    for start, stop, new in reversed(changes):
        text = text[:start] + new + text[stop:]
    return text[:first] + " " * bool(first) + _tidied(text[first:])


def _brought_in(sentence: prose.Sentence, phrase: Phrase) -> set[str]:
    noun = phrase.name.rpartition(" ")[2]
    return {noun, f"one {noun}"} if sentence.words[phrase.named[-1]].tag == "NN1" else {noun}


def _is_news(sentence: prose.Sentence, phrase: Phrase, claims: Sequence[Claim], known: set[str]) -> bool:
    """Whether it brings in a thing that was checked and passed."""
    start, noun = sentence.words[phrase.named.start].start, phrase.name.rpartition(" ")[2]
    passed = any((own.start, own.kind, own.doubtful) == (start, "object", False) for own in claims)
    return passed and noun not in known and _is_indefinite(sentence, phrase)


def _is_indefinite(sentence: prose.Sentence, phrase: Phrase) -> bool:
    opener = sentence.words[phrase.whole.start]
    return opener.folded in ("a", "an") or opener.tag == "CRD"
