"""The methods that the operator offers with `--methods`, and that a request may ask for beside VAUQ."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from uqkernels.baselines import Batch, catalogue
from uqkernels.scoring.batches.isolating import isolating
from uqkernels.scoring.batches.method import load_methods, needs_of
from uqkernels.scoring.batches.scorer import BatchScorer, ScoreRequest
from uqkernels.serving.options import ScoreOptions
from uqkernels.serving.protocol import report
from uqkernels.serving.settings import Settings

_NO_SCORE = "it has no score for this answer"


class OfferedMethods:
    """A request can only name what is here. It never causes an import or a download."""

    def __init__(self, settings: Settings, device: torch.device) -> None:
        self._methods = {one.name: one for one in catalogue.select(settings.methods, settings.method_options)}
        self.offered, self.all = tuple(self._methods), list(self._methods.values())
        load_methods(self.all, device)

    def names(self, wanted: ScoreOptions | None) -> tuple[str, ...]:
        """The methods that a request asks for."""
        asked = False if wanted is None else wanted.methods
        return tuple(name for name in self._methods if asked is True or name in (asked or ()))

    def run_the_model(self, wanted: ScoreOptions | None) -> bool:
        """Whether a request's methods or its second look do, which cannot happen while a batch is being generated."""
        by_a_method = any(needs_of(self._methods[name]).model for name in self.names(wanted))
        return by_a_method or bool(wanted and wanted.second_look)


def method_scores(
    scorer: BatchScorer, names: Sequence[str], make_batch: Callable[[Sequence[int]], Batch], rows: Sequence[int]
) -> list[dict[str, Any]]:
    """For each of `rows`, the `methods` of its `uncertainty` object, and `method_errors` if any of them is null."""
    batch, found = make_batch(rows), [dict[str, Any](methods={}) for _ in rows]

    def scores(name: str, some: Sequence[int]) -> list[float | str]:
        requests = [ScoreRequest(vauq=False, methods=[name])] * len(some)
        scored = scorer.score(batch if some is rows else make_batch(some), requests)
        return [_NO_SCORE if (score := own.methods[name][0]) is None else score for own in scored]

    def reason(name: str, row: int, error: Exception) -> str:
        return str(report(error, f"the method {name} failed"))

    for name in names:
        for own, result in zip(found, isolating(partial(scores, name), rows, partial(reason, name)), strict=True):
            own["methods"][name] = None if isinstance(result, str) else result
            if isinstance(result, str):
                own.setdefault("method_errors", {})[name] = result
    return found
