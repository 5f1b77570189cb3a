"""Importing the packages of the `eval` extra, with an error that says how to install them."""

import importlib
from typing import Any

from uqkernels.errors import UnsupportedError


def require(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise UnsupportedError(f'this needs {module}, from the eval extra: pip install ".[eval]" in a clone') from None
