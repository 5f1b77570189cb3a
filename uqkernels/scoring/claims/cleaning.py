"""An answer without its doubtful statements, and still readable.

A doubtful property, count or list item is taken out of its sentence. Any other doubtful claim takes its sentence with
it, and then the sentences that lean on that one are mended or follow it.
"""

import re
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import count

from uqkernels.scoring.claims import prose
from uqkernels.scoring.claims.claim import Claim
from uqkernels.scoring.claims.english import FINITE, Word
from uqkernels.scoring.claims.phrases import Phrase
from uqkernels.text.alignment import Range, final_start, sentences

Edit = tuple[int, int, str]  # the characters from start to stop become the text
_POINTING_BACK = re.compile(
    r"\W*(?:he|she|it|they|his|her|its|their|both|each|neither|one of|some of|these|those"
    r"|this(?! (?:image|photo|picture|scene)))\b",
    re.IGNORECASE,
)
_CONNECTIVE = re.compile(r"(?:Additionally|Also|Furthermore|However|In addition|Moreover|Meanwhile), (\w)")
_SECOND = ("other", "another", "second")
_BOUNDS = {
    "about", "almost", "approximately", "at least", "at most", "exactly", "fewer than", "just", "less than",
    "more than", "nearly", "only", "roughly", "up to",
}  # fmt: skip
_NEEDS_A_PAIR = ("between", "both", "either", "neither")
_JOINERS = (",", "and", "or", "&")
_ITEM = re.compile(r"[ \t]*(?:[-*\u2022]|\d{1,3}[.)])[ \t]")
_BARE_LINE = re.compile(r"[\s#*_:.\u2022-]*(?:\d{1,3}[.)])?[\s*_:]*")
_GONE = "\0"  # marks a cut until the text round it has been tidied
_EMPHASIS = re.compile(r"\*+(?! )|(?<=\S)\*+|`|</?(?:b|i|u|em|strong|code)>")


def _article(word: str) -> str:
    return "an" if re.match(r"[aeio]|u(?!ni|s[eu]|ten)|hour|hon", word, re.IGNORECASE) else "a"


def _without_modifier(words: Sequence[Word], phrase: Phrase, index: int, doubtful: set[int]) -> Edit:
    """It takes a joining word with it: the one after it, unless no property that stays follows."""
    kept_after = any(other > index and other not in doubtful for other in phrase.modifiers)
    first, stop = index, index + 1
    while words[stop].folded in _JOINERS:
        stop += 1
    while first > phrase.whole.start and (
        words[first - 1].tag == "AV0"
        or words[first - 1].folded in ("light", "dark", "bright", "pale")
        or (not kept_after and words[first - 1].folded in _JOINERS)
    ):
        first -= 1
    if kept_after and stop - index > 2 and words[first - 1].text == ",":  # the middle one of "red, white, and blue"
        return words[first - 1].start, words[index + 1].stop, ""
    return (
        words[first].start,
        words[stop].start,
        " " * (words[first].text == "," and phrase.modifiers[0] not in doubtful),
    )


def _without_count(words: Sequence[Word], phrase: Phrase, index: int) -> Edit:
    """It takes any words that bound it with it: "only", "at least"."""
    if index > phrase.whole.start:  # "the two dogs"
        return words[index].start, words[index + 1].start, ""
    before = [word.folded for word in words[:index]]
    first = next((index - size for size in (2, 1) if " ".join(before[-size:]) in _BOUNDS and size <= index), index)
    is_one = words[index].folded in ("one", "1")
    return words[first].start, words[index + 1].start, f"{_article(words[index + 1].text)} " * is_one


def _lists(sentence: prose.Sentence) -> Iterator[list[Phrase]]:
    """The lists of things that follow a verb or a preposition and end a clause, so that no verb agrees with them."""
    words, run = sentence.words, list[Phrase]()
    for phrase, following in zip(sentence.phrases, [*sentence.phrases[1:], None], strict=False):
        run.append(phrase)
        between = words[phrase.whole.stop : following.whole.start] if following else []
        if between and all(word.folded in _JOINERS for word in between):
            continue
        rest = words[phrase.whole.stop :]
        joined = len(run) > 1 and words[phrase.whole.start - 1].folded in ("and", "or")
        governed = words[run[0].whole.start - 1].tag.startswith(("V", "PR")) and run[0].whole.start > 0
        if joined and governed and not any(word.tag in FINITE for word in rest):
            yield run
        run = []


