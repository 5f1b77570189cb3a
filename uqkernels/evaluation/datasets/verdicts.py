"""Reads a judge's verdict from its reply. The judge is asked for one word, and often writes more."""

import re

from uqkernels.text import final_text

_WORD = r"(?P<word>incorrect|correct|wrong)(?:ly)?"
_CLAUSE = re.compile(r"((?:[^.,;:!?\n()\u2013\u2014]|[.,:]\d)+)([:?]?)")
_NEGATION = re.compile(
    r"\b(?:not|never|nothing|neither|nor|cannot|partially|partly|mostly|almost|nearly|hardly)\b"
    r"|(?:n't|snt|far from|no way|no longer)\b"
)
_ALONE = re.compile(rf"(?:(?:so|thus|hence|therefore|not|quite|almost|\w+ly)\s+){{0,4}}{_WORD}(?P<noun> answer)?")
# "The answer is not correct", or "that is the wrong answer"; but not "the correct answer is 3", or "it is wrong to".
_ABOUT_THE_ANSWER = re.compile(
    r"(?<!reference )(?<!correct )\b(?:answer|response|prediction|model|it|this|that|verdict)\b"
    rf"(?P<between>(?:(?! but | and | while | reference).){{0,60}}?)\b{_WORD}\b(?! to | \w+ (?:is|was|would|should)\b)"
)
_TIDYING = (
    (r"\u2019", "'"),
    (r"""(?<=answer)(?:, [^,\n]{1,60},| (["'])[^"'\n]{1,60}\1)(?= is| was)""", ""),  # the answer "not red" is
    (r"""</?\w+>|[^\w\s.,;:!?()'/\u2013\u2014-]|_""", ""),  # markup and pictures
    (" - ", ", "),
    (r"^\s*correct[:?]\s*(?:false\b|no\W*$)", "incorrect"),
    (r"^\s*correct\?\s*(?:true|yes)\b", "correct"),
)


def _says_right(word: str, before: str) -> bool:
    return (word == "correct") != bool(_NEGATION.search(before))


def verdict(reply: str) -> bool | None:
    """Whether the reply says that the answer is right. None if it says neither.

    A verdict that stands alone, as in "Incorrect. The correct answer is 3.", outranks a sentence about the answer. Of
    several of one sort the last counts, since a model that reasons aloud concludes at the end.
    """
    text = final_text(reply).lower()
    for pattern, replacement in _TIDYING:
        text = re.sub(pattern, replacement, text)
    alone, stated = [], []
    for index, (clause, end) in enumerate(_CLAUSE.findall(text)):
        clause = clause.strip(" \t\r'")
        if end == "?" or re.search(r"\b(if|whether)\b", clause):
            continue
        if found := _ALONE.fullmatch(clause):
            # A later "Correct: 3" or "Correct answer" brings in the right answer.
            if (end != ":" and not found["noun"]) or (index == 0 and not (found["noun"] and end)):
                alone.append(_says_right(found["word"], clause))
        elif end != ":":
            stated += [_says_right(found["word"], found["between"]) for found in _ABOUT_THE_ANSWER.finditer(clause)]
            if index == 0 and (found := re.match(rf"(?:not )?{_WORD} (?:because|since|as|but)\b", clause)):
                alone.append(_says_right(found["word"], found[0]))
    return next(reversed(alone or stated), None)
