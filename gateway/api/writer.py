"""Writes a response's bytes: whole, or as a stream of JSON frames."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

from pydantic_core import to_json

from gateway.context import current_request

# The second keeps nginx from holding the stream back.
STREAM_HEADERS = [(b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]


@dataclass(frozen=True)
class Framing:
    content_type: bytes
    frame: bytes
    keep_alive: bytes = b""
    ending: bytes = b""
    names_events: bool = False


EVENTS = (b"text/event-stream; charset=utf-8", b"data: %b\n\n", b": keep-alive\n\n")
FRAMINGS = {
    "sse": Framing(*EVENTS, ending=b"data: [DONE]\n\n"),
    "data": Framing(*EVENTS),
    "typed": Framing(*EVENTS, names_events=True),
    # Ollama's client fails on an empty line. Spaces before a line's JSON do no harm.
    "ndjson": Framing(b"application/x-ndjson", b"%b\n", b" "),
    "nul": Framing(b"application/octet-stream", b"%b\0"),
}


class Writer:
    def __init__(self, send: Callable[[dict[str, Any]], Awaitable[None]]) -> None:
        self.started = False
        self.headers: list[tuple[bytes, bytes]] = []
        self._send = send
        self._finished = current_request().finished
        self._framing = FRAMINGS["sse"]
        self._written_at = time.monotonic()

    async def whole(self, data: Any, media_type: str | None) -> None:
        kind = (b"content-type", (media_type or "application/json").encode())
        if isinstance(data, AsyncIterator):
            await self.start(200, [kind])
            async for block in data:
                await self._write(block)
            return
        body = data if media_type else to_json(data)
        body = body.encode() if isinstance(body, str) else body
        await self.start(200, [kind, (b"content-length", b"%d" % len(body))])
        await self._write(body)

    @asynccontextmanager
    async def stream(
        self, framing: Framing, seconds: float, keep_alive: Callable[[], object] | None
    ) -> AsyncIterator[None]:
        self._framing = framing
        await self.start(200, [(b"content-type", framing.content_type), *STREAM_HEADERS])
        keeping_alive = asyncio.create_task(self._keep_alive(seconds, keep_alive))
        try:
            yield
        finally:
            keeping_alive.cancel()
        await self._write(framing.ending)

    async def frame(self, data: Any) -> None:
        frame = self._framing.frame % to_json(data)
        if self._framing.names_events:
            frame = f"event: {data.get('type', 'error')}\n".encode() + frame
        await self._write(frame)

    async def start(self, status: int, headers: list[tuple[bytes, bytes]]) -> None:
        self.started = True
        headers = headers + self.headers
        await self._send({"type": "http.response.start", "status": status, "headers": headers})

    async def end(self) -> None:
        await self._send({"type": "http.response.body", "body": b""})

    async def _write(self, body: bytes) -> None:
        self._written_at = time.monotonic()
        while self._finished:
            await self._finished.pop().aclose()
        await self._send({"type": "http.response.body", "body": body, "more_body": True})

    async def _keep_alive(self, seconds: float, make: Callable[[], object] | None) -> None:
        while self._framing.keep_alive:
            if (wait := self._written_at + seconds - time.monotonic()) > 0:
                await asyncio.sleep(wait)
            else:
                await (self.frame(make()) if make else self._write(self._framing.keep_alive))
