"""A line of a batch, and how it is answered. For `gateway batch` and the server's batches."""

import asyncio
import codecs
import random
import time
import zlib
from collections.abc import Iterator
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass, field
from typing import IO, Any, Literal, Self, TypeAlias

from pydantic import BaseModel
from pydantic_core import from_json, to_json

from gateway.errors import RequestError
from gateway.server import Gateway
from gateway.utils.validation import validate_request

Json: TypeAlias = dict[str, Any]

FIRST_WAIT_SECONDS, LONGEST_WAIT_SECONDS = 0.25, 30
OUTAGES = (502, 503, 504)
# In the order in which they reach a prompt, whichever API has them.
PROMPT_FIELDS = ("model", "system", "instructions", "tools", "messages", "prompt", "input")
SHORTEST_PREFIX = 32


class BatchRequest(BaseModel, strict=True, extra="forbid"):
    custom_id: str
    method: Literal["POST"] = "POST"
    url: str
    body: Json

    @staticmethod
    def lines_of(file: IO[bytes], longest: int) -> Iterator[tuple[int, bytes]]:
        """Those that are not blank, with their numbers."""
        for number, raw in enumerate(iter(lambda: file.readline(longest), b""), 1):
            if number == 1 and raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
                raise RequestError("is UTF-16. Save it as UTF-8.")
            if len(raw) == longest:
                raise RequestError(f"has over {longest} bytes in line {number}.")
            if text := raw.removeprefix(codecs.BOM_UTF8).strip():
                yield number, text

    @classmethod
    def read(cls, text: bytes) -> Self:
        try:
            data = from_json(text, allow_inf_nan=False)
        except ValueError as error:
            raise RequestError(f"it is not JSON in UTF-8: {error}.") from None
        request = validate_request(cls, data)
        if request.body.get("stream"):
            raise RequestError("body.stream: a batch has only whole replies.")
        return request

    def require_route(self, gateway: Gateway) -> None:
        if self.url not in gateway.batch_routes:
            raise RequestError(f"url: should be one of {', '.join(gateway.batch_routes)}.")

    def prefix_key(self) -> bytes:
        """Sorting by it brings together the requests whose prompts begin alike."""
        text = to_json([self.body.get(name) for name in PROMPT_FIELDS])
        lengths = (SHORTEST_PREFIX << n for n in range((len(text) // SHORTEST_PREFIX).bit_length()))
        return b"".join(zlib.crc32(text[:length]).to_bytes(4) for length in lengths)


@dataclass
class BatchClient:
    """Sends lines to the server's own routes, and sends again those that it is too busy for."""

    gateway: Gateway
    busy_seconds: float
    """A 429 counts once the server has answered no line for this long."""
    outage_seconds: float = 0
    """A 502, 503 or 504 counts once its line has had them for this long."""
    is_flex: bool = False
    turns: AbstractAsyncContextManager[object] = field(default_factory=nullcontext)
    """Held while a line runs, and not while it waits to be sent again."""
    _answered_at: float = field(default_factory=time.monotonic)

    async def answer(self, request: BatchRequest) -> Json:
        """The `response` and the `error` of its line in the output."""
        wait, failed_at = FIRST_WAIT_SECONDS, None
        while True:
            async with self.turns:
                result = await self._send(request)
            status, now = result["response"]["status_code"], time.monotonic()
            if status == 429:
                is_final, failed_at = now - self._answered_at > self.busy_seconds, None
            elif status in OUTAGES:
                failed_at = failed_at or now
                is_stopping = self.gateway.state == "draining"
                is_final = now - failed_at >= self.outage_seconds and not is_stopping
            else:
                is_final, self._answered_at = True, now
            if is_final:
                return result
            await asyncio.sleep(random.uniform(wait / 2, wait))
            wait = min(2 * wait, LONGEST_WAIT_SECONDS)

    async def _send(self, request: BatchRequest) -> Json:
        body = {**request.body, **self.gateway.batch_routes.get(request.url, {})}
        try:
            reply = await self.gateway.post(request.url, body, is_flex=self.is_flex)
        finally:
            # A route answers its own cancellation with a 503, which must not count as a result.
            if (task := asyncio.current_task()) and task.cancelling():
                raise asyncio.CancelledError
        id, body = reply.headers["x-request-id"], from_json(reply.content)
        return {
            "response": {"status_code": reply.status_code, "request_id": id, "body": body},
            "error": None if reply.is_success else _error_in(body),
        }


def _error_in(body: Json) -> Json:
    """Each dialect has its own shape."""
    match body.get("error", body):
        case {"message": message, **rest}:
            return {"code": rest.get("code"), "message": message}
        case other:
            return {"code": None, "message": str(other)}
