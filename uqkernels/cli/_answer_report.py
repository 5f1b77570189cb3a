"""What `ask` and `check` print: the answer with its doubtful claims marked, those claims' doubts, and the scores."""

import re
from typing import Any

from rich.table import Table
from rich.text import Text

from uqkernels.cli import _terminal
from uqkernels.cli._terminal import printable
from uqkernels.scoring.answer import Answer
from uqkernels.scoring.claims.claim import Claim
from uqkernels.scoring.fields.loops import looped_fields

_DOUBTFUL = "bold red"
_ARTICLE = re.compile(r" (?:(?:an?|the) )?", re.IGNORECASE)
_MOST_UNCHECKED = 12  # --json has them all


def add_second_look_option(parser: Any) -> None:
    meaning = "test borderline objects and fields again on enlarged crops, each as slow as a photo"
    parser.add_argument("--second-look", action="store_true", help=meaning)


def _with_its_noun(answer: Answer, start: int, stop: int) -> str:
    """An unchecked span, with the object that it leads up to: "on a saucer" says more than "on"."""
    text = answer.text or ""
    for claim in answer.claims or ():
        if (
            claim.start >= stop
            and claim.kind in ("attribute", "object")
            and _ARTICLE.fullmatch(text, stop, claim.start)
        ):
            stop = claim.stop
            if claim.kind == "object":
                break
    return text[start:stop]


def _marked(answer: Answer) -> Text:
    """The answer with its doubtful claims in brackets. Unlike colour, brackets survive a pipe."""
    marked, text, at = Text(), answer.text or "", 0
    for claim in answer.claims or ():
        if claim.doubtful:
            before, own = (printable(x, lines=True) for x in (text[at : claim.start], text[claim.start : claim.stop]))
            marked.append(before).append(f"[{own}]", style=_DOUBTFUL)
            at = claim.stop
    return marked.append(printable(text[at:], lines=True))


def _grid(*columns: str) -> Table:
    table = Table.grid(padding=(0, 2))
    for justify in columns:
        table.add_column(justify=justify, overflow="fold")  # type: ignore[arg-type]
    return table


def _field_table(fields: dict[str, Claim]) -> Table:
    table = _grid("left", "left", "right", "left")
    table.add_row("Field", "Value", "Doubt", "", style="dim")
    for path, own in fields.items():
        cells = printable(path), printable(own.text), f"{own.doubt:.2f}", "doubtful" if own.doubtful else ""
        table.add_row(*cells, style=_DOUBTFUL if own.doubtful else None)
    return table


def _claim_table(claims: list[Claim]) -> Table:
    """The most doubtful first. An object that is named several times has one doubt, and so one row."""
    rows = {(own.kind, own.name or own.text, own.doubt): own for own in reversed(claims)}
    table = _grid("left", "right")
    for own in sorted(rows.values(), key=lambda own: (-own.doubt, own.start)):
        table.add_row(Text(f"  {printable(own.text)}", _DOUBTFUL), f"{own.doubt:.2f}")
    return table


def _score_table(answer: Answer, seconds: dict[str, float]) -> Table:
    table = _grid("left", "right", "left")
    table.add_row("Doubt", f"{answer.doubt:.2f}", "from 0 to 1; higher means more likely wrong", style="bold")
    table.add_row("  weights", "", printable(str(answer.doubt_weights)))
    hidden = f"rise in entropy with {len(answer.core)} of {len(answer.image_attention)} image tokens hidden"
    table.add_row("VAUQ", f"{answer.vauq:.3f}", "higher means more likely wrong", style="bold")
    table.add_row("  entropy", f"{answer.entropy:.3f}", "nats per token")
    table.add_row("  image information", f"{answer.image_information:.3f}", hidden)
    if answer.risk is not None:
        table.add_row("Risk", f"{answer.risk:.1%}", "the probability that the answer is wrong", style="bold")
    how = f"{answer.config.replay} replay, alpha {answer.config.alpha:g}"
    if "generation" in seconds:
        table.add_row("Generation", f"{seconds['generation']:.2f} s", f"{len(answer.token_ids)} tokens")
        how = f"{seconds['scoring'] / seconds['generation']:.0%} of generation; {how}"
    else:
        how = f"reading the image included; {how}"
    table.add_row("Scoring", f"{seconds['scoring']:.2f} s", how)
    return table


def show_claims(answer: Answer) -> None:
    console, claims, text = _terminal.console(), answer.claims or [], answer.text or ""
    doubtful = [claim for claim in claims if claim.doubtful]
    # In JSON, brackets would read as arrays, so the table alone says which fields are doubtful.
    console.print(printable(text, lines=True) if answer.fields else _marked(answer), soft_wrap=True)
    if answer.truncated and (looped := looped_fields(answer)):
        console.print(f"The value of {printable(', '.join(looped))} fell into a loop, and was cut short.")
    elif answer.truncated:
        console.print(f"The answer was cut off after {len(answer.token_ids)} tokens: raise --max-new-tokens.")
    console.print()
    if answer.fields:
        console.print(_field_table(answer.fields))
    elif doubtful:
        console.print(f"Doubtful claims, in [brackets] above: {len(doubtful)} of {len(claims)}")
        console.print(_claim_table(doubtful))
    else:
        console.print(f"Doubtful claims: none of {len(claims)}" if claims else "There is no claim to check.")
    if unchecked := list(dict.fromkeys(_with_its_noun(answer, *span) for span in answer.unchecked or ())):
        more = f", and {len(unchecked) - _MOST_UNCHECKED} more" * (len(unchecked) > _MOST_UNCHECKED)
        listed = ", ".join(f'"{own}"' for own in unchecked[:_MOST_UNCHECKED])
        console.print(printable(f"Not checked: {listed}{more}"), soft_wrap=True)
    if doubtful and not answer.fields:
        console.print("\nWithout the doubtful statements:", style="bold")
        console.print(printable(answer.cleaned or "(nothing is left)", lines=True), soft_wrap=True)


def show(answer: Answer, seconds: dict[str, float]) -> None:
    show_claims(answer)
    _terminal.console().print()
    _terminal.console().print(_score_table(answer, seconds))
