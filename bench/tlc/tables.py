"""The README's tables, from bench/results/tlc_descriptions.json."""

from collections.abc import Sequence

from bench.markdown import table
from bench.timing import load


def _figure(values: Sequence[float], form: str = ".1f") -> str:
    return "{} ({} to {})".format(*(format(value, form) for value in values))


_DESCRIBED = {
    "greedy": "Greedy",
    "deleted": "Greedy, with doubtful sentences deleted",
    "deleted_listed": "The same, for COCO's objects only †",
    "softmax": "Re-ranked by TLC-A",
    "doubt": "Re-ranked by doubt",
}


def tables() -> dict[str, str]:
    figures = load("tlc_descriptions")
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
