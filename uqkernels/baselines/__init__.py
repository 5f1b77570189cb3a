"""The methods that VAUQ is compared with, one to a file. `run`, `bench` and `serve` all use these same classes.

To add one, write its file (`method.py` says what a method is) and list its class in `catalogue.py`.
"""

from uqkernels.baselines.catalogue import GROUPS as GROUPS
from uqkernels.baselines.catalogue import METHODS as METHODS
from uqkernels.scoring.batches.batch import Batch
from uqkernels.scoring.batches.method import Method
from uqkernels.scoring.batches.needs import Needs
from uqkernels.scoring.batches.question import Question

__all__ = ["Batch", "Method", "Needs", "Question"]
