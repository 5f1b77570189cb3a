"""The methods that VAUQ is compared with, one to a file. `run`, `bench` and `serve` all use these same classes.

To add one, write its file (`scoring/batches/method.py` says what a method is) and list its class in `catalogue.py`.
"""

from uqkernels.scoring.batches.batch import Batch
from uqkernels.scoring.batches.method import Method
from uqkernels.scoring.batches.needs import Needs
from uqkernels.scoring.batches.question import Question

__all__ = ["Batch", "Method", "Needs", "Question"]
