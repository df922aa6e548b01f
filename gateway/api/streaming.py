"""Writes a response's bytes, whole or as server-sent events, for as long as the client listens."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Any

from pydantic_core import to_json
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from gateway.api.errors import error_body
from gateway.blame import to_gateway_error
from gateway.errors import shutting_down

STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Or nginx holds the stream back.
]


class Writer:
    def __init__(self, send: Send) -> None:
        self.started = False
        self.headers: list[tuple[bytes, bytes]] = []
        self._send = send
        self._written_at = time.monotonic()

    async def json(self, data: object) -> None:
        body = to_json(data)
        length = (b"content-length", b"%d" % len(body))
        await self.start(200, [(b"content-type", b"application/json"), length])
        await self._write(body)

    async def events(self, chunks: AsyncIterator[object], keep_alive_seconds: float) -> None:
        await self.start(200, STREAM_HEADERS)
        keeping_alive = asyncio.create_task(self._keep_alive(keep_alive_seconds))
        try:
            async for chunk in chunks:
                await self.event(chunk)
        finally:
            keeping_alive.cancel()
        await self._write(b"data: [DONE]\n\n")

    async def event(self, data: object) -> None:
        await self._write(b"data: %b\n\n" % to_json(data))

    async def start(self, status: int, headers: list[tuple[bytes, bytes]]) -> None:
        self.started = True
        headers = headers + self.headers
        await self._send({"type": "http.response.start", "status": status, "headers": headers})

    async def end(self) -> None:
        await self._send({"type": "http.response.body", "body": b""})

    async def _write(self, body: bytes) -> None:
        self._written_at = time.monotonic()
        await self._send({"type": "http.response.body", "body": body, "more_body": True})

    async def _keep_alive(self, seconds: float) -> None:
        while True:
            if (wait := self._written_at + seconds - time.monotonic()) > 0:
                await asyncio.sleep(wait)
            else:
                await self._write(b": keep-alive\n\n")


class WhileConnected(Response):
    """Runs `respond`, and cancels it if the client disconnects.

    What it raises before its first byte becomes an error reply, and afterwards a last event.
    """

    def __init__(self, respond: Callable[[Writer], Coroutine[Any, Any, None]]) -> None:
        super().__init__()
        self._respond = respond

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        writer = Writer(send)
        responding = asyncio.create_task(self._respond(writer))
        listening = asyncio.create_task(_cancel_on_disconnect(receive, responding))
        try:
            await responding
        except (Exception, asyncio.CancelledError) as raised:
            if not listening.done():
                # With the client still there, only a server that is stopping cancels a request.
                stopping = isinstance(raised, asyncio.CancelledError)
                error = shutting_down() if stopping else to_gateway_error(raised, "The server")
                if not writer.started:
                    raise error from None
                await writer.event(error_body(error))
            elif not writer.started:
                # Nobody will read it, but middleware insists on a response. 499 is nginx's code.
                await writer.start(499, [])
        finally:
            listening.cancel()
        await writer.end()


async def _cancel_on_disconnect(receive: Receive, task: asyncio.Task[None]) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    task.cancel()