def _shorter_list(text: str, words: Sequence[Word], run: list[Phrase], kept: list[Phrase], edits: list[Edit]) -> Edit:
    items = [_edited(text, (words[own.whole.start].start, words[own.whole[-1]].stop), edits) for own in kept]
    if run[0] not in kept and words[run[0].whole.start].tag == "AT0" and words[kept[0].whole.start].tag != "AT0":
        opener, singular = words[run[0].whole.start].folded, words[kept[0].whole[-1]].tag == "NN1"
        items[0] = f"{opener} {items[0]}" if singular or opener in ("the", "no") else items[0]
    joiner = f"{',' * (len(items) > 2)} {words[run[-1].whole.start - 1].text} "
    listed = joiner.join(filter(None, [", ".join(items[:-1]), items[-1]]))
    return words[run[0].whole.start].start, words[run[-1].whole[-1]].stop, listed


def _agreeing(words: Sequence[Word], run: list[Phrase], kept: list[Phrase]) -> Iterator[Edit]:
    """The verb of "there is" follows the list's new first item."""
    verb, first = words[run[0].whole.start - 1], kept[0]
    if first is not run[0] and run[0].whole.start > 1 and words[run[0].whole.start - 2].folded == "there":
        is_plural = words[first.whole[-1]].tag == "NN2" or words[first.whole[-1]].folded == "people"
        for forms in (("is", "are"), ("was", "were")):
            if verb.folded in forms:
                yield verb.start, verb.stop, forms[is_plural]


def _edits(text: str, sentence: prose.Sentence, claims: Sequence[Claim]) -> list[Edit] | None:
    """What takes the doubtful `claims` out of a sentence. None if the sentence cannot do without one of them."""
    words, starts = sentence.words, [word.start for word in sentence.words]
    left = {bisect_left(starts, claim.start): claim.kind for claim in claims}
    doubtful, edits = set(left), list[Edit]()
    for phrase in sentence.phrases:
        for index in doubtful & {*phrase.modifiers, phrase.count}:
            if left[index] == "attribute":
                edits.append(_without_modifier(words, phrase, index, doubtful))
            elif left[index] == "number" and index == phrase.count:
                edits.append(_without_count(words, phrase, index))
            else:
                continue
            del left[index]
    for run in _lists(sentence):
        kept = [phrase for phrase in run if left.keys().isdisjoint(phrase.whole)]
        opening = words[run[0].whole.start - 1 : run[0].named.start]
        if kept and kept != run and not any(word.folded in _NEEDS_A_PAIR for word in opening):
            shorter = _shorter_list(text, words, run, kept, edits)
            edits += _agreeing(words, run, kept)
            edits = [*(own for own in edits if not shorter[0] <= own[0] < shorter[1]), shorter]
            left = {index: kind for index, kind in left.items() if not run[0].whole.start <= index < run[-1].whole.stop}
    last = sentence.phrases[-1] if sentence.phrases else None
    if last and left and left.keys() <= set(last.whole) and all(x.tag == "PUN" for x in words[last.whole.stop :]):
        first = last.whole.start - 1  # "a man sits on a bench with a dog", but not "a man is with a dog"
        if (
            first > 0
            and words[first].tag == "PRP"
            and any(own.whole.stop == first and own.name for own in sentence.phrases)
        ):
            cut = (words[first - 1].stop, words[last.whole[-1]].stop, "")
            return [*(own for own in edits if own[0] < cut[0]), cut]
    return None if left else edits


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
            yield words[first].start, words[stop].start, f"{_article(words[stop].text)} " * is_one
        known |= _brought_in(sentence, phrase)


