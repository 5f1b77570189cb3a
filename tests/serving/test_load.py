import collections
import json
import random
import socket
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import httpx
from PIL import Image

from tests.serving.servers import data_url, photo, png, question, serve, wait_until

REQUESTS, CLIENTS = 2000, 16
HUGE = data_url(png(Image.new("1", (9000, 9000))))


def test_two_thousand_requests_of_every_kind(folder):
    def body(number, image=None, **options):
        messages = question(image or photo(number), text="What?" * (1 + number % 3))
        return json.dumps({"messages": messages, "max_tokens": 3, "temperature": 1.0, **options}).encode()

    kinds = {  # weight, body, and the status that it must get unless the server is full
        "plain": (5, body, 200),
        "stream": (3, lambda n: body(n, stream=True), 200),
        "broken JSON": (1, lambda n: body(n)[: n % 200], 400),
        "broken image": (1, lambda n: body(n, data_url(png(photo(n))[:300])), 400),
        "too many pixels": (1, lambda n: body(n, HUGE), 400),
        "too many bytes": (1, lambda n: body(n, user="x" * 120_000), 413),
        "leaves": (1, lambda n: body(n, max_tokens=500, stream=n % 2 == 0), None),
    }
    plan = random.Random(0).choices(list(kinds), [weight for weight, _, _ in kinds.values()], k=REQUESTS)

    with (
        serve(folder, "--max-requests", CLIENTS, "--max-bytes", 100_000, "--feature-cache", 1) as server,
        httpx.Client(base_url=server.url, timeout=300) as client,
    ):

        def send(number):
            _, make, status = kinds[kind := plan[number]]
            content = make(number)
            if status is None:
                with socket.create_connection(("127.0.0.1", urlsplit(server.url).port)) as connection:
                    head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {len(content)}\r\n\r\n"
                    connection.sendall(head.encode() + content[: None if number % 3 else 50])
                return kind, None
            reply = client.post("/v1/chat/completions", content=content)
            assert reply.status_code in (status, 429), (kind, reply.text)
            assert reply.status_code != 200 or ('"vauq"' in reply.text and '"error"' not in reply.text)
            return kind, reply.status_code

        outcomes, memory = collections.Counter(), []
        for start in range(0, REQUESTS, REQUESTS // 4):
            with ThreadPoolExecutor(CLIENTS) as pool:
                outcomes.update(pool.map(send, range(start, start + REQUESTS // 4)))
            wait_until(lambda: server.metric("uqkernels_requests_held") + server.metric("uqkernels_queue_depth") == 0)
            memory.append(server.metric("process_resident_memory_bytes") / 2**20)

        print(outcomes, memory)
        assert all(outcomes[kind, status] for kind, (_, _, status) in kinds.items())
        assert server.metric("uqkernels_requests_total") == REQUESTS
        assert memory[-1] - memory[0] < 25
        assert client.get("/health").is_success and client.post("/v1/chat/completions", content=body(0)).is_success
        assert "Traceback" not in server.log.read_text()
