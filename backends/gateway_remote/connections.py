"""A pool of connections to one server."""

from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from urllib.request import getproxies, proxy_bypass

import httpx

MOST_IDLE = 64
# Under the 5 seconds after which uvicorn and llama-server close an idle connection.
LIMITS = httpx.Limits(max_connections=1, keepalive_expiry=4)


class Connections:
    """Each has a transport to itself: httpx's own pool scans every connection for every request."""

    def __init__(self, url: httpx.URL) -> None:
        # Reading the certificates is slow, and plain HTTP has no use for them.
        self._tls = httpx.create_ssl_context(verify=url.scheme == "https")
        direct = url.host in ("localhost", "127.0.0.1", "::1") or proxy_bypass(url.host)
        self._proxy = None if direct else getproxies().get(url.scheme)
        self._idle: deque[httpx.AsyncHTTPTransport] = deque()

    @asynccontextmanager
    async def send(self, request: httpx.Request) -> AsyncIterator[httpx.Response]:
        """Leaving before the body ends closes the connection, which cancels the work upstream."""
        transport = self._idle.pop() if self._idle else self._open()
        try:
            response = await transport.handle_async_request(request)
            try:
                yield response
            finally:
                await response.aclose()
        except BaseException:
            await transport.aclose()
            raise
        self._idle.append(transport)
        if len(self._idle) > MOST_IDLE:
            await self._idle.popleft().aclose()

    async def close(self) -> None:
        while self._idle:
            await self._idle.pop().aclose()

    def _open(self) -> httpx.AsyncHTTPTransport:
        return httpx.AsyncHTTPTransport(verify=self._tls, limits=LIMITS, proxy=self._proxy)
