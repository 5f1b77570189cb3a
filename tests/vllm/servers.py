"""vLLM's OpenAI server in a process of its own, on loopback, with our plugins or without."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import openai

# Without the first four, vLLM probes an outside address to learn its own, and reports its usage.
ENVIRONMENT = {
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # the worker shares the engine's process, so there is one less to start
    # N-gram speculation loads numba, whose OpenMP layer changes the whole process's number of threads. On AVX2, vLLM
    # then encodes images wrongly if an earlier engine in that process ran with another number.
    "NUMBA_THREADING_LAYER": "workqueue",
}
STOCK = ("-m", "vllm.entrypoints.openai.api_server")
OURS = ("-m", "uqkernels", "serve", "--engine", "vllm")
SMALL = ("--dtype", "float32", "--enforce-eager", "--max-model-len", "320", "--block-size", "32")


def token_ids(choices):
    """Those of one choice, given whole or as its chunks."""
    return [token for own in choices for token in getattr(own, "token_ids", None) or ()]


class Server:
    def __init__(self, process, port, log):
        self.process, self.log, self.url = process, log, f"http://127.0.0.1:{port}"
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)

    def healthy(self):
        try:
            return httpx.get(f"{self.url}/health").is_success
        except httpx.TransportError:
            return False

    def metric(self, name):
        lines = httpx.get(f"{self.url}/metrics").text.splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith((f"{name}{{", f"{name} ")))


@contextlib.contextmanager
def serving(command, model, *options, env=None):
    """`command` is `STOCK` or `OURS`."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    arguments = [*command, "--model", model, "--host", "127.0.0.1", "--port", str(port), *options]
    with tempfile.NamedTemporaryFile(suffix=".log") as log:
        process = subprocess.Popen(
            [sys.executable, *arguments], stdout=log, stderr=log, process_group=0,
            env={**os.environ, **ENVIRONMENT, **(env or {})},
        )  # fmt: skip
        server, deadline = Server(process, port, Path(log.name)), time.monotonic() + 900
        try:
            while not server.healthy():
                assert process.poll() is None and time.monotonic() < deadline, "the server did not start"
                time.sleep(0.5)
            yield server
        except Exception as error:
            error.add_note("\n".join(x for x in server.log.read_text().splitlines() if " INFO" not in x)[-8000:])
            raise
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
