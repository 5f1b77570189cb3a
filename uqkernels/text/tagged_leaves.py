"""Finds the values in a document that Donut wrote with tags, and names them as its `token2json` would.

>>> find_tagged("<s_menu><s_nm> Tea</s_nm><sep/><s_nm> Pie</s_nm></s_menu>")
[Leaf(path='menu[0].nm', start=15, stop=18, value='Tea'), Leaf(path='menu[1].nm', start=38, stop=41, value='Pie')]
"""

import re
from dataclasses import dataclass

from uqkernels.text.json_leaves import MAX_DEPTH, Leaf, path_of

TAG = re.compile(r"<(/?)s_([^<>\s][^<>]*)>|<sep/>")


@dataclass
class _Element:
    key: str
    separators: int = 0  # so far, and an element with any is a list


def find_tagged(text: str, start: int = 0) -> list[Leaf]:
    """The values in `text[start:]` that are complete. The first may have had its opening tag in the prompt."""
    if text[start:].lstrip().startswith(("{", "[", "```")):  # JSON, whose strings may hold anything
        return []
    open_now: list[_Element] = []
    found: list[tuple[list[tuple[_Element, int]], int, int]] = []
    at_value = True  # whether the text from `start` on follows an opening tag or a separator
    for tag in TAG.finditer(text, start):
        closes, key = tag.groups()
        if closes and not open_now and not found:
            open_now.append(_Element(key))
        own = text[start : tag.start()]
        if at_value and open_now and own.strip() and (key is None or (closes and key == open_now[-1].key)):
            place = [(element, element.separators) for element in open_now]
            found.append((place, start + len(own) - len(own.lstrip()), start + len(own.rstrip())))
        if key is None and open_now:
            open_now[-1].separators += 1
        elif closes:  # it also ends any inner element that the model forgot to close
            del open_now[max((i for i, x in enumerate(open_now) if x.key == key), default=len(open_now)) :]
        elif key is not None and len(open_now) < MAX_DEPTH:
            open_now.append(_Element(key))
        start, at_value = tag.end(), not closes
    leaves = []
    for place, first, stop in found:
        steps = (step for x, index in place for step in ((x.key, index) if x.separators else (x.key,)))
        leaves.append(Leaf(path_of(tuple(steps)), first, stop, text[first:stop]))
    return leaves
