"""uvicorn's HTTP protocol, with limits on what a client can hold before and after its request."""

import asyncio
import heapq
import logging
import math
import resource
import time
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from gateway.settings.schema import Limits

logger = logging.getLogger("gateway")

MOST_PIPELINED = 64
# Time for a client to read the error that ends its request.
GRACE_SECONDS = 4
# The rest of the process's files are for upstream servers, models and child processes.
SHARE_OF_FILES = 3 / 4


class Connection(HttpToolsProtocol):
    def __init__(self, *arguments: Any, limits: Limits, **named: Any) -> None:
        super().__init__(*arguments, **named)
        self._limits = limits
        self._header_bytes = 0
        self._is_in_message = False
        self._active_at = time.monotonic()
        self._headers_due = self._active_at + limits.header_seconds
        self._reading_due = self._headers_due

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 < files * SHARE_OF_FILES < len(self.connections):
            self._make_room()

    def data_received(self, data: bytes) -> None:
        self._expect_headers()
        # The parser holds an unfinished header, or trailer, of any length.
        self._header_bytes += len(data)
        super().data_received(data)
        if self._header_bytes > self._limits.header_bytes and not self.transport.is_closing():
            self.send_400_response("")
        elif len(self.pipeline) > MOST_PIPELINED:
            self.transport.abort()

    def on_message_begin(self) -> None:
        self._is_in_message = True
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._header_bytes = len(self.url) + sum([len(a) + len(b) for a, b in self.headers])
        if self._header_bytes > self._limits.header_bytes:
            raise OverflowError  # This stops the parser, and uvicorn then sends a 400.
        self._header_bytes, self._headers_due = 0, math.inf
        self._reading_due = time.monotonic() + self._limits.request_seconds + GRACE_SECONDS
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._header_bytes, self._active_at = 0, time.monotonic()
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._is_in_message = False
        super().on_message_complete()

    def on_response_complete(self) -> None:
        self._active_at = time.monotonic()
        super().on_response_complete()
        if self._is_in_message:  # Otherwise it may rest, until uvicorn's keep-alive timeout.
            self._expect_headers()

    def pause_writing(self) -> None:
        self._active_at = time.monotonic()
        super().pause_writing()

    def send_400_response(self, msg: str) -> None:
        if self._header_bytes > (limit := self._limits.header_bytes):
            msg = f"The headers are over this server's limits.header_bytes, which is {limit}."
        super().send_400_response(msg)

    def close_if_overdue(self, now: float) -> None:
        """`close` would wait for ever to send what the client does not read."""
        if self._is_unread:
            if now > self._reading_due:
                logger.warning(
                    "Closing a connection whose reply is unread at limits.request_seconds"
                )
                self.transport.abort()
        elif now > self._headers_due:
            self.transport.close()

    @property
    def _is_idle(self) -> bool:
        return self.cycle is None or self.cycle.response_complete

    @property
    def _is_unread(self) -> bool:
        has_ended = self._is_idle or self.transport.is_closing()
        return self.flow.write_paused or (has_ended and self.transport.get_write_buffer_size() > 0)

    def _expect_headers(self) -> None:
        if self._is_idle and self._headers_due == math.inf:
            self._headers_due = time.monotonic() + self._limits.header_seconds

    def _make_room(self) -> None:
        """Closes those that have waited longest for their clients, and enough to last a while."""
        others = (it for it in self.connections if isinstance(it, Connection) and it is not self)
        waiting = (
            each for each in others if each._is_idle or each._is_in_message or each._is_unread
        )
        oldest = heapq.nsmallest(len(self.connections) // 8, waiting, lambda it: it._active_at)
        for connection in oldest:
            self.connections.discard(connection)
            connection.transport.abort()
        if oldest:
            logger.warning("Closing %d idle connections, to stay within `ulimit -n`", len(oldest))
