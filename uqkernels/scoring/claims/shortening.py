"""Taking doubtful claims out of one English sentence, with as little else as its grammar allows."""

import re
from bisect import bisect_left
from collections.abc import Iterator, Sequence

from uqkernels.scoring.claims import prose
from uqkernels.scoring.claims.claim import Claim
from uqkernels.scoring.claims.english import FINITE, Word
from uqkernels.scoring.claims.phrases import Phrase
from uqkernels.text.alignment import Range

Edit = tuple[int, int, str]  # the characters from start to stop become the text
_BOUNDS = {
    "about", "almost", "approximately", "at least", "at most", "exactly", "fewer than", "just", "less than",
    "more than", "nearly", "only", "roughly", "up to",
}  # fmt: skip
_NEEDS_A_PAIR = ("between", "both", "either", "neither")
_JOINERS = (",", "and", "or", "&")
_BETWEEN_CLAUSES = (";", "and", "but", "whereas", "while")
_RELATIVES = ("that", "where", "which", "who", "whose")
_SINGULAR = {"are": "is", "were": "was", "have": "has", "do": "does", "fly": "flies", "carry": "carries"}
GONE = "\0"  # marks a cut until the text round it has been tidied
_EMPHASIS = re.compile(r"\*+(?! )|(?<=\S)\*+|`|</?(?:b|i|u|em|strong|code)>")


def article(word: str) -> str:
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
    return words[first].start, words[index + 1].start, f"{article(words[index + 1].text)} " * is_one


def _lists(sentence: prose.Sentence) -> Iterator[list[Phrase]]:
    """The lists of things that open a sentence, or that follow a verb or a preposition and end it."""
    words, run = sentence.words, list[Phrase]()
    for phrase, following in zip(sentence.phrases, [*sentence.phrases[1:], None], strict=False):
        run.append(phrase)
        between = words[phrase.whole.stop : following.whole.start] if following else []
        if between and all(word.folded in _JOINERS for word in between):
            continue
        rest = words[phrase.whole.stop :]
        joined = len(run) > 1 and words[phrase.whole.start - 1].folded in ("and", "or")
        governed = words[run[0].whole.start - 1].tag.startswith(("V", "PR")) and run[0].whole.start > 0
        if joined and (run[0].whole.start == 0 or (governed and not any(word.tag in FINITE for word in rest))):
            yield run
        run = []


def _listed(items: Sequence[str], joiner: str) -> str:
    return f"{',' * (len(items) > 2)} {joiner} ".join(filter(None, [", ".join(items[:-1]), items[-1]]))


def _is_plural(words: Sequence[Word], phrase: Phrase) -> bool:
    return words[phrase.whole[-1]].tag == "NN2" or words[phrase.whole[-1]].folded == "people"


def _shorter_list(text: str, words: Sequence[Word], run: list[Phrase], kept: list[Phrase], edits: list[Edit]) -> Edit:
    items = [edited(text, (words[own.whole.start].start, words[own.whole[-1]].stop), edits) for own in kept]
    if run[0] not in kept and words[run[0].whole.start].tag == "AT0" and words[kept[0].whole.start].tag != "AT0":
        opener, singular = words[run[0].whole.start].folded, words[kept[0].whole[-1]].tag == "NN1"
        items[0] = f"{opener} {items[0]}" if singular or opener in ("the", "no") else items[0]
    listed = _listed(items, words[run[-1].whole.start - 1].text)
    return words[run[0].whole.start].start, words[run[-1].whole[-1]].stop, listed


def _agreeing(words: Sequence[Word], run: list[Phrase], kept: list[Phrase]) -> Iterator[Edit]:
    """A verb follows what is left of its subject, and that of "there is" follows the list's new first item."""
    start, is_plural = run[0].whole.start, _is_plural(words, kept[0])
    if start == 0 and len(kept) == 1 and not is_plural:
        for verb in [word for word in words[run[-1].whole.stop :] if word.tag in (*FINITE, "VVI")][:1]:
            ending = "es" if verb.folded.endswith(("ss", "sh", "ch", "o")) else "s"
            yield verb.start, verb.stop, _SINGULAR.get(verb.folded, verb.text + ending * (verb.tag in ("VVB", "VVI")))
    elif start > 1 and words[start - 2].folded == "there":
        for forms in (("is", "are"), ("was", "were")):
            if words[start - 1].folded in forms:
                yield words[start - 1].start, words[start - 1].stop, forms[is_plural]


