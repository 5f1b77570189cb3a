"""Servers on loopback, and the timed requests that the benchmarks send them."""

import base64
import contextlib
import io
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import httpx
import openai
from PIL import Image

from uqkernels.files.images import read_image
from uqkernels.hf.models.loading import load

PHOTO = read_image(Path(__file__).parents[1] / "examples" / "photos" / "coffee.png")
VLLM = ("vllm.entrypoints.openai.api_server",)
# Without the first four, vLLM probes an outside address to learn its own, and reports its usage.
_ENVIRONMENT = {
    "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1",
    "VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind", "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
}  # fmt: skip


class Server(NamedTuple):
    process: subprocess.Popen[bytes]
    url: str
    client: openai.OpenAI


@contextlib.contextmanager
def serving(*command: str) -> Iterator[Server]:
    """Runs `python -m COMMAND` on a free port, until the block ends."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        url = f"http://127.0.0.1:{(port := free.getsockname()[1])}"
    arguments = [sys.executable, "-m", *command, "--host", "127.0.0.1", "--port", str(port)]
    process = subprocess.Popen(arguments, env=os.environ | _ENVIRONMENT, process_group=0)
    try:
        while True:
            assert process.poll() is None, "the server did not start"
            with contextlib.suppress(httpx.TransportError):
                if httpx.get(f"{url}/health").is_success:
                    break
            time.sleep(0.5)
        yield Server(process, url, openai.OpenAI(base_url=f"{url}/v1", api_key="none"))
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def checkpoint(folder: Path, tokens: int) -> str:
    """A copy of SmolVLM-256M that every server reads alike: one tile an image, and no answer shorter than `tokens`."""
    if not (folder / "model.safetensors").exists():
        loaded = load(device="cpu")
        loaded.processor.image_processor.do_image_splitting = False
        loaded.model.generation_config.min_new_tokens = tokens
        loaded.processor.save_pretrained(folder)
        loaded.model.save_pretrained(folder)
    return str(folder)


def question(photo: Image.Image, text: str) -> Any:
    photo.save(file := io.BytesIO(), "PNG")
    url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
    return [
        {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": text}]}
    ]


def request(
    server: Server, model: str, tokens: int, number: int, body: dict[str, Any], scored: bool
) -> tuple[float, float]:
    """The seconds to the first token, and to the end. Each `number` has an image of its own."""
    messages = question(PHOTO.crop((number % 32, number // 32, *PHOTO.size)), "Describe this image in detail.")
    start, first, score = time.perf_counter(), 0.0, None
    for chunk in server.client.chat.completions.create(
        model=model, messages=messages, max_tokens=tokens, temperature=0, extra_body=body,
        stream=True, stream_options={"include_usage": True},
    ):  # fmt: skip
        for choice in chunk.choices:
            first = first or (time.perf_counter() - start if choice.delta.content else 0.0)
            score = getattr(choice.delta, "uncertainty", {}).get("vauq", score)
    assert chunk.usage.completion_tokens == tokens and chunk.usage.prompt_tokens < 128
    assert (score is not None) == scored
    return first, time.perf_counter() - start
