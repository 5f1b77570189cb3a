"""What `uqkernels caption` reports of one image: a JSON record, and the same for a terminal."""

from dataclasses import asdict
from typing import Any

from rich.table import Table

from uqkernels import tlc
from uqkernels.cli._terminal import console, printable


def record(result: "tlc.Reranking", rejected: "list[list[tlc.Span]]") -> dict[str, Any]:
    chosen = result.caption
    return {
        "caption": chosen and chosen.text,
        "confidence": chosen.confidence if chosen and chosen.text else None,
        "index": result.index,
        "accepted": result.accepted,
        "threshold": result.threshold,
        "token_ids": chosen.token_ids if chosen else [],
        "token_confidence": chosen.token_confidence if chosen else [],
        "spans": [asdict(span) for span in chosen.spans] if chosen else [],
        "rejected": [
            {"index": index, "caption": result.beams[index].text, "spans": [asdict(span) for span in spans]}
            for index, spans in enumerate(rejected)
        ],
    }


def description_record(description: "tlc.Description") -> dict[str, Any]:
    return {
        "caption": description.text,
        "accepted": description.accepted,
        "threshold": description.sentences[0].threshold,
        "token_ids": description.token_ids,
        "sentences": [record(sentence, sentence.rejected) for sentence in description.sentences],
    }


def _listed(spans: list[dict[str, Any]]) -> str:
    return ", ".join(f"{printable(span['text'])} {span['confidence']:.3g}" for span in spans)


def show(record: dict[str, Any]) -> None:
    out = console()
    if record["caption"] is None:
        out.print(f"No caption: every beam names a concept below the threshold of {record['threshold']:.3g}.")
    else:
        out.print(printable(record["caption"]), style="bold", soft_wrap=True)
        if "itm" in record:
            verdict = f"preferred by the matching head, at {record['itm']:.3g}"
        elif record["accepted"]:
            verdict = f"the first to pass the threshold of {record['threshold']:.3g}"
        else:
            verdict = f"kept although no beam passes the threshold of {record['threshold']:.3g}"
        out.print(f"\nBeam        {record['index'] + 1}, {verdict}")
        if record["confidence"] is not None:
            out.print(f"Confidence  {record['confidence']:.3g}")
        out.print(f"Concepts    {_listed(record['spans']) or 'none named'}")
    if record["rejected"]:
        table = Table("Beam", "Rejected for", "Caption", box=None, pad_edge=False)
        for beam in record["rejected"]:
            table.add_row(str(beam["index"] + 1), _listed(beam["spans"]), printable(beam["caption"]))
        out.print()
        out.print(table)


def show_description(record: dict[str, Any]) -> None:
    out, sentences = console(), record["sentences"]
    if record["caption"] is None:
        out.print("No description: no draft of the first sentence passes.")
    else:
        out.print("\n".join(map(printable, record["caption"].splitlines())), style="bold", soft_wrap=True)
        redrafted = sum(own["index"] > 0 for own in sentences)
        out.print(f"\nSentences  {sum(own['caption'] is not None for own in sentences)}, {redrafted} of them redrafted")
        out.print(f"Threshold  {record['threshold']:.3g}")
        if not record["accepted"]:
            kept = ", and its first draft is kept" if len(sentences) == 1 else ""
            out.print(f"It stops early: no draft of sentence {len(sentences)} passes{kept}.")
    table = Table("Sentence", "Rejected for", "Draft", box=None, pad_edge=False)
    for number, own in enumerate(sentences, 1):
        for draft in own["rejected"]:
            table.add_row(str(number), _listed(draft["spans"]), printable(draft["caption"]))
    if table.rows:
        out.print()
        out.print(table)
