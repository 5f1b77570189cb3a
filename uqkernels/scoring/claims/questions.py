"""The other questions that test a claim, each with the answer that would bear the claim out."""

import re
from typing import NamedTuple

from uqkernels.scoring.claims import rivals

UNNAMED = "object"  # what "it" and "they" stand for
CAPTION = "Describe this image in one sentence."  # somebody else's text is read as the answer to this
_BRIEFLY = "{} Give a very brief answer."
_OPEN_REQUEST = re.compile(
    r"\b(?:descri[bp]|caption|alt.text|tell me about|what (?:do|can) you see"
    r"|what(?: is|.s) (?:happening|going on|(?:shown )?in (?:this|the) (?:image|photo|picture)))",
    re.IGNORECASE,
)
_MOST_ORDERS = 3
_LONGEST_COUNT = 3  # digits; a longer number was probably read, not counted
_CHOICE = re.compile(r"^[ \t]*\(?([A-Z])[.):][ \t]+(\S.*)$", re.MULTILINE)
_LETTER = re.compile(r"(?:(?:the )?answer(?: is)?:? *)?\(?([A-Z])(?:[.):]|$)", re.IGNORECASE)
_ARTICLE = re.compile(r"(?:an?|the) ", re.IGNORECASE)


class Among(NamedTuple):
    """An answer that opens with one of the words `same`, as against one of the words `other`."""

    same: list[str]
    other: list[str]


class QuestionAndAnswer(NamedTuple):
    """A question, and the answer that is expected.

    True and False are a yes and a no, however they are spelled. A tuple holds several spellings of one answer.
    """

    question: str
    answer: str | bool | Among | tuple[str, ...]


def asks_for_a_description(question: str | None) -> bool:
    return _OPEN_REQUEST.search(question or "") is not None


def _one(name: str) -> str:
    return f"{'an' if name[0] in 'aeiou' else 'a'} {name}"


def check(name: str) -> str:
    """The question whose odds of "yes" over "no" test whether the object `name` is there."""
    return f"Is there {_one(name)} in the image? Answer yes or no."


def has(owner: str, verb: str | None, name: str) -> str:
    """The same for a thing that somebody has, or is wearing, carrying or using."""
    asked = f"Does the {owner} have" if verb is None else f"Is the {owner} {verb}"
    return f"{asked} {_one(name)}? Answer yes or no."


def read_again(path: str) -> str:
    """The question that a field's value answers, by the last name in its path."""
    names = re.findall(r"[^\W\d_][\w ]*", path)
    return f"What is the {names[-1].replace('_', ' ') if names else 'value'}? Copy it exactly as it is written."


def shows(sentence: str) -> str:
    return f'Does the image show "{sentence}"? Answer yes or no.'


def among_rivals(word: str, about: str, beside: tuple[str, ...], asked: str | None) -> list[QuestionAndAnswer]:
    """The question that a property or a count answers. For "It is red", that is the one which was `asked`."""
    asked = asked if asked and "?" in asked else None
    if (group := rivals.group_of(word)) is None or (about == UNNAMED and asked is None):
        return []
    question = _BRIEFLY.format(_stem(asked)) if about == UNNAMED and asked else group.question.format(about)
    return [QuestionAndAnswer(question, Among(*group.sides(word.casefold(), beside)))]


def choice_in(question: str, text: str) -> tuple[int, int] | None:
    """Where `text` spells out one of the choices that `question` lists, if it has just one of them."""
    spelled = (
        re.search(rf"\b{re.escape(own[2].strip(' .'))}\b", text, re.IGNORECASE) for own in _CHOICE.finditer(question)
    )
    found = [own.span() for own in spelled if own and own[0]]
    return found[0] if len(found) == 1 else None


def _stem(question: str) -> str:
    """Without the instructions that follow it."""
    return question[: question.rfind("?") + 1] or question


def in_any_words(question: str, answer: str) -> list[QuestionAndAnswer]:
    """As `reworded`, for an answer whose form the model did not choose: "yellow" must do as well as "Yellow"."""
    if answer.casefold() in ("yes", "no") or _reordered(question, answer):
        return reworded(question, answer)
    bare = _ARTICLE.sub("", answer, count=1) if _ARTICLE.match(answer) else answer
    for choice in _CHOICE.finditer(question):  # one of the listed choices, in words
        if _ARTICLE.sub("", choice[2].strip(" .")).casefold() == _ARTICLE.sub("", answer).casefold():
            listed = question[: list(_CHOICE.finditer(question))[-1].end()] + "\nAnswer with the letter."
            letters = [own[1] for own in _CHOICE.finditer(question)]
            every = [(listed, choice[1]), *_reordered(listed, choice[1])]
            return [QuestionAndAnswer(x, Among([str(own)], [y for y in letters if y != own])) for x, own in every]
    if (group := rivals.group_of(bare)) is not None:
        asked = (
            f"{_stem(question)} Answer with a number." if group is rivals.COUNT else _BRIEFLY.format(_stem(question))
        )
        return [QuestionAndAnswer(asked, Among(*group.sides(bare.casefold())))]
    low = bare.lower()
    forms = [low, low.capitalize(), *([_one(low).capitalize()] * low.isalpha()), *([bare] * (bare[1:] != low[1:]))]
    spellings = tuple(dict.fromkeys(forms))
    offered = f'{_stem(question)} Is the answer "{low}"? Answer yes or no.'
    return [QuestionAndAnswer(_BRIEFLY.format(_stem(question)), spellings), QuestionAndAnswer(offered, True)]


def _reordered(question: str, answer: str) -> list[QuestionAndAnswer]:
    """A question with choices, with those moved on by one place at a time, and the chosen one's new letter."""
    choices, letter = list(_CHOICE.finditer(question)), _LETTER.match(answer)
    letters = [choice[1] for choice in choices]
    if letter is None or len(choices) < 2 or letters.count(letter[1].upper()) != 1:
        return []
    chosen, reordered = letters.index(letter[1].upper()), []
    for shift in range(1, min(len(choices), _MOST_ORDERS + 1)):
        moved = question
        for index, choice in reversed(list(enumerate(choices))):
            moved = moved[: choice.start(2)] + choices[(index + shift) % len(choices)][2] + moved[choice.end(2) :]
        reordered.append(QuestionAndAnswer(moved, answer[: letter.start(1)] + letters[(chosen - shift) % len(choices)]))
    return reordered


def reworded(question: str, answer: str) -> list[QuestionAndAnswer]:
    """`question` put in other ways, each with the answer that a model which means it would give again."""
    stem = _stem(question)
    if answer.casefold() in ("yes", "no"):
        return [QuestionAndAnswer(_BRIEFLY.format(stem) if stem == question else stem, answer.casefold() == "yes")]
    if reordered := _reordered(question, answer):
        return reordered
    if answer.isdecimal() and len(answer) <= _LONGEST_COUNT:
        second = QuestionAndAnswer(f"{stem} Is the answer {answer}? Answer yes or no.", True)
    else:  # offering the answer back does not help with a name or with read text
        second = QuestionAndAnswer(f"Look carefully. {question}", answer)
    return [QuestionAndAnswer(_BRIEFLY.format(stem), answer), second]
