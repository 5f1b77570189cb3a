"""The hash that stored work uses to tell what it was made from. It is in users' files, so it may never change."""

import hashlib
import sys
from typing import Any


def digest(*parts: Any) -> str:
    """A hash of tensors' contents and of other values' `repr`."""
    # Importing torch takes seconds, and no part can be a tensor unless somebody else has imported it.
    state, torch = hashlib.sha256(), sys.modules.get("torch")
    for part in parts:
        if torch and isinstance(part, torch.Tensor):
            state.update(f"{part.dtype}{tuple(part.shape)}".encode())
            state.update(part.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
        else:
            state.update(repr(part).encode())
    return state.hexdigest()[:32]
