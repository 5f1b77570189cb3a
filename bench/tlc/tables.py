"""The README's tables, from bench/results/tlc*.json."""

from collections.abc import Sequence
from typing import Any

from bench.markdown import table
from bench.timing import load


def _figure(values: Sequence[float], form: str = ".1f") -> str:
    return "{} ({} to {})".format(*(format(value, form) for value in values))


def _method(key: str) -> str:
    measure, _, precision = key.partition(" at ")
    return f"{'TLC-L' if measure == 'learned' else 'TLC-A'}, {float(precision):.0%}" if precision else "Top beam"


def caption_tables(figures: dict[str, Any]) -> dict[str, str]:
    captions = {_method(key): row for key, row in figures["captions"].items()}
    ranked = {name: row for name, row in captions.items() if "threshold" in row}
    areas, matching = figures["precision_recall_area"], figures["matching"]
    return {
        "captions": table(
            ["Caption", "CHAIRs %", "CHAIRi %", "Words", "Objects named", "CIDEr"],
            [
                [name, *(_figure(row[key]) for key in ("chair_s", "chair_i", "words_per_caption")),
                 _figure(row["objects_per_caption"], ".2f"), f"{row['cider']:.1f}"]
                for name, row in captions.items()
            ],
        ),
        "changes": table(
            ["Against the top beam", "CHAIRs, points", "CHAIRi, points", "Objects named", "Captions changed",
             "No beam passed"],
            [
                [name, _figure(row["chair_s_change"], "+.1f"), _figure(row["chair_i_change"], "+.1f"),
                 _figure(row["objects_per_caption_change"], "+.2f"), row["changed"], row["none_passed"]]
                for name, row in ranked.items()
            ],
        ),
        "thresholds": table(
            ["Target", "Threshold", "Reached", "Mentions kept", "Precision", "Recall"],
            [
                [name, f"{fit['value']:.3f}", "yes" if fit["reached"] else "no", f"{fit['kept']} of {fit['mentions']}",
                 f"{fit['precision']:.1%}", f"{fit['recall']:.1%}"]
                for name, fit in ((name, row["threshold"]) for name, row in ranked.items())
            ],
        ),
        "areas": table(
            ["Confidence",
             *(f"{key.capitalize()}: {x['invented']} of {x['mentions']} invented" for key, x in areas.items())],
            [
                [name.capitalize(), *(_figure(column[name]) for column in areas.values())]
                for name in ("chance", "softmax", "logit", "entropy", "energy", "learned")
            ],
        ),
        "matching": f"On {matching['all']['pairs']} of the {figures['pairs_in_all']} pairs, from "
        f"{matching['all']['images']} images:\n\n" + table(
            ["Kind", "Pairs", "TLC-A %", "Blank image %", "Difference"],
            [
                [kind, row["pairs"], _figure(row["image"]), _figure(row["blank"]), _figure(row["gain"], "+.1f")]
                for kind, row in matching.items()
            ],
        ),
    }  # fmt: skip


_DESCRIBED = {
    "greedy": "Greedy",
    "deleted": "Greedy, with doubtful sentences deleted",
    "deleted_listed": "The same, for COCO's objects only †",
    "softmax": "Re-ranked by TLC-A",
    "doubt": "Re-ranked by doubt",
}


def description_tables(figures: dict[str, Any]) -> dict[str, str]:
    published, matching = figures["published"], figures["matching"]
    return {
        "descriptions": table(
            ["Description", "Photos", "CHAIRs %", "CHAIRi %", "Real objects", "Invented objects", "Words"],
            [
                [_DESCRIBED[name], row["photos"], _figure(row["chair_s"]), _figure(row["chair_i"]),
                 _figure(row["real"], ".2f"), _figure(row["invented"], ".2f"), _figure(row["words"], ".0f")]
                for name, row in published.items()
            ],
        ),
        "shares": table(
            ["Percent of greedy's", "CHAIRs", "Real objects", "Words", "CHAIRs, nouns only", "CHAIRs, claims only †"],
            [
                [_DESCRIBED[name], *(_figure(row[f"{key}_share"], ".0f") for key in ("chair_s", "real", "words")),
                 *(_figure(figures[rule][name]["chair_s_share"], ".0f") for rule in ("nouns_only", "claims_only"))]
                for name, row in published.items() if name != "greedy"
            ],
        ),
        "search": table(
            ["Search", "Descriptions changed", "Sentences", "Redrafted", "Drafts in all", "Stopped early",
             "Core-seconds a photo"],
            [
                [_DESCRIBED[name], f"{row['changed']} of {published[name]['photos']}",
                 *(row[key] for key in ("sentences", "redrafted", "drafts", "stopped_early")),
                 f"{row['core_seconds']:.1f}"]
                for name, row in figures["search"].items()
            ],
        ),
        "check": f"On {matching['all']['pairs']} pairs from {matching['all']['images']} photos:\n\n" + table(
            ["Kind", "Pairs", "The check %", "TLC-A %", "Difference"],
            [
                [kind, row["pairs"], _figure(row["check"]), _figure(row["softmax"]), _figure(row["gain"], "+.1f")]
                for kind, row in matching.items()
            ],
        ),
    }  # fmt: skip


def tables() -> dict[str, str]:
    return caption_tables(load("tlc")) | description_tables(load("tlc_descriptions"))
