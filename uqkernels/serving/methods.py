"""The methods that the operator offers with `--methods`, and that a request may ask for beside VAUQ."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from uqkernels.baselines import Batch, Method, catalogue
from uqkernels.scoring.batches.isolating import isolating
from uqkernels.scoring.batches.method import checked_scores, load_methods, needs_of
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

    def score(
        self, names: Sequence[str], make_batch: Callable[[Sequence[int]], Batch], rows: Sequence[int]
    ) -> list[dict[str, Any]]:
        """For each of `rows`, the `methods` of its `uncertainty` object, and `method_errors` if any of them is null."""
        batch = make_batch(rows)
        found: list[dict[str, Any]] = [{"methods": {}} for _ in rows]
        for name in names:
            for own, result in zip(found, _results(self._methods[name], batch, make_batch, rows), strict=True):
                own["methods"][name] = None if isinstance(result, str) else result
                if isinstance(result, str):
                    own.setdefault("method_errors", {})[name] = result
        return found


def _results(
    method: Method, batch: Batch, make_batch: Callable[[Sequence[int]], Batch], rows: Sequence[int]
) -> list[float | str]:
    """Each row's score, or the reason that it has none. If the method fails on several rows, each is tried alone."""

    @torch.no_grad()
    def score(own: Sequence[int]) -> list[float | str]:
        return [
            _NO_SCORE if x is None else x for x in checked_scores(method, batch if own is rows else make_batch(own))
        ]

    return isolating(score, rows, lambda _, error: str(report(error, f"the method {method.name} failed")))
