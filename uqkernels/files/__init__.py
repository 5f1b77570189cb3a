"""Reading users' files and writing our own. Nothing here knows what the records mean, or imports a model library."""

import os
from pathlib import Path

from uqkernels.errors import InputError


def require_file(path: str | os.PathLike[str], what: str = "file") -> Path:
    """Return `path`, or raise InputError if there is no file there. `what` is the error's word for the file."""
    if not Path(path).is_file():
        raise InputError(f"there is no {what} at {path}")
    return Path(path)