def _edited(text: str, span: Range, edits: Sequence[Edit]) -> str:
    """`text[span]` after the edits inside it, with "a" or "an" and the first capital put right."""
    pieces, at, cuts_markup = [], span[0], False
    for start, stop, new in sorted(own for own in edits if span[0] <= own[0] < span[1]):
        pieces += [text[at:start], _GONE + new]
        at, cuts_markup = max(at, stop), cuts_markup or _EMPHASIS.search(text, start, stop) is not None
    edited = "".join([*pieces, text[at : span[1]]])
    edited = _EMPHASIS.sub("", edited) if cuts_markup else edited  # or half of a pair would be left
    edited = re.sub(rf"({_GONE}\w+),( and \w+ \w)", r"\1\2", edited)  # two are left of "red, white, and blue"
    edited = re.sub(rf"\b([Aa])n? ({_GONE}+)(\w+)", lambda x: f"{x[1]}{_article(x[3])[1:]} {x[3]}", edited)
    if edited.startswith(_GONE) and _EMPHASIS.sub("", text[slice(*span)])[:1].isupper():
        edited = edited.lstrip(_GONE)
        edited = edited[:1].upper() + edited[1:]
    return edited.replace(_GONE, "")


def _tidied(text: str) -> str:
    """Drops the lines that were emptied and the headings that lost all that stood under them, and renumbers lists."""
    kept: list[str] = []
    emptied = False  # whether lines went, and nothing that stays stands between them and the line in hand
    for line in reversed(text.split("\n")):
        plain, below = line.replace(_GONE, ""), next((own for own in reversed(kept) if own.strip()), "")
        heads = plain.lstrip().startswith("#") or plain.rstrip(" *").endswith(":")
        has_more = (
            below and not below.lstrip().startswith("#") and (plain.lstrip().startswith("#") or _ITEM.match(below))
        )
        if (_GONE in line and _BARE_LINE.fullmatch(plain)) or (emptied and heads and not has_more):
            emptied = True
        else:
            kept.append(re.sub(rf"(?:{_GONE}[ \t]*)+", "", line).rstrip() if _GONE in line else line)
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
    places, changes, lost, known, after_a_gap = sorted(parsed), list[Edit](), set[str](), set[str](), False
    for start, stop in sentences(plain):
        place = bisect_left(places, start)
        sentence = parsed[places[place]] if place < len(places) and places[place] < stop else prose.Sentence([], [])
        inside = [claim for claim in doubtful if start <= claim.start < stop]
        edits = _edits(text, sentence, inside) if inside else []
        nouns = {own: own.name.rpartition(" ")[2] for own in sentence.phrases if own.name}
        if edits is None or (after_a_gap and _POINTING_BACK.match(text, start, stop)):
            lost |= {*nouns.values(), *(f"a {x}" for own, x in nouns.items() if _is_indefinite(sentence, own))}
            changes.append((start, stop, _GONE))
            after_a_gap = True
            continue
        taken = [own[:2] for own in edits]
        edits += (x for x in _introductions(sentence, lost, known) if not any(a < x[1] and x[0] < b for a, b in taken))
        new = _edited(text, (start, stop), edits)
        if after_a_gap and (opening := _CONNECTIVE.match(new)):
            new = opening[1].upper() + new[opening.end() :]
        changes.append((start, stop, new))
        known = known.union(*(_brought_in(sentence, own) for own in nouns))
        after_a_gap = False
    for start, stop, new in reversed(changes):
        text = text[:start] + new + text[stop:]
    return text[:first] + " " * bool(first) + _tidied(text[first:])


def _brought_in(sentence: prose.Sentence, phrase: Phrase) -> set[str]:
    noun = phrase.name.rpartition(" ")[2]
    return {noun, f"one {noun}"} if sentence.words[phrase.named[-1]].tag == "NN1" else {noun}


def _is_indefinite(sentence: prose.Sentence, phrase: Phrase) -> bool:
    opener = sentence.words[phrase.whole.start]
    return opener.folded in ("a", "an") or opener.tag == "CRD"
