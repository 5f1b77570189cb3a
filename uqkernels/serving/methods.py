"""The methods that the operator offers with `--methods`, and that a request may ask for beside VAUQ."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from uqkernels.baselines import Batch, Method, Needs, catalogue
from uqkernels.baselines.method import checked_scores, load_methods, needs_of
from uqkernels.serving.protocol import report
from uqkernels.serving.settings import Settings
from uqkernels.serving.uncertainty import Wanted

_NO_SCORE = "it has no score for this answer"


class OfferedMethods:
    """A request can only name what is here. It never causes an import or a download."""

    def __init__(self, settings: Settings, device: torch.device) -> None:
        self._methods = {one.name: one for one in catalogue.select(settings.methods, settings.method_options)}
        self.offered = tuple(self._methods)
        load_methods(self._methods.values(), device)

    def names(self, wanted: Wanted | None) -> tuple[str, ...]:
        """The methods that a request asks for."""
        asked = False if wanted is None else wanted.methods
        return tuple(name for name in self._methods if asked is True or name in (asked or ()))

    def needs(self, wanted: Wanted | None) -> list[Needs]:
        return [needs_of(self._methods[name]) for name in self.names(wanted)]

    def run_the_model(self, wanted: Wanted | None) -> bool:
        """Whether any of a request's methods does, which cannot happen while a batch is being generated."""
        return any(own.model for own in self.needs(wanted))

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
    try:
        with torch.no_grad():
            return [_NO_SCORE if score is None else score for score in checked_scores(method, batch)]
    except Exception as error:
        if len(rows) == 1:
            return [str(report(error, f"the method {method.name} failed"))]
    return [result for row in rows for result in _results(method, make_batch([row]), make_batch, [row])]
