"""What an English sentence says of an image: its objects, their properties and counts, actions and absences."""

from collections.abc import Iterator, Sequence

from uqkernels.scoring.claims import lexicon, questions, rivals
from uqkernels.scoring.claims.claim import Mention
from uqkernels.scoring.claims.english import Word, is_name
from uqkernels.scoring.claims.phrases import ADJECTIVES, Phrase, is_unasserted

_PRONOUNS = {"he": "man", "she": "woman", "it": questions.UNNAMED, "they": questions.UNNAMED}
_BEFORE_A_PREDICATE = ("appear", "appears", "look", "looks", "seem", "seems", "painted", "colored", "coloured", "made")
_NO_ACTION = (*lexicon.NEGATIONS, "if", "neither", "no", "nobody", "none", "whether", "without")
_OTHERS = ("other", "additional", "further", "extra", "another")
_FIXED = (
    "clear of", "empty of", "little bit", "orange juice", "orange slice", "orange slices", "orange tree", "wet suit",
    "wet suits",
)  # fmt: skip
_NO_EXACT_COUNT = ("a", "an", "about", "least", "most", "than")  # "a two story house", "at least two dogs"
_FACING = ("at", "face", "faces", "facing", "for", "from", "into", "to", "toward", "towards")
_COLOURED_PLACES = ("background", "backdrop", "surface", "top", "base", "light", "lights")


def _said(sentence: Sequence[Word], indices: Sequence[int]) -> str:
    return " ".join(sentence[index].folded for index in indices)


def _subject(sentence: Sequence[Word], phrases: Sequence[Phrase], verb: int) -> str:
    """What the word at `verb` is said of: the last thing before it that no preposition governs. Empty if unknown."""
    before = [phrase for phrase in phrases if phrase.whole.stop <= verb]
    pronoun = next((i for i in reversed(range(verb)) if sentence[i].folded in _PRONOUNS), -1)
    for index, phrase in reversed(list(enumerate(before))):
        if pronoun >= phrase.whole.stop and sentence[pronoun - 1].tag not in ("PRP", "PRF"):
            break
        opener = sentence[phrase.whole.start - 1].tag if phrase.whole.start else ""
        relative = sentence[phrase.whole.stop].folded in ("that", "which", "who") or (
            sentence[phrase.whole.stop].folded == "," and sentence[phrase.whole.stop + 1].folded in ("which", "who")
        )
        # In "the colour of the taxi" and "a group of men", it is the second noun that counts.
        of_nothing = opener == "PRF" and index > 0 and not before[index - 1].name
        if opener == "POS" and index > 0 and not phrase.name:  # "the taxi's colour"
            continue
        joined = index > 0 and before[index - 1].whole.stop >= phrase.whole.start - 2 and opener == "CJC"
        if joined and sentence[verb].tag in ("VBB", "VVB"):  # "the spoon and the saucer are red" is two statements
            return ""
        if relative or of_nothing or not opener.startswith(("PR", "VV", "VH")):
            named = phrase.name or _said(sentence, phrase.named) in _COLOURED_PLACES
            return _said(sentence, phrase.named) if named and phrase.denial is None else ""
    return _PRONOUNS[sentence[pronoun].folded] if pronoun >= 0 else ""


def _properties(sentence: Sequence[Word], indices: Sequence[int], about: str) -> Iterator[Mention]:
    listed = [sentence[index].folded for index in indices]
    for index in indices:
        word, following = sentence[index], sentence[index + 1 : index + 2]
        if following and f"{word.folded} {following[0].folded}" in _FIXED:
            continue
        if following and word.folded in ("bright", "dark") and following[0].folded in lexicon.COLOURS:
            continue
        is_an_age = word.folded == "old" and any(own.tag == "CRD" for own in sentence[max(index - 2, 0) : index])
        if rivals.group_of(word.text) in rivals.PROPERTIES and not is_an_age and not is_name(sentence, index):
            name, beside = f"{word.folded} {about}", tuple(other for other in listed if other != word.folded)
            yield Mention(word.start, word.stop, "attribute", name, name, about, beside)


def _predicates(sentence: Sequence[Word], phrases: Sequence[Phrase]) -> Iterator[Mention]:
    """The properties that follow a verb, as in "the taxi is bright yellow and black"."""
    inside = {index for phrase in phrases for index in phrase.whole if phrase.name}
    for verb, word in enumerate(sentence):
        if not (word.tag.startswith("VB") or word.folded in _BEFORE_A_PREDICATE):
            continue
        own: list[int] = []
        for index in range(verb + 1, len(sentence)):
            other = sentence[index]
            known = rivals.group_of(other.text) in rivals.PROPERTIES
            material = known and word.folded == "made" and index + 1 not in inside
            if other.folded == "or":  # "red or orange" commits to neither
                own = []
                break
            if (known and index not in inside) or material:
                own.append(index)
            elif other.tag not in (*ADJECTIVES, "AV0") and other.folded not in (",", "and", "a", "of"):
                break
        negated = any(other.folded in lexicon.NEGATIONS for other in sentence[max(verb - 2, 0) : verb])
        if own and not negated and (about := _subject(sentence, phrases, verb)):
            yield from _properties(sentence, own, about)


def _actions(sentence: Sequence[Word], phrases: Sequence[Phrase]) -> Iterator[Mention]:
    inside = {index for phrase in phrases for index in phrase.whole}
    for index, word in enumerate(sentence):
        if rivals.group_of(word.text) not in rivals.ACTIONS or index in inside or not word.tag.startswith("VV"):
            continue
        if not any(other.folded in _NO_ACTION for other in sentence[:index]):
            yield Mention(word.start, word.stop, "relation", word.folded)