def _clauses(sentence: prose.Sentence) -> list[int]:
    """The index of the word that joins each later main clause to the one before it."""
    words, found = sentence.words, [0]
    subjects = {own.whole.start for own in sentence.phrases}
    subjects |= {index for index, word in enumerate(words) if word.tag in ("EX0", "PNP")}
    for index, word in enumerate(words):
        if word.folded in _BETWEEN_CLAUSES and index + 1 in subjects:
            ahead = (x for x in words[index + 1 :] if x.tag in FINITE or x.folded in (",", *_RELATIVES))
            if next(ahead, word).tag in FINITE and any(x.tag in FINITE for x in words[found[-1] : index]):
                found.append(index)
    return found[1:]


def _dispensable(sentence: prose.Sentence, index: int, floor: int) -> range | None:
    """The shortest phrase or clause round the word `index` that the sentence can do without.

    The words before `floor` have gone already. A later clause about "it" or "they" may lean on that word, and goes too.
    """
    words, joints = sentence.words, _clauses(sentence)
    end = len(words) - (words[-1].text in (".", "!", "?"))
    start = max([floor, *(x + 1 for x in joints if x < index)])
    stop = next((x for x in joints if x > index and words[x + 1].tag != "PNP"), end)
    verbs = [i for tags in (FINITE, ("VVG",)) for i in range(start, stop) if words[i].tag in tags]
    verb, phrases = verbs[0] if verbs else start, {own.whole.stop: own for own in sentence.phrases}
    in_a_relative = any(x.folded in _RELATIVES for x in words[start:verb])  # so `verb` is not the clause's own
    for first in reversed(range(start + 1, min(index + 1, stop))):
        word, thing = words[first], phrases.get(first)
        # "With its head resting on a pillow" cannot lose "resting".
        acts = word.tag in ("VVG", "VVN") and thing is not None and words[thing.whole.start - 1].folded != "with"
        modifies = thing is not None and (acts or word.tag == "PRP")
        if first < verb:  # a part of the subject
            plain = words[start].tag != "PRP" or any(x.text == "," for x in words[start:first])
            if modifies and index < verb and plain and not in_a_relative:
                return range(first, verb)
        elif in_a_relative:
            return None
        elif modifies or (thing and word.folded in _RELATIVES) or _adds_to_a_clause(sentence, first):
            return range(first - (words[first - 1].text == ","), stop - (stop < end and words[stop - 1].text == ","))
    if start == floor:
        return range(start, stop + 1) if stop < end else None
    return range(start - 1 - (words[start - 2].text == ","), stop - (stop < end and words[stop - 1].text == ","))


def _adds_to_a_clause(sentence: prose.Sentence, index: int) -> bool:
    """As the comma does in "is clear, with a few clouds", and the "and" in "sits and holds a cup"."""
    word, following = sentence.words[index], sentence.words[index + 1 :][:1]
    if word.text == ",":
        return not any(index in own.whole for own in sentence.phrases)
    return word.folded in _BETWEEN_CLAUSES and any(own.tag in (*FINITE, "VVG") for own in following)


def _cut(text: str, words: Sequence[Word], part: range, opens: bool) -> Edit:
    if opens:
        return words[part.start].start, words[part.stop].start, ""
    stop = words[part[-1]].stop
    return words[part.start - 1].stop, stop, "." * text.endswith(('."', ".\u201d"), 0, stop)


def _without_modifiers(sentence: prose.Sentence, left: dict[int, str]) -> list[Edit]:
    """Takes out the doubtful properties and counts that stand before a noun, and deletes them from `left`."""
    words, doubtful, edits = sentence.words, set(left), list[Edit]()
    for phrase in sentence.phrases:
        for index in doubtful & {*phrase.modifiers, phrase.count}:
            if left[index] == "attribute":
                edits.append(_without_modifier(words, phrase, index, doubtful))
            elif left[index] == "number" and index == phrase.count:
                edits.append(_without_count(words, phrase, index))
            else:
                continue
            del left[index]
    return edits


