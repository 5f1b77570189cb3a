"""The methods that VAUQ is compared with. A method is any object with a `name` that scores a `Batch`."""

from uqkernels.baselines import helpers as helpers
from uqkernels.baselines.batch import Batch, Method, Question
from uqkernels.baselines.masking import BlankBoxes, BlankImage, Knockout, RandomMask
from uqkernels.baselines.sampled import EigenScore, SemanticEntropy, VLUncertainty
from uqkernels.baselines.single_pass import SVAR, ChainOfEmbeddings, ContextualLens, Perplexity
from uqkernels.baselines.verbalised import Verbalised

__all__ = ["Batch", "Method", "Question"]

GROUPS: dict[str, tuple[type, ...]] = {
    "single_pass": (Perplexity, SVAR, ContextualLens, ChainOfEmbeddings),
    "generating": (Verbalised, EigenScore, SemanticEntropy, VLUncertainty),
    "masking": (Knockout, RandomMask, BlankImage, BlankBoxes),
}
METHODS: dict[str, type] = {method.name: method for group in GROUPS.values() for method in group}  # type: ignore[attr-defined]
