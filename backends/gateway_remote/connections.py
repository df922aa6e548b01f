"""A pool of connections to one server."""

from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import httpx

MOST_IDLE = 64
# Under the 5 seconds after which uvicorn and llama-server close an idle connection.
LIMITS = httpx.Limits(max_connections=1, keepalive_expiry=4)


class Connections:
    """Each has a client to itself: httpx's own pool scans every connection for every request."""

    def __init__(self, url: httpx.URL) -> None:
        # Reading the certificates is slow, and plain HTTP has no use for them.
        self._tls = httpx.create_ssl_context(verify=url.scheme == "https")
        self._idle = deque([self._open()])  # So that a bad proxy variable stops start-up.

    @asynccontextmanager
    async def send(self, request: httpx.Request) -> AsyncIterator[httpx.Response]:
        """Leaving before the body ends closes the connection, which cancels the work upstream."""
        client = self._idle.pop() if self._idle else self._open()
        try:
            response = await client.send(request, stream=True)
            try:
                yield response
            finally:
                await response.aclose()
        except BaseException:
            await client.aclose()
            raise
        self._idle.append(client)
        if len(self._idle) > MOST_IDLE:
            await self._idle.popleft().aclose()

    async def close(self) -> None:
        while self._idle:
            await self._idle.pop().aclose()

    def _open(self) -> httpx.AsyncClient:
        return httpx.AsyncClient(verify=self._tls, limits=LIMITS)
