"""The runs behind docs/vauq-results.md: SmolVLM-256M on questions about COCO's photographs.

    python -m bench.vauq_measure DATA WORK [STAGE ...]

DATA holds objects.jsonl and aokvqa.jsonl. Results go under WORK, and every stage resumes. Each is what
`uqkernels run` does, but for the clock: costs are processor time, which other work on the machine does not inflate.
"""

import argparse
import contextlib
import random
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from uqkernels.baselines import GROUPS, METHODS
from uqkernels.evaluation import results
from uqkernels.evaluation.data import DataSet
from uqkernels.evaluation.items import Item
from uqkernels.evaluation.runner import Job, Run
from uqkernels.evaluation.scorer import Options, Scorer
from uqkernels.hf.features import FeatureStore
from uqkernels.hf.loading import Loaded, load

FILES = ("objects", "aokvqa")
SUBSET, SEED = 150, 0
_COMMON: dict[str, Any] = {"replays": ["exact", "cached"], "alpha": 0.1, "max_new_tokens": 16, "seed": SEED}
_ONE = Options([range(10, 25)], [0.6], **_COMMON)
_GRID = Options([range(10, 25), range(21, 27)], [0.6, 0.2, 0.4, 0.8, 1.0], **_COMMON)
_SINGLE_PASS = [kind.name for kind in GROUPS["single_pass"]]
# The settings, the methods and the batch size. All but the first run on the subset.
STAGES = {
    "all": (_ONE, _SINGLE_PASS, 16),
    "sampling": (_ONE, ["verbalised", "eigenscore", "semantic_entropy"], 10),
    "masking": (_ONE, [kind.name for kind in GROUPS["masking"]], 15),
    "grid": (_GRID, [], 15),
    "vl_uncertainty": (_ONE, ["vl_uncertainty"], 5),
}


def subset(items: list[Item]) -> list[Item]:
    """Whole images in a seeded order, each taken if its questions still fit. Any first part is a sample too."""
    by_image, chosen = defaultdict(list), []
    for item in items:
        by_image[item.images[0].name].append(item)
    for image in random.Random(SEED).sample(sorted(by_image), len(by_image)):
        if len(chosen) + len(by_image[image]) <= SUBSET:
            chosen += by_image[image]
    return chosen


def measure(
    loaded: Loaded, data: Path, work: Path, stage: str, features: Path, each_batch: Callable = contextlib.nullcontext
) -> None:
    options, names, batch_size = STAGES[stage]
    files = {work / "all" / f"{name}.jsonl": list(DataSet(str(data / f"{name}.jsonl"))) for name in FILES}
    if stage != "all":
        chosen, out = subset([item for own in files.values() for item in own]), work / f"{stage}.jsonl"
        if options is _ONE and not out.exists():  # the methods are added to the answers that the first stage gave
            rows = {row["id"]: row for path in files for row in results.read(path)}
            out.write_bytes(b"".join(results.encode(rows[item.id]) for item in chosen))
        files = {out: chosen}
    with each_batch():
        methods = [METHODS[name]() for name in names]
        scorer = Scorer(loaded, options, methods, features=FeatureStore(features), clock=time.process_time)

    def score(jobs: Iterator[Job]) -> Iterator[list[results.Row]]:
        for job in jobs:
            with each_batch():
                rows = scorer(*job)
            yield rows

    def report(done: int) -> None:
        print(f"{time.strftime('%T')} {stage}: {done} items, {time.process_time():.0f} core-seconds", flush=True)

    for out, own in files.items():
        print(Run(out, own, score, scorer.settings, scorer.method_settings, batch_size, report).finish())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("stages", nargs="*", default=list(STAGES), help=", ".join(STAGES))
    parser.add_argument("--features", type=Path, help="default: WORK/features")
    args = parser.parse_args()
    model = load(device="cpu")
    for one in args.stages:
        measure(model, args.data, args.work, one, args.features or args.work / "features")
