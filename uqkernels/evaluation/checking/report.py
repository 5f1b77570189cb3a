"""What a table's verdicts add up to. It needs no labels: it counts what is doubted, and not what is wrong."""

import base64
import heapq
import io
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import jinja2

from uqkernels.errors import InputError
from uqkernels.evaluation.datasets.items import Item
from uqkernels.files.lines import Row
from uqkernels.files.writing import write_file
from uqkernels.text.alignment import words

TITLE = "Checked texts"
_MOST_NAMES, _MOST_TEXTS, _THUMBNAIL = 15, 48, (360, 360)
_PAGE = """\
<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>{{ title }}</title>
<style>
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2330; background: #fff; max-width: 1000px; margin: auto;
  padding: 16px 20px 60px; overflow-wrap: anywhere }
h2 { margin-top: 2em; border-bottom: 1px solid #d8dde6 } table { border-collapse: collapse }
th, td { padding: 3px 14px 3px 0; text-align: right } th:first-child, td:first-child { text-align: left }
.texts { display: grid; gap: 24px; grid-template-columns: repeat(auto-fill, minmax(min(280px, 100%), 1fr)) }
figure { margin: 0 } img { max-width: 100%; max-height: 240px } p { white-space: pre-line }
mark { background: #fbd5cc; font-weight: 600 } i, small { color: #5a6475 }
</style></head><body>
<h1>{{ title }}</h1>
<p>{{ headline }}</p>
{% for heading, (columns, rows) in tables.items() if rows %}
<h2>{{ heading }}</h2>
<table><tr>{% for column in columns %}<th>{{ column }}</th>{% endfor %}</tr>
{% for row in rows %}<tr>{% for cell in row %}<td>{{ cell }}</td>{% endfor %}</tr>{% endfor %}</table>
{% endfor %}
{% if texts %}<h2>The most doubtful texts</h2>
<p><mark>Marked</mark> words are doubtful, and words in <i>italics</i> were not checked.</p>
<div class="texts">{% for row, pieces, photo in texts %}<figure>
{% if photo %}<img alt="The photo of {{ row.id }}" src="data:image/jpeg;base64,{{ photo }}">{% endif %}
<figcaption><p dir="auto">
{%- for text, tag in pieces %}{% if tag %}<{{ tag }}>{{ text }}</{{ tag }}>{% else %}{{ text }}{% endif %}{% endfor -%}
</p><small>{{ row.id }} &middot; doubt {{ "%.2f"|format(row.doubt) }}</small></figcaption></figure>
{% endfor %}</div>{% endif %}
</body></html>
"""


def summary(rows: Sequence[Row]) -> dict[str, Any]:
    checked = [row for row in rows if "error" not in row]
    kinds, names = defaultdict[str, Counter[str]](Counter), defaultdict[tuple[str, str], Counter[str]](Counter)
    for row in checked:
        for claim in {(own["kind"], own["name"] or own["text"].casefold()): own for own in row["claims"]}.values():
            for counts in (kinds[claim["kind"]], names[claim["kind"], claim["name"] or claim["text"].casefold()]):
                counts.update(claims=1, doubtful=int(claim["doubtful"]))
    most = heapq.nlargest(_MOST_NAMES, names.items(), key=lambda item: (item[1]["doubtful"], -item[1]["claims"]))
    return {
        "texts": len(checked),
        "doubtful": sum(row["doubtful"] for row in checked),
        "without_claims": sum(not row["claims"] for row in checked),
        "failed": len(rows) - len(checked),
        "first_failure": next((row["error"] for row in rows if "error" in row), None),
        "words": sum(len(words(row["text"])) for row in checked),
        "unchecked_words": sum(len(words(span["text"])) for row in checked for span in row["unchecked"]),
        "kinds": {kind: dict(counts) for kind, counts in sorted(kinds.items())},
        "most_doubted": [{"kind": kind, "name": name, **x} for (kind, name), x in most if x["doubtful"]],
    }


def headline(found: dict[str, Any]) -> str:
    share, unchecked = found["doubtful"] / max(found["texts"], 1), found["unchecked_words"] / max(found["words"], 1)
    said = f"{found['doubtful']} of {found['texts']} texts ({share:.0%}) have a doubtful claim. "
    said += f"{unchecked:.0%} of the words state something that was not checked."
    if found["without_claims"]:
        said += f" In {found['without_claims']} of the texts, no claim can be checked."
    if found["failed"]:
        said += f" {found['failed']} failed, and the next run tries them again. The first: {found['first_failure']}"
    return said


def tables(found: dict[str, Any]) -> dict[str, tuple[list[str], list[list[str]]]]:
    """Under each heading, the columns' names and the rows."""

    def cells(name: str, counts: dict[str, Any]) -> list[str]:
        return [name, str(counts["claims"]), str(counts["doubtful"]), f"{counts['doubtful'] / counts['claims']:.0%}"]

    columns = ["Claims", "Doubtful", "Share"]
    most = [cells(f"{own['name']} ({own['kind']})", own) for own in found["most_doubted"]]
    return {
        "By kind of claim": (["Kind", *columns], [cells(*item) for item in found["kinds"].items()]),
        "Doubted most often": (["Claim", *columns], most),
    }


def _pieces(row: Row) -> list[tuple[str, str]]:
    marked = [(own["start"], own["stop"], "mark") for own in row["claims"] if own["doubtful"]]
    pieces, at = [], 0
    for start, stop, tag in sorted([*marked, *((own["start"], own["stop"], "i") for own in row["unchecked"])]):
        pieces += [(row["text"][at:start], ""), (row["text"][start:stop], tag)]
        at = stop
    return [*pieces, (row["text"][at:], "")]


def _thumbnail(item: Item) -> str | None:
    try:
        photo = item.read_images()[0]
    except InputError:
        return None
    photo.thumbnail(_THUMBNAIL)
    photo.convert("RGB").save(file := io.BytesIO(), "JPEG", quality=75, comment=b"")
    return base64.b64encode(file.getvalue()).decode()


def write_page(path: Path, rows: Sequence[Row], items: Iterable[Item]) -> None:
    """One file that loads nothing and has no script. `items` are those of `rows`."""
    doubtful = (index for index, row in enumerate(rows) if row.get("doubtful"))
    worst = heapq.nlargest(_MOST_TEXTS, doubtful, key=lambda index: rows[index]["doubt"])
    photos = {index: _thumbnail(item) for index, item in enumerate(items) if index in worst}
    texts, found = [(rows[index], _pieces(rows[index]), photos.get(index)) for index in worst], summary(rows)
    page = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined).from_string(_PAGE)
    write_file(path, page.render(title=TITLE, headline=headline(found), tables=tables(found), texts=texts))
