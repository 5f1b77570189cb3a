"""Running the app on uvicorn, and stopping it on time."""

import gc
import os
import signal
import socket
import sys
import threading

import uvicorn
from fastapi import FastAPI


def serve(app: FastAPI, listener: socket.socket, drain: int) -> None:
    """Serves until SIGTERM or SIGINT. The requests that are then running get `drain` seconds, and after that a 503."""
    service = app.state.service
    # uvicorn's own time-out comes a second after ours, and only ends connections that do not take their last bytes.
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=drain + 1))
    wait_for_requests = server.shutdown

    async def shutdown(sockets: list[socket.socket] | None = None) -> None:
        service.drain.start(drain)
        await wait_for_requests(sockets)

    server.shutdown = shutdown  # type: ignore[method-assign]
    if hasattr(socket, "TCP_USER_TIMEOUT"):  # or a connection whose client has stopped reading would never close
        milliseconds = min(2000 * service.settings.limits.write_timeout, 2**31 - 1)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)
    signal.signal(signal.SIGTERM, lambda *_: None)  # uvicorn raises it again once it has drained
    status = 128 + signal.SIGINT
    try:
        server.run([listener])
        status = 0
    finally:
        # A forward pass cannot be interrupted, and Python would wait for it or crash under it. Nobody wants its result.
        if service.drain.started and any(thread.name.startswith("uqkernels") for thread in threading.enumerate()):
            sys.stderr.flush()
            os._exit(status)
    gc.freeze()  # or Python would spend a second or more of its exit on collecting the libraries' objects
