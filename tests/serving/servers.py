"""Real servers on loopback, and requests for them."""

import base64
import contextlib
import functools
import io
import socket
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx
import numpy as np
import openai
import uvicorn
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

from uqkernels.serving.app import create_app
from uqkernels.serving.settings import Limits, Settings

_HTTP = httpx.Client(timeout=60, headers={"Connection": "close"})


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.1)


@functools.cache
def _client(url, key):
    return openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0, timeout=300)


@dataclass
class Server:
    process: subprocess.Popen | None
    url: str
    log: Path | None

    def client(self, key="none"):
        return _client(self.url, key)

    def chat(self, messages=None, **options):
        """A short request to an `in_process` server."""
        options = {"model": "tiny", "messages": messages or question(photo()), "max_tokens": 6, **options}
        return self.client().chat.completions.create(**options)

    def metric(self, name, **labels):
        families = text_string_to_metric_families(_HTTP.get(f"{self.url}/metrics").text)
        samples = (sample for family in families for sample in family.samples)
        return sum(s.value for s in samples if s.name == name and s.labels.items() >= labels.items())


@contextlib.contextmanager
def running(*command, ready="/ready"):
    port = free_port()
    with tempfile.NamedTemporaryFile() as log:
        arguments = [sys.executable, "-m", *map(str, command), "--host", "127.0.0.1", "--port", str(port)]
        process = subprocess.Popen(arguments, stdout=log, stderr=log, cwd=Path(__file__).parents[2])
        server = Server(process, f"http://127.0.0.1:{port}", Path(log.name))

        def is_ready():
            assert process.poll() is None, server.log.read_text()
            with contextlib.suppress(httpx.HTTPError):
                return _HTTP.get(server.url + ready, timeout=2).is_success

        try:
            wait_until(is_ready, 600)
            yield server
        finally:
            process.terminate()
            try:
                process.wait(120)
            finally:
                process.kill()
                print(server.log.read_text())


def serve(model, *options):
    return running("uqkernels", "serve", "--model", model, *options)


@contextlib.contextmanager
def in_process(loaded, name="tiny", limits=None, **settings):
    """A server on a thread. It starts at once, and a test can reach into it."""
    app = create_app(loaded, Settings({"name": name}, limits=Limits(**(limits or {})), **settings))
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=1))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)  # so that a short stream can fill it
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread.start()
        try:
            wait_until(lambda: app.state.service.ready or app.state.service.broken)
            yield Server(None, url, None)
        finally:
            server.should_exit = True
            thread.join(60)


def transformers_serve(model, *options):
    return running("transformers.cli.transformers", "serve", model, "--device", "cpu", *options, ready="/health")


@contextlib.contextmanager
def stand_in(respond):
    """A loopback server whose `respond(path, body)` gives a status, headers and a body. Yields its host and port."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, headers, body = respond(self.path, self.rfile.read(int(self.headers.get("content-length", 0))))
            with contextlib.suppress(ConnectionError):
                self.send_response(status)
                for name, value in headers.items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.writelines([body] if isinstance(body, bytes) else body)

        do_POST = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


def photo(seed=0, side=48):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (6, 6, 3), dtype=np.uint8)).resize((side, side))


def png(image):
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def data_url(data):
    return "data:image/png;base64," + base64.b64encode(data).decode()


def question(*images, text="What?"):
    """One user turn. An image is a Pillow image or a URL."""
    urls = [image if isinstance(image, str) else data_url(png(image)) for image in images]
    parts = [*({"type": "image_url", "image_url": {"url": url}} for url in urls), {"type": "text", "text": text}]
    return [{"role": "user", "content": parts}]


def without_claims(found):
    """An `uncertainty` object without what a reply's claims add to it."""
    return found and {
        x: y for x, y in found.items() if x not in ("doubt", "claims", "doubt_weights", "unchecked", "cleaned")
    }
