"""`run`'s batches, spread over workers by Ray Data. Ray gives a dead worker's batch to another."""

import pickle
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from uqkernels.errors import UQKernelsError
from uqkernels.evaluation.run.runner import Job
from uqkernels.evaluation.run.scorer import Scorer
from uqkernels.files.lines import Row

# `Run`'s arguments: jobs to rows, the settings, and the methods' settings.
Scoring = tuple[Callable[[Iterator[Job]], Iterable[list[Row]]], dict[str, Any], dict[str, dict[str, Any]]]


def _attempt(work: Callable[[], Any]) -> bytes:
    """Our own errors travel as results, so that they reach the user as they would without Ray."""
    try:
        return pickle.dumps(work())
    except UQKernelsError as error:
        return pickle.dumps(error)


def _result(attempt: bytes) -> Any:
    if isinstance(result := pickle.loads(attempt), UQKernelsError):
        raise result
    return result


class _Worker:
    def __init__(self, build: Callable[[], Scorer]) -> None:
        self._scorer = build()

    def __call__(self, row: dict[str, bytes]) -> dict[str, bytes]:
        return {"rows": _attempt(lambda: self._scorer(*pickle.loads(row["job"])))}


def spread(build: Callable[[], Scorer], workers: int, resources: dict[str, Any]) -> Scoring:
    """Call it once Ray is connected. Each worker gets `resources`."""
    import ray
    from ray import data

    context = data.DataContext.get_current()
    context.execution_options.preserve_order = True
    context.enable_progress_bars = context.print_on_execution_start = False

    def settings() -> bytes:
        return _attempt(lambda: ((scorer := build()).settings, scorer.method_settings))

    def score(jobs: Iterator[Job]) -> Iterator[list[Row]]:
        if blocks := [{"job": pickle.dumps(job)} for job in jobs]:
            pool = data.ActorPoolStrategy(size=workers)
            dataset = data.from_items(blocks, override_num_blocks=len(blocks))
            scored = dataset.map(_Worker, fn_constructor_args=[build], compute=pool, **resources)
            yield from (_result(row["rows"]) for row in scored.iter_rows())

    own, by_method = _result(ray.get(ray.remote(max_calls=1, **resources)(settings).remote()))
    return score, own, by_method
