"""Reads a judge's verdict from its reply. The judge is asked for one word, and often writes more."""

import re

from uqkernels.text.alignment import final_text

_WORD = r"(?P<word>incorrect|correct|wrong)(?:ly)?"
_CLAUSE = re.compile(r"((?:[^.,;:!?\n()\u2013\u2014]|[.,:]\d)+)([:?]?)")
_NEGATION = re.compile(
    r"\b(?:not|never|nothing|neither|nor|cannot|partially|partly|mostly|half|almost|nearly|hardly)\b"
    r"|(?:n't|snt|far from|no way|no means|no longer|fails to|lacks|differs from|instead of|rather than)\b"
)
# A negation does not reach past these, as in "it does not match so it is wrong".
_NEXT_THOUGHT = re.compile(r"\b(?:and|but|hence|thus|(?<!not )(?:so|therefore)|it(?= is| was|'s))\b")
_DENIAL = re.compile(r"(?:(?:not|n't) (?:think|believe|say|consider|true)(?: that)?|\bnone of)(?: the| its)? $")
_SECOND_THOUGHTS = re.compile(r"\b(?:wait|actually|final|verdict|correction)\b|[.!\n]\s*(?:(?:in)?correct|wrong)\W*$")
_ALONE = re.compile(rf"(?:(?:so|thus|hence|therefore|not|quite|almost|\w+ly)\s+){{0,4}}{_WORD}(?P<noun> answer)?")
# "The answer is not correct", or "that is the wrong answer"; but not "the correct answer is 3", or "it is wrong to".
_ABOUT_THE_ANSWER = re.compile(
    r"(?<!reference )(?<!correct )\b(?:answer|response|prediction|model|it|this|that|verdict)\b"
    r"(?P<between>(?:(?! (?:but|and) (?!is |not |wrong|incorrect)| while | reference(?! and | so )).){0,60}?)"
    rf"\b{_WORD}\b(?! to | \w+ (?:is|was|would|should)\b| in \w+ but |(?<=ly) .* but )"
)
_TIDYING = (
    (r"\u2019", "'"),
    (r"""(?<=answer)(?:, [^,\n]{1,60},| (["'])[^"'\n]{1,60}\1)(?= is| was)""", ""),  # the answer "not red" is
    (r"""</?\w+>|[^\w\s.,;:!?()'/\u2013\u2014-]|_""", ""),  # markup and pictures
    (" - ", ", "),
    (r"\bnot only ", ""),
    (r"(correct|wrong) (?:because|since)\b[^.,;\n]*", r"\1"),
    (r"^\s*correct[:?]\s*(?:false\b|no\W*$)", "incorrect"),
    (r"^\s*correct\?\s*(?:true|yes)\b", "correct"),
)


def _says_right(word: str, before: str) -> bool:
    return (word == "correct") != bool(_NEGATION.search(_NEXT_THOUGHT.split(before)[-1]))


def verdict(reply: str) -> bool | None:
    """Whether the reply says that the answer is right. None if it says neither.

    A verdict that stands alone, as in "Incorrect. The correct answer is 3.", outranks a sentence about the answer. Of
    several of one sort the last counts, since a model that reasons aloud concludes at the end. But a reply that opens
    with its verdict goes on to details, such as "Colour: correct", unless it shows second thoughts.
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
                if index == 0 and not end and not _SECOND_THOUGHTS.search(text):
                    break
        elif end != ":":
            for found in _ABOUT_THE_ANSWER.finditer(clause):
                denied = _DENIAL.search(clause, 0, found.start()) is not None
                stated.append(_says_right(found["word"], found["between"]) != denied)
            if index == 0 and (found := re.match(rf"(?:not )?{_WORD} (?:as|but)\b", clause)):
                alone.append(_says_right(found["word"], found[0]))
    return next(reversed(alone or stated), None)