def _places(sentence: prose.Sentence, claims: Sequence[Claim]) -> dict[int, str]:
    """The kind of each doubtful claim, by the index of its first word."""
    starts = [word.start for word in sentence.words]
    return {min(bisect_left(starts, own.start), len(starts) - 1): own.kind for own in claims if own.doubtful}


def shortened(text: str, sentence: prose.Sentence, claims: Sequence[Claim]) -> list[Edit] | None:
    """What takes the doubtful ones of a sentence's `claims` out. None if it cannot do without one of them."""
    if not sentence.words:  # it is not English
        return None if any(own.doubtful for own in claims) else []
    words, left = sentence.words, _places(sentence, claims)
    edits = _without_modifiers(sentence, left)
    for index in [index for index, kind in left.items() if kind == "relation"]:  # "is flying over a field"
        if [word.tag for word in words[index : index + 2]] == ["VVG", "PRP"]:
            edits.append((words[index].start, words[index + 1].start, ""))
            del left[index]
    for run in _lists(sentence):
        kept = [phrase for phrase in run if left.keys().isdisjoint(phrase.whole)]
        opening = words[max(run[0].whole.start - 1, 0) : run[0].named.start]
        if run[0].whole.start == 0 and len(kept) == 1 and any(word.folded in ("together", "each") for word in words):
            continue
        if kept and kept != run and not any(word.folded in _NEEDS_A_PAIR for word in opening):
            shorter = _shorter_list(text, words, run, kept, edits)
            edits += _agreeing(words, run, kept)
            edits = [*(own for own in edits if not shorter[0] <= own[0] < shorter[1]), shorter]
            left = {index: kind for index, kind in left.items() if not run[0].whole.start <= index < run[-1].whole.stop}
    floor = 0
    while left:
        index = min(left)
        part = _dispensable(sentence, index, floor)
        if part is None or index not in part or sum(word.text in "()" for word in words[part.start : part.stop]) % 2:
            return None
        if opens := part.start == floor:
            floor = part.stop
        cut = _cut(text, words, part, opens)
        edits = [*(own for own in edits if not cut[0] <= own[0] < cut[1]), cut]
        left = {index: kind for index, kind in left.items() if index not in part}
    return edits


def still_there(text: str, sentence: prose.Sentence, claims: Sequence[Claim], things: Sequence[Phrase]) -> str:
    """ "There is a cat.", for the `things` that a sentence brought in before it had to go."""
    words, edits = sentence.words, _without_modifiers(sentence, _places(sentence, claims))
    spans = [(words[own.whole.start].start, words[own.whole[-1]].stop) for own in things]
    items = [_EMPHASIS.sub("", edited(text, span, edits)) for span in spans]
    verb = "are" if _is_plural(words, things[0]) else "is"
    return (
        f"There {verb} {_listed([own.lower() if own.isupper() else own[0].lower() + own[1:] for own in items], 'and')}."
    )


def edited(text: str, span: Range, edits: Sequence[Edit]) -> str:
    """`text[span]` after the edits inside it, with "a" or "an" and the first capital put right."""
    pieces, at, cuts_markup = [], span[0], False
    for start, stop, new in sorted(own for own in edits if span[0] <= own[0] < span[1]):
        pieces += [text[at:start], GONE + new]
        at, cuts_markup = max(at, stop), cuts_markup or _EMPHASIS.search(text, start, stop) is not None
    new = "".join([*pieces, text[at : span[1]]])
    new = _EMPHASIS.sub("", new) if cuts_markup else new  # or half of a pair would be left
    new = re.sub(rf"({GONE}\w+),( and \w+ \w)", r"\1\2", new)  # two are left of "red, white, and blue"
    new = re.sub(rf"\b([Aa])n? ({GONE}+)(\w+)", lambda x: f"{x[1]}{article(x[3])[1:]} {x[3]}", new)
    if new.startswith(GONE) and _EMPHASIS.sub("", text[slice(*span)])[:1].isupper():
        new = new.lstrip(GONE)
        new = new[:1].upper() + new[1:]
    return new.replace(GONE, "")
