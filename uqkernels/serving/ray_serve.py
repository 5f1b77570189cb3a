"""The same app on Ray Serve, with a copy of the model in each replica."""

import asyncio
import contextlib
import signal
import threading
from typing import Any

from uqkernels.hf.models import loading
from uqkernels.serving.app import create_app
from uqkernels.serving.settings import Settings


def _replica_app(settings: Settings) -> Any:
    """Ray routes to a replica as soon as it has started, so it must not count as started before it is warm."""
    app = create_app(loading.load(**settings.model), settings)
    lifespan = app.router.lifespan_context

    @contextlib.asynccontextmanager
    async def warm(app: Any) -> Any:
        async with lifespan(app):
            await asyncio.shield(app.state.service.warming)
            if not app.state.service.ready:
                raise RuntimeError("the warm-up failed")
            yield

    app.router.lifespan_context = warm
    return app


def run(settings: Settings, host: str, port: int, replicas: int, resources: dict[str, Any], drain: int) -> None:
    """Serve until SIGTERM or SIGINT. Call it once Ray is connected."""
    from ray import serve

    deployment = serve.deployment(
        name="uqkernels",
        num_replicas=replicas,
        # Twice our own bound, so that an overload meets the app's 429 and not Ray's queue.
        max_ongoing_requests=2 * settings.limits.max_requests,
        max_queued_requests=settings.limits.max_requests,
        graceful_shutdown_timeout_s=drain,
        ray_actor_options=resources,
    )
    serve.start(http_options={"host": host, "port": port})
    stop = threading.Event()
    try:
        serve.run(deployment(serve.ingress(lambda: _replica_app(settings))()).bind(), name="uqkernels")
        signal.signal(signal.SIGTERM, lambda *_: stop.set())
        stop.wait()
    finally:
        serve.delete("uqkernels")
