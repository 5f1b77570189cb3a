"""Token-level confidence for captions (TLC). `docs/tlc.md` is the manual."""

from typing import TYPE_CHECKING

from uqkernels import _lazy

if TYPE_CHECKING:
    from uqkernels.tlc.captioning import caption, token_confidence
    from uqkernels.tlc.concepts import Concepts
    from uqkernels.tlc.config import TLCConfig
    from uqkernels.tlc.describing import describe
    from uqkernels.tlc.estimator import Estimator
    from uqkernels.tlc.results import Caption, Description, Reranking, Span
    from uqkernels.tlc.spans import span_ids
    from uqkernels.tlc.threshold import Threshold, fit_threshold
else:
    __getattr__, __dir__ = _lazy.attach(
        __name__,
        {
            "captioning": ["caption", "token_confidence"],
            "concepts": ["Concepts"],
            "config": ["TLCConfig"],
            "describing": ["describe"],
            "estimator": ["Estimator"],
            "results": ["Caption", "Description", "Reranking", "Span"],
            "spans": ["span_ids"],
            "threshold": ["Threshold", "fit_threshold"],
        },
    )

__all__ = [
    "Caption",
    "Concepts",
    "Description",
    "Estimator",
    "Reranking",
    "Span",
    "TLCConfig",
    "Threshold",
    "caption",
    "describe",
    "fit_threshold",
    "span_ids",
    "token_confidence",
]
