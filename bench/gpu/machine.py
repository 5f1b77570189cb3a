"""What the run ran on."""

from importlib import metadata
from typing import Any

import torch

from bench.gpu.rig import Measurements, Rig
from bench.timing import machine
from uqkernels.ops import flash
from uqkernels.ops.triton import obstacle


def _describe() -> dict[str, Any]:
    found = {**machine(), "triton": metadata.version("triton"), "gpu": None}
    if torch.cuda.is_available():
        gpu = torch.cuda.get_device_properties(0)
        found.update(gpu=gpu.name, multiprocessors=gpu.multi_processor_count, cuda=torch.version.cuda)
        found.update(cudnn=torch.backends.cudnn.version(), flash=flash.provider())
        if (reason := obstacle(torch.device("cuda", 0))) is not None:
            found["error"] = reason  # The other steps would time plain PyTorch, or fail.
    return found


def measurements(rig: Rig) -> Measurements:
    yield "machine", _describe
