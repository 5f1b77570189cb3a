"""Requests that would cost a server its memory, its event loop or its places."""

import gc
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import openai
import pytest
from PIL import Image

from tests.serving.servers import data_url, in_process, photo, png, question, wait_until
from tests.support import tiny
from uqkernels.hf.models.loading import LoadedModel
from uqkernels.serving import protocol
from uqkernels.serving.continuous import Continuous


@pytest.fixture
def busy(monkeypatch):
    """Keeps the model on its first request until the event is set."""
    free, start = threading.Event(), Continuous.start
    monkeypatch.setattr(Continuous, "start", lambda *args: free.wait(120) and start(*args))
    yield free
    free.set()


@pytest.fixture
def prepared(monkeypatch):
    """The number of conversations in each call to the processor."""
    counts, encode = [], LoadedModel.encode
    monkeypatch.setattr(LoadedModel, "encode", lambda self, own: counts.append(len(own)) or encode(self, own))
    return counts


def large_images():
    gc.collect()
    return sum(type(x) is Image.Image and x.width >= 2000 for x in gc.get_objects())


def test_a_queued_request_keeps_no_decoded_photo_and_prepares_it_once(served, busy, prepared):
    messages, before = question(data_url(png(Image.new("1", (2000, 2000))))), large_images()
    earlier = served.metric("uqkernels_phase_seconds_count", phase="preprocessing")
    with ThreadPoolExecutor(4) as pool:
        replies = [pool.submit(served.chat, messages, n=8) for _ in range(4)]
        wait_until(lambda: served.metric("uqkernels_phase_seconds_count", phase="preprocessing") == earlier + 4)
        held = large_images() - before
        busy.set()
    assert (held, [len(reply.result().choices) for reply in replies], prepared) == (0, [8] * 4, [1] * 4)


def test_past_the_queues_memory_requests_wait_unprepared(loaded, busy, prepared):
    messages, view = question(photo(side=600)), {"uncertainty": {"view": True}}  # a view needs the photo, of 1.4 MB
    with in_process(loaded, limits={"queue_memory": 1}) as server, ThreadPoolExecutor(5) as pool:
        prepared.clear()
        replies = [pool.submit(server.chat, messages, extra_body=view) for _ in range(5)]
        wait_until(lambda: server.metric("uqkernels_queue_depth") == 4 and len(prepared) >= 2)
        count = len(prepared)
        busy.set()
        assert all(reply.result().choices[0].message.uncertainty["view"] for reply in replies)
    assert count == 2  # the one that is running, and one in the queue


def test_half_a_million_messages_are_refused_unparsed(served, monkeypatch):
    with pytest.raises(openai.BadRequestError, match="4097 messages, and the limit is 4096"):
        served.chat(extra_body={"messages": [{"role": "user", "content": "a"}] * 4097})
    monkeypatch.delattr(protocol, "from_json")
    for many in ([{"role": "user", "content": "a"}] * 500_000, [{"role": "user", "content": [[]] * 500_000}]):
        with pytest.raises(openai.BadRequestError, match="the limit is 4096 messages"):
            served.chat(extra_body={"messages": many})


def test_a_client_that_stops_reading_loses_its_place(loaded):
    options = {"stream": True, "logprobs": True, "top_logprobs": 20, "logit_bias": {tiny.END: -100}}
    body = json.dumps({"messages": question(photo()), **options})
    with in_process(loaded, limits={"write_timeout": 1, "max_requests": 1}) as server, socket.socket() as client:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        client.connect(("127.0.0.1", urlsplit(server.url).port))
        client.sendall(
            f"POST /v1/chat/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
        )
        wait_until(lambda: server.metric("uqkernels_requests_total", status="499") == 1)
        assert server.chat().choices[0].message.uncertainty["vauq"] is not None
