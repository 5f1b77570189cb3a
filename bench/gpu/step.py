"""One step's process. A step is a module whose `measurements(rig)` yields names and functions to call."""

import faulthandler
import importlib
import json
import signal
import sys
import traceback
from pathlib import Path

import torch

from bench.gpu.rig import Rig


def main(step: str, records: Path, rehearse: bool) -> None:
    faulthandler.register(signal.SIGINT, chain=True)  # At the time limit, it shows where each thread is, even in C.
    rig = Rig(rehearse)
    torch.manual_seed(0)
    with torch.no_grad(), records.open("a") as file:
        for name, measure in importlib.import_module(f"bench.gpu.{step}").measurements(rig):
            try:
                result = measure()
            except ModuleNotFoundError as error:
                result = {"skipped": f"it needs the package {error.name}"}
            except Exception as error:
                traceback.print_exc()
                result = {"error": f"{type(error).__name__}: {error}".splitlines()[0]}
            print(json.dumps([name, result]), file=file, flush=True)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), "--rehearse" in sys.argv)
