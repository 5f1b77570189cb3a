"""The noun phrases of a tagged English sentence, and which of them it denies."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from uqkernels.scoring.claims import lexicon, rivals
from uqkernels.scoring.claims.english import FINITE, NOUNS, Word, is_activity, is_name, name_of

ADJECTIVES = ("AJ0", "AJC", "AJS")
_PARTICIPLES = ("VVG", "VVN")
_OPENERS = ("AT0", "DT0", "DPS", "CRD", "ORD")
_DEFINITE = ("the", "this", "that", "these", "those")
_AUXILIARIES = ("VB", "VD", "VH", "VM", "TO", "AV0")
_EVIDENCE = ("evidence", "indication", "kind", "presence", "sign", "sort", "trace", "type")  # "no sign of a dog"
_NO_DENIAL = ("doubt", "fewer", "just", "less", "longer", "matter", "more", "only")  # after "no" or "not"
_HEDGES = ("believe", "seem", "there", "think")
_NEW_CLAUSE = (",", ";", ":", "although", "and", "as", "because", "but", "since", "so", "which", "while", "yet")
_NOT_ASSERTING = ("instead of", "rather than", "shape of")
_LIKENING = (
    "akin to", "as if", "as though", "compared to", "reminiscent of", "resemblance to", "resemble", "resembled",
    "resembles", "resembling", "similar to", "size of",
)  # fmt: skip
_FREE = ("clear", "empty", "free")  # before "of"
_ANYBODY = ("anybody", "anyone", "nobody")


@dataclass(frozen=True)
class Phrase:
    """Indices into a sentence. In "the two red tennis rackets", `whole` starts at "the" and `named` at "tennis".

    Attributes:
        name: the words `named`, in the singular. Empty if they name nothing that a photo could show.
        modifiers: the adjectives before the name, and the nouns that serve as such.
        denial: the word that denies it, if one does.
    """

    whole: range
    named: range
    name: str
    modifiers: tuple[int, ...]
    count: int | None
    denial: int | None = None


def _runs(sentence: Sequence[Word]) -> Iterator[range]:
    first = None
    for index, word in enumerate([*sentence, Word("", 0, 0, "PUN")]):
        is_noun = word.tag in NOUNS
        if is_noun and first is None:
            first = index
        elif not is_noun and first is not None:
            yield range(first, index)
            first = None


def _describes(sentence: Sequence[Word], index: int, floor: int) -> bool:
    """Whether a word left of a name is still inside its phrase, as all but the first are in "a tall, old and ..."."""
    word, before = sentence[index], sentence[index - 1].tag if index > floor else ""
    if word.tag in _PARTICIPLES:
        return before in ("AT0", "DPS", "CRD", "PRP", "PRF", *ADJECTIVES) or (before == "AV0" and word.tag == "VVN")
    if word.folded in (",", "and", "&", "-", "/"):
        if word.folded == "and" and index - 1 > floor and sentence[index - 1].folded == ",":  # "red, white, and blue"
            before = sentence[index - 2].tag
        return before in ADJECTIVES and sentence[index + 1].tag in (*ADJECTIVES, "CJC") and _opens(sentence, index)
    if word.tag == "AV0":
        return sentence[index + 1].tag in (*ADJECTIVES, "VVN") and before in (*_OPENERS, *ADJECTIVES, "PRP")
    return word.tag in ADJECTIVES


def _opens(sentence: Sequence[Word], index: int) -> bool:
    """False if the adjectives before `index` follow a verb, as in "the sky is blue and white clouds drift"."""
    inside = (*ADJECTIVES, "AV0", "PUN", "CJC")
    return not next((word.tag for word in reversed(sentence[:index]) if word.tag not in inside), "").startswith("VB")


def _name(sentence: Sequence[Word], run: range) -> tuple[range, str]:
    """The words of a run of nouns that name a thing, and that name."""
    first, stop = run.start, run.stop
    pair = " ".join([*(word.folded for word in sentence[max(stop - 2, 0) : stop - 1]), name_of(sentence[stop - 1])])
    if pair in lexicon.CONCRETE_PAIRS:
        return range(stop - 2, stop), pair
    while stop - first > 1 and name_of(sentence[stop - 1]) in lexicon.SETTINGS:
        stop -= 1
    while stop - first > 1 and (
        sentence[first].folded in lexicon.PLACES
        or rivals.group_of(sentence[first].text) in rivals.PROPERTIES
        or any(is_name(sentence, index) for index in range(first, stop - 1))
    ):
        first += 1
    head = sentence[stop - 1]
    if first and sentence[first - 1].folded in lexicon.PART_OF_A_NAME:
        first -= 1
    unnamed = head.folded in lexicon.PART_OF_A_NAME - lexicon.ADJECTIVE_OR_OBJECT or is_name(sentence, stop - 1)
    is_a_pair = head.folded == "couple" and [word.folded for word in sentence[stop : stop + 1]] != ["of"]
    if unnamed or is_activity(head) or (lexicon.is_abstract(name_of(head)) and not is_a_pair) or len(head.text) < 2:
        return range(first, stop), ""
    return range(first, stop), " ".join([*(word.folded for word in sentence[first : stop - 1]), name_of(head)])


def _phrase(sentence: Sequence[Word], run: range, floor: int) -> Phrase:
    named, name = _name(sentence, run)
    first = max(min(named.start, run.start), floor)
    while first > floor and _describes(sentence, first - 1, floor):
        first -= 1
    modifiers = tuple(i for i in range(first, named.start) if sentence[i].tag in (*ADJECTIVES, *_PARTICIPLES, *NOUNS))
    count = None
    while first > floor and sentence[first - 1].tag in _OPENERS:
        first -= 1
        count = first if sentence[first].tag == "CRD" and count is None else count
    return Phrase(range(first, run.stop), named, name, modifiers, count)


def _is_definite(sentence: Sequence[Word], phrase: Phrase) -> bool:
    opener = sentence[phrase.whole.start]
    return opener.folded in _DEFINITE or opener.tag == "DPS"


def _denier(sentence: Sequence[Word], phrase: Phrase) -> int | None:
    """The word before or after `phrase` that says that there is no such thing."""
    first = phrase.whole.start
    for index in range(first, phrase.named.start):
        if sentence[index].folded in ("no", "neither", "zero") and sentence[index + 1].folded not in _NO_DENIAL:
            return None if index > first and sentence[index - 1].tag in _OPENERS else index  # "a no parking sign"
    at = first - 1 - (first > 1 and sentence[first - 1].tag == "PRF")
    if at >= 0 and (sentence[at].folded in lexicon.DENYING_WORDS or (at < first - 1 and sentence[at].folded in _FREE)):
        return at
    # "Cars are not visible", "people are absent"
    after = [word.folded for word in sentence[phrase.whole.stop : phrase.whole.stop + 4] if word.tag[:2] != "VB"]
    if after[:1] in (["absent"], ["missing"]) or (
        len(after) > 1 and after[0] in lexicon.NEGATIONS and after[1] in lexicon.IN_VIEW
    ):
        return phrase.whole.stop
    if _is_definite(sentence, phrase):
        return None
    for index in reversed(range(first)):  # "does not seem to show a dog"
        word = sentence[index]
        if word.folded in lexicon.NEGATIONS or word.folded in ("nobody", "none"):
            return None if sentence[index + 1].folded in _NO_DENIAL else index
        passes = word.folded in lexicon.SHOWING or word.folded in lexicon.HAVING or word.folded in _HEDGES
        if not (passes or word.tag.startswith(_AUXILIARIES)):
            break
    return None


def _continues(sentence: Sequence[Word], last: Phrase, phrase: Phrase) -> bool:
    """Whether `phrase` is the next item of a denied list: "no zebras, trains, or kites"."""
    between = [word.folded for word in sentence[last.whole.stop : phrase.whole.start]]
    if between == ["of"]:
        return not last.name or name_of(sentence[last.named[-1]]) in _EVIDENCE
    if between in (["such", "as"], [",", "such", "as"], ["like"]):
        return True
    if not between or not set(between) <= {",", "or", "nor", "and"} or _is_definite(sentence, phrase):
        return False
    if {"or", "nor"} & set(between):
        return True
    if "and" in between and phrase.modifiers and not last.modifiers:  # "no shirt and blue shorts"
        return False
    # After "and" or a comma, an article or a verb starts a new statement: "no cars, and a man walks by".
    following = sentence[phrase.whole.stop : phrase.whole.stop + 1]
    listed = between == [","] and any(word.folded in ("or", "nor") for word in sentence[phrase.whole.stop :][:8])
    has_verb = bool(following) and following[0].tag.startswith("V") and between != ["and"]
    return not has_verb and (listed or sentence[phrase.whole.start].tag not in _OPENERS)


def _is_simile(sentence: Sequence[Word], phrase: Phrase) -> bool:
    """ "Like a lion in the sun", "as white as snow" or "taller than a house". "Fruits like apples" gives examples."""
    for index in reversed(range(phrase.whole.start)):
        word, before = sentence[index], sentence[max(index - 2, 0) : index]
        if word.folded in _LIKENING or f"{word.folded} {sentence[index + 1].folded}" in _LIKENING:
            return True
        if word.folded == "like":
            return not before or before[-1].tag != "NN2"
        if word.folded == "than" or (word.folded == "as" and len(before) == 2 and before[0].folded == "as"):
            return before[-1:] != [] and before[-1].folded not in ("well", "more", "less", "fewer", "many", "other")
        if word.folded in _NEW_CLAUSE or (word.tag in FINITE and index and sentence[index - 1].tag != "PNP"):
            break
    return False


def is_unasserted(sentence: Sequence[Word], phrase: Phrase) -> bool:
    """Whether the sentence names the thing without saying that it is there, or that it is not.

    So it is in "not playing with a ball", "instead of a bowl", "whether there is a dog" and a simile.
    """
    if _is_simile(sentence, phrase):
        return True
    if _is_definite(sentence, phrase):
        return False
    for index in reversed(range(phrase.whole.start)):
        word, following = sentence[index], sentence[index + 1].folded
        if word.folded in _NEW_CLAUSE:
            break
        if word.folded in ("if", "whether"):
            return True
        if f"{word.folded} {following}" in _NOT_ASSERTING:
            return index + 2 == phrase.whole.start or sentence[phrase.whole.start - 1].folded == "or"
        if word.folded in (*lexicon.NEGATIONS, "none", "nobody") and following not in _NO_DENIAL:
            # "a do not enter sign"
            is_a_name = index > 1 and sentence[index - 2].tag == "AT0" and sentence[index - 1].folded == "do"
            return not is_a_name and _is_object_of_a_verb(sentence[index + 1 : phrase.whole.start])
    return sentence[0].tag in FINITE and sentence[-1].text == "?"


def _is_object_of_a_verb(before: Sequence[Word]) -> bool:
    """For the words between a negation and a thing. False for "far from" a tree, and "holding a cup on" a table."""
    verb = next((index for index, word in enumerate(before) if word.tag.startswith(("VV", "VH"))), None)
    if verb is None:
        return False
    return before[-1].folded == "or" or not any(word.tag in NOUNS for word in before[verb:])


def noun_phrases(sentence: Sequence[Word]) -> list[Phrase]:
    found: list[Phrase] = []
    for run in _runs(sentence):
        phrase = _phrase(sentence, run, found[-1].whole.stop if found else 0)
        denial = _denier(sentence, phrase)
        may_continue = denial is None or sentence[denial].folded == "nor"
        if may_continue and found and found[-1].denial is not None and _continues(sentence, found[-1], phrase):
            denial = found[-1].denial
            if sentence[phrase.whole.start - 1].tag == "PRF":  # it is the dog that is absent, and not the sign
                found[-1] = replace(found[-1], name="")
        found.append(replace(phrase, denial=denial))
    for index, word in enumerate(sentence):  # "nobody" and "no one" deny a person without naming one
        no_one = word.folded == "one" and index > 0 and sentence[index - 1].folded == "no"
        negated = word.folded in _ANYBODY and any(x.folded in lexicon.NEGATIONS for x in sentence[:index])
        if no_one or negated or word.folded == "nobody":
            own = range(index - no_one, index + 1)
            found = [phrase for phrase in found if index not in phrase.whole]
            if not any(x.tag.startswith("VV") and x.folded not in lexicon.IN_VIEW for x in sentence[index:][:3]):
                found.append(Phrase(own, own, "person", (), None, own.start))
    return sorted(found, key=lambda phrase: phrase.whole.start)
