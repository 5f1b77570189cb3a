"""The runs behind this folder's README: SmolVLM-256M on questions about COCO's photographs.

    python -m bench.vauq.measure DATA WORK [STAGE ...]

DATA holds objects.jsonl and aokvqa.jsonl. Results go under WORK, and every stage resumes. Each is what
`uqkernels run` does, but for the clock: costs are processor time, which other work on the machine does not inflate.
"""

import argparse
import itertools
import math
import random
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from uqkernels.baselines.catalogue import GROUPS, METHODS
from uqkernels.evaluation.datasets.data import DataSet
from uqkernels.evaluation.datasets.items import Item
from uqkernels.evaluation.run.runner import Job, Run
from uqkernels.evaluation.run.scorer import Options, Scorer
from uqkernels.files.lines import Row
from uqkernels.hf.models.features import FeatureStore
from uqkernels.hf.models.loading import LoadedModel, load

FILES = ("objects", "aokvqa")
SUBSET, SEED = 150, 0
AUTHORS_SUBSET = 100  # the "authors" stage takes this many of the subset, from its start
_COMMON: dict[str, Any] = {"replays": ["exact", "cached"], "alpha": 0.1, "max_new_tokens": 16, "seed": SEED}
_ONE = Options([range(10, 25)], [0.6], **_COMMON)
_GRID = Options([range(10, 25), range(21, 27)], [0.6, 0.2, 0.4, 0.8, 1.0], **_COMMON)
_SINGLE_PASS = [kind.name for kind in GROUPS["single_pass"]]
# The settings, the methods and the batch size.
STAGES = {
    "all": (_GRID, _SINGLE_PASS, 16),
    "subset": (_ONE, [kind.name for group in GROUPS.values() for kind in group], 10),
    "authors": (_ONE, ["chain_of_embeddings", "eigenscore", "vl_uncertainty"], 5),
    "chain": (_ONE, ["chain_of_embeddings"], 10),  # the one of those three that is cheap enough for the whole subset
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


def measure(loaded: LoadedModel, data: Path, work: Path, stage: str, seconds: float) -> None:
    options, names, batch_size = STAGES[stage]
    files = {work / f"{name}.jsonl": list(DataSet(str(data / f"{name}.jsonl"))) for name in FILES}
    if stage != "all":
        chosen = subset([item for own in files.values() for item in own])
        files = {work / f"{stage}.jsonl": chosen[:AUTHORS_SUBSET] if stage == "authors" else chosen}
    methods = [METHODS[name]() for name in names]
    scorer = Scorer(loaded, options, methods, features=FeatureStore(work / "features"), clock=time.process_time)

    def score(jobs: Iterator[Job]) -> Iterator[list[Row]]:
        return (scorer(*job) for job in itertools.takewhile(lambda _: time.process_time() < seconds, jobs))

    def report(done: int) -> None:
        print(f"{time.strftime('%T')} {stage}: {done} items, {time.process_time():.0f} core-seconds", flush=True)

    for out, own in files.items():
        print(Run(out, own, score, scorer.settings, scorer.method_settings, batch_size, report).finish())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("stages", nargs="*", default=list(STAGES), help=", ".join(STAGES))
    parser.add_argument("--core-minutes", type=float, default=math.inf, help="start no batch after this much work")
    args = parser.parse_args()
    model = load(device="cpu")
    for one in args.stages:
        measure(model, args.data, args.work, one, 60 * args.core_minutes)
