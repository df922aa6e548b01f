"""HTTP to one server: its key, timeouts and retries, and its failures as errors with no secrets."""

import asyncio
import logging
import math
import os
import random
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from email.utils import parsedate_to_datetime
from itertools import count
from typing import Any

import httpx
from pydantic_core import from_json, to_json

from gateway import GatewayError, RequestError, SettingError
from gateway_remote.connections import Connections
from gateway_remote.options import Options
from gateway_remote.reading import read_whole, server_sent

logger = logging.getLogger("gateway.remote")

FIRST_BACKOFF_SECONDS = 0.25
LONGEST_WAIT_SECONDS = 10
ERROR_BYTES = 2**22  # Some servers quote the whole request.
STALLS = (httpx.ReadTimeout, httpx.WriteTimeout)
CLIENTS_FAULT = (400, 413, 422, 501)
INPUT_TOO_LONG = "too large to process"  # llama-server says so with a 500.
WORTH_RETRYING = (408, 429, 500, 502, 503, 504)


class TransientError(GatewayError):
    """One that may be gone a moment later."""


class MissingRouteError(GatewayError):
    """The server answered 404."""


class Upstream:
    def __init__(self, source: str, options: Options) -> None:
        self._base = base = _parse_url(source)
        self.name = f"{base.scheme}://{base.netloc.decode()}{base.path}"
        """For the log. Clients are not told it."""
        key = options.api_key.get_secret_value() if options.api_key else None
        if not key and (base.scheme, base.host) == ("https", "api.openai.com"):
            key = os.environ.get("OPENAI_API_KEY", "").strip()
        self._headers = {"content-type": "application/json", "user-agent": "pluggable-gateway"}
        self._headers |= {"authorization": f"Bearer {key}"} if key else {}
        as_sent = (pair.partition("=")[2] for pair in base.query.decode().split("&"))
        long_values = (value for value in (*as_sent, *base.params.values()) if len(value) > 7)
        self._secrets = [*filter(None, [key, base.netloc.decode()]), *long_values]
        self._options = options
        self._urls: dict[str, httpx.URL] = {}
        self.connections = Connections(base)

    @asynccontextmanager
    async def call(self, path: str, body: object = None) -> AsyncIterator[httpx.Response]:
        """A response of 200, with its body unread. Once one has begun, nothing is retried.

        Without a body it is a GET, which is tried once and must be quick.
        """
        request = self._request(path, body)
        for tries in count():
            async with AsyncExitStack() as stack:
                try:
                    response = await stack.enter_async_context(self._open(request))
                except TransientError as error:
                    backoff = FIRST_BACKOFF_SECONDS * 2**tries * random.uniform(0.5, 1)
                    wait = max(error.retry_after or 0, min(backoff, LONGEST_WAIT_SECONDS))
                    if not body or tries == self._options.retries or wait > LONGEST_WAIT_SECONDS:
                        raise
                else:
                    yield response
                    return
            await asyncio.sleep(wait)

    async def answers(self) -> bool:
        """Whether it is up. It need not have a list of models."""
        try:
            async with self.connections.send(self._request("models", None)) as response:
                await self.read(response)
        except (httpx.HTTPError, GatewayError):
            return False
        return response.status_code < 500 and response.status_code not in (401, 403)

    async def read(self, response: httpx.Response) -> bytearray:
        limit = self._options.reply_bytes
        try:
            return await read_whole(response.aiter_bytes(), limit)
        except OverflowError:
            raise self.failure("sent a reply of over `options.reply_bytes`", limit) from None

    async def events(self, content: AsyncIterator[bytes]) -> AsyncIterator[bytearray]:
        limit = self._options.event_bytes
        try:
            async for data in server_sent(content, limit):
                yield data
        except OverflowError:
            raise self.failure("sent an event of over `options.event_bytes`", limit) from None

    def failure(self, problem: str, detail: object, status: int = 502) -> GatewayError:
        return GatewayError(self._report(problem, detail), code="upstream_error", status=status)

    def interruption(self, error: httpx.HTTPError) -> GatewayError:
        if isinstance(error, STALLS):
            return self.failure("stalled", repr(error), 504)
        return self.failure("broke off its reply", repr(error))

    def refusal(self, body: Any) -> RequestError:
        """The server's own words. Some nest them under `error`, and some do not."""
        error = body.get("error", body) if isinstance(body, dict) else body
        fields = error if isinstance(error, dict) else {"message": error}
        message = self._scrubbed(fields.get("message") or fields.get("detail") or "no reason given")
        param, code = (fields.get(key) for key in ("param", "code"))
        return RequestError(
            f"The upstream server refused the request: {message}",
            param=self._scrubbed(param) if isinstance(param, str) else None,
            code=self._scrubbed(code) if isinstance(code, str) else None,
        )

    def _request(self, path: str, body: object) -> httpx.Request:
        if path not in self._urls:
            self._urls[path] = self._base.copy_with(path=f"{self._base.path.rstrip('/')}/{path}")
        connect = self._options.connect_seconds
        patience = self._options.read_seconds if body else connect
        return httpx.Request(
            "POST" if body else "GET",
            self._urls[path],
            headers=self._headers,
            content=to_json(body) if body else None,
            extensions={"timeout": {"connect": connect, "read": patience, "write": patience}},
        )

    @asynccontextmanager
    async def _open(self, request: httpx.Request) -> AsyncIterator[httpx.Response]:
        begun = False
        try:
            async with self.connections.send(request) as response:
                if response.status_code != 200:
                    raise await self._error_for(response)
                begun = True
                yield response
        except httpx.HTTPError as error:
            # A server that has stalled may still be working, and a retry would add to its load.
            if begun or isinstance(error, STALLS):
                raise self.interruption(error) from None
            message = self._report("cannot be reached", repr(error))
            raise TransientError(message, code="upstream_unreachable", status=502) from None

    async def _error_for(self, response: httpx.Response) -> GatewayError:
        status = response.status_code
        try:
            content = await read_whole(response.aiter_bytes(), ERROR_BYTES)
        except OverflowError:
            return self.failure(f"answered {status} at great length", f"over {ERROR_BYTES} bytes")
        body = content.decode(errors="replace")
        if status in CLIENTS_FAULT or INPUT_TOO_LONG in body:
            with suppress(ValueError):
                return self.refusal(from_json(content))
            return self.refusal(body)
        if status in (401, 403):
            return self.failure("refused this gateway's key", status)  # Its reply may quote it.
        if status == 404:
            message = self._report("answered 404", body)
            return MissingRouteError(message, code="upstream_error", status=502)
        if status not in WORTH_RETRYING:
            return self.failure(f"answered {status}", body)
        return TransientError(
            self._report("is at its rate limit" if status == 429 else f"answered {status}", body),
            code="upstream_error",
            status=status if status in (429, 503) else 502,
            retry_after=_seconds(response.headers.get("retry-after")),
        )

    def _report(self, problem: str, detail: object) -> str:
        logger.warning("%s %s: %r", self.name, problem, self._scrubbed(detail))
        return f"The upstream server {problem}."

    def _scrubbed(self, detail: object) -> str:
        text = str(detail)
        for secret in self._secrets:
            text = text.replace(secret, "***")
        return text[:1000]


def _parse_url(source: str) -> httpx.URL:
    try:
        url = httpx.URL(source)
    except httpx.InvalidURL:
        url = httpx.URL()
    if url.scheme not in ("http", "https") or not url.host or (url.port or 0) > 65535:
        raise SettingError(("source",), "should be a base URL, such as http://host:8000/v1.")
    if url.userinfo:
        raise SettingError(("source",), "cannot hold a password. Use `options.api_key`.")
    return url


def _seconds(retry_after: str | None) -> float | None:
    """The header holds a number or a date."""
    with suppress(TypeError, ValueError):
        if math.isfinite(seconds := float(retry_after or "")):
            return max(seconds, 0)
    with suppress(TypeError, ValueError, OverflowError):
        return max(parsedate_to_datetime(retry_after or "").timestamp() - time.time(), 0)
    return None
