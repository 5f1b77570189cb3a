"""The bytes behind an attachment's URL: a data URL, or one on a host that the operator lists."""

import asyncio
import base64

import httpx

from uqkernels.serving.protocol import ApiError
from uqkernels.serving.settings import Settings


class Fetcher:
    def __init__(self, settings: Settings) -> None:
        self._hosts, self._limits = settings.image_hosts, settings.limits
        self._client = httpx.AsyncClient(timeout=None, headers={"Accept-Encoding": "identity"})

    async def close(self) -> None:
        await self._client.aclose()

    async def get(self, url: str) -> bytes:
        if url[:5].lower() == "data:":
            kind, _, data = url.partition(",")
            try:
                if kind.lower().endswith(";base64"):
                    return base64.b64decode(data)
            except ValueError:
                pass
            raise ApiError(400, "a data URL, and a file_data, must hold base64", "messages")
        try:
            address = httpx.URL(url)
            if address.scheme not in ("http", "https") or address.netloc.decode() not in self._hosts:
                raise ApiError(400, "an image must be a data URL, or on a host that this server lists", "messages")
            async with asyncio.timeout(self._limits.read_timeout):
                return await self._fetch(address)
        except (httpx.HTTPError, httpx.InvalidURL, TimeoutError, ValueError) as error:
            raise ApiError(400, f"cannot fetch an image: {type(error).__name__}", "messages") from None

    async def _fetch(self, address: httpx.URL) -> bytes:
        # No redirect is followed, since it could leave the listed hosts.
        async with self._client.stream("GET", address) as response:
            if response.status_code != 200:
                raise ApiError(400, f"cannot fetch an image: its host answered {response.status_code}", "messages")
            data = bytearray()
            async for piece in response.aiter_raw():
                data += piece
                if len(data) > self._limits.max_bytes:
                    raise ApiError(413, f"an image is over the limit of {self._limits.max_bytes} bytes", "messages")
            return bytes(data)
