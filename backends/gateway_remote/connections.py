"""A pool of connections to one server."""

import logging
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from contextvars import ContextVar

import httpx

MOST_IDLE = 64
# Under the 5 seconds after which uvicorn and llama-server close an idle connection.
LIMITS = httpx.Limits(max_connections=1, keepalive_expiry=4)

# httpx logs each URL, whose query may hold a key. Its other users keep their lines.
_is_ours = ContextVar("is_ours", default=False)
logging.getLogger("httpx").addFilter(lambda _: not _is_ours.get())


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
            response = await _send_unlogged(client, request)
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


async def _send_unlogged(client: httpx.AsyncClient, request: httpx.Request) -> httpx.Response:
    entered = _is_ours.set(True)
    try:
        return await client.send(request, stream=True)
    finally:
        _is_ours.reset(entered)
