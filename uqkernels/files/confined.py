"""Runs a decoder in a process of its own, with a cap on its memory and its processor time.

A small PDF or video can unpack to gigabytes or take minutes to draw, and their libraries can be neither limited nor
interrupted. So this file runs itself as a script, and calls a function of `pdf.py` or `video.py` there. That is why
none of the three imports anything from the package.
"""

import json
import runpy
import subprocess
import sys
from pathlib import Path
from typing import Any

MAX_MEMORY = 1 << 30
_WALL_SECONDS = 120


class DecodingError(Exception):
    """Why the file cannot be read."""


def call(decoder: str, function: str, seconds: int, data: bytes, *arguments: Any) -> bytes:
    """All that `function(data, *arguments)` yields, joined. It is in the file `decoder`.py, and may take `seconds`."""
    command = [sys.executable, "-P", __file__, json.dumps([decoder, function, seconds, *arguments])]
    try:
        done = subprocess.run(command, input=data, capture_output=True, timeout=_WALL_SECONDS, check=False)
    except subprocess.TimeoutExpired:
        raise DecodingError(f"it was not drawn within {_WALL_SECONDS} seconds") from None
    if done.returncode == 1:
        raise DecodingError(done.stderr.decode(errors="replace").strip().rpartition("\n")[2])
    if done.returncode:
        raise DecodingError(f"it needs more than the limit of {MAX_MEMORY >> 20} MB unpacked, or of {seconds} seconds")
    return done.stdout


def _main(decoder: str, function: str, seconds: int, *arguments: Any) -> None:
    decode, data = runpy.run_path(str(Path(__file__).with_name(f"{decoder}.py")))[function], sys.stdin.buffer.read()
    if sys.platform == "linux":
        import resource

        for kind, most in {"AS": MAX_MEMORY + len(data), "CPU": seconds, "CORE": 0}.items():
            resource.setrlimit(getattr(resource, f"RLIMIT_{kind}"), (most, most))
    try:
        sys.stdout.buffer.writelines(decode(data, *arguments))
    except Exception as error:
        sys.exit(" ".join(str(error).split()) or type(error).__name__)


if __name__ == "__main__":
    _main(*json.loads(sys.argv[1]))