def _refuting(sentence: Sequence[Word], phrases: Sequence[Phrase], phrase: Phrase) -> str:
    """The question that tests a denial. A man without a hat may stand beside one who has a hat.

    It is empty for a denial that is narrower than we can ask about: "no broken cups", "no other people", "not three
    cups", "no spoon in the cup" or "no cat in the second image".
    """
    assert phrase.denial is not None
    described = [i for i in phrase.modifiers if sentence[i].folded not in lexicon.IN_VIEW]
    if (
        any(rivals.group_of(sentence[i].text) not in rivals.PROPERTIES for i in described)
        or any(word.folded in _OTHERS for word in sentence[phrase.denial : phrase.named.start])
        or any(word.tag == "ORD" for word in sentence)
        or phrase.count not in (None, phrase.denial)
    ):
        return ""
    name, denial = f"{_said(sentence, described)} {phrase.name}".strip(), sentence[phrase.denial]
    near = sentence[max(phrase.denial - 1, 0) : phrase.whole.start]
    verb = next((lexicon.HAVING[word.folded] for word in near if word.folded in lexicon.HAVING), None)
    has = denial.folded == "without" or any(word.tag.startswith("VH") or word.folded == "with" for word in near)
    if verb or has:
        owner = [own for own in phrases if own.whole.stop <= phrase.denial][-1:]
        attached = owner and owner[0].name and owner[0].whole.stop >= phrase.denial - 1
        subject = _said(sentence, owner[0].named) if attached else _subject(sentence, phrases, phrase.denial)
        if subject:
            return questions.has(subject, verb, name)
    last = max((own for own in phrases if own.denial == phrase.denial), key=lambda own: own.whole.start)
    place = next((own for own in phrases if own.whole.start > last.whole.stop), None)
    if place is not None and place.name:  # "no cars on the road"
        between = [word for word in sentence[last.whole.stop : place.whole.start] if word.tag[:2] != "VB"]
        if between and all(word.tag == "PRP" for word in between):
            return ""
    return questions.check(name)


def _is_no_object(sentence: Sequence[Word], phrase: Phrase) -> bool:
    """ "Is there a leg in the image?" does not test "his legs", nor "Is there a wood?" what a table is made of."""
    before, after = sentence[: phrase.whole.start][-1:], [word.folded for word in sentence[phrase.whole.stop :][:2]]
    if phrase.name == "camera" and sentence[phrase.whole.start].folded == "the":  # the one that took the photo
        return any(word.folded in _FACING for word in before)
    if phrase.name == "sign" and after[:1] == ["of"]:
        return True
    if phrase.name in lexicon.BODY_PARTS:
        first = phrase.whole.start
        return first > 0 and (
            sentence[first].folded not in ("a", "an") or sentence[first - 1].folded in ("has", "with")
        )
    if phrase.name in lexicon.PARTS:  # "a tree with a few branches", "the hem of the shirt"
        owned = any(
            word.folded in ("with", "its", "their") or word.tag[:2] == "VH" for word in sentence[: phrase.named.start]
        )
        return owned or after == ["of", "the"]
    made = any(word.folded in ("made", "material", "materials") for word in sentence[: phrase.whole.start])
    return made and rivals.group_of(phrase.name) is rivals.MATERIAL and len(phrase.whole) == 1


def statements(sentence: Sequence[Word], phrases: Sequence[Phrase]) -> Iterator[Mention]:
    """In order of precedence: a later one that overlaps an earlier one does not count."""
    yield from _predicates(sentence, phrases)
    for phrase in phrases:
        start, stop = sentence[phrase.named.start].start, sentence[phrase.named[-1]].stop
        about = _said(sentence, phrase.named)
        if phrase.denial is not None:
            if phrase.name and (question := _refuting(sentence, phrases, phrase)):
                yield Mention(start, stop, "absence", phrase.name, question, question)
            continue
        if is_unasserted(sentence, phrase):
            continue
        if phrase.name and not _is_no_object(sentence, phrase):
            # A "kitchen scene" does not speak for a later "kitchen".
            topic = f"{phrase.name} {_said(sentence, range(phrase.named.stop, phrase.whole.stop))}".strip()
            yield Mention(start, stop, "object", phrase.name, topic)
        if phrase.name or about in _COLOURED_PLACES:
            yield from _properties(sentence, phrase.modifiers, about)
        if phrase.count is not None and phrase.name:
            count, counted = sentence[phrase.count], _said(sentence, [*phrase.modifiers, *phrase.named])
            # "One man holds a kite" does not say that he is alone.
            alone = any(
                word.folded in ("there", "only", "just", "exactly", "shows") for word in sentence[: phrase.count]
            )
            counts = not any(word.folded in _NO_EXACT_COUNT for word in sentence[: phrase.count][-1:])
            if counts and (count.folded != "one" or alone or len(phrases) == 1):
                yield Mention(count.start, count.stop, "number", "", f"{count.folded} {counted}", counted)
    for index, word in enumerate(sentence):
        is_pronoun = word.folded == "one" and not (index and index + 2 >= len(sentence) and sentence[0].tag == "EX0")
        if word.tag == "CRD" and word.text[0].isalpha() and not is_pronoun:
            yield Mention(word.start, word.stop, "number")
    yield from _actions(sentence, phrases)
