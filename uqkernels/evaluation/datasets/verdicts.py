"""Reads a judge's verdict from its reply. The judge is asked for one word, and often writes more."""

import re

from uqkernels.text import final_text

_WORD = r"(?P<word>incorrect|correct|wrong)"
_CLAUSE = re.compile(r"((?:[^.,;:!?\n()\u2013\u2014]|[.,:]\d)+)([:?]?)")
_NEGATION = re.compile(r"\b(?:not|never|nothing|neither|nor|cannot|partially|partly|almost|hardly)\b|n't\b")
_ALONE = re.compile(rf"(?:(?:so|thus|hence|therefore|not|partially|partly)\s+)*{_WORD}(?P<noun> answer)?")
# "The answer is not correct", or "that is the wrong answer"; but not "the correct answer is 3".
_ABOUT_THE_ANSWER = re.compile(
    r"(?:^is|(?<!reference )(?<!correct )\b(?:answer|response|it|this|that|verdict))\b"
    rf"(?P<between>(?:(?! but | and | while | reference).){{0,60}}?)\b{_WORD}\b(?! \w+ (?:is|was|would|should)\b)"
)


def _says_right(word: str, before: str) -> bool:
    return (word == "correct") != bool(_NEGATION.search(before))


def verdict(reply: str) -> bool | None:
    """Whether the reply says that the answer is right. None if it says neither.

    A verdict that stands alone, as in "Incorrect. The correct answer is 3.", outranks a sentence about the answer. Of
    several of one sort the last counts, since a model that reasons aloud concludes at the end.
    """
    text = re.sub(r'[*_`"#\[\]{}]', "", final_text(reply).lower().replace("\u2019", "'")).replace(" - ", ", ")
    alone, stated = [], []
    for index, (clause, end) in enumerate(_CLAUSE.findall(text)):
        clause = clause.strip(" \t\r'")
        if end == "?" or re.search(r"\b(if|whether)\b", clause):
            continue
        if found := _ALONE.fullmatch(clause):
            if end != ":" or (index == 0 and not found["noun"]):  # a later "Correct: 3" gives the right answer
                alone.append(_says_right(found["word"], clause))
        elif end != ":":
            stated += [_says_right(found["word"], found["between"]) for found in _ABOUT_THE_ANSWER.finditer(clause)]
            if index == 0 and (found := re.match(rf"(?:not )?{_WORD} (?:because|since|as|but)\b", clause)):
                alone.append(_says_right(found["word"], found[0]))
    return next(reversed(alone or stated), None)
