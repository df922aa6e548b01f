"""Asks for one of `server.api_keys` on all but the public routes, and holds it to its limits."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from hashlib import sha256
from hmac import compare_digest

from starlette.types import ASGIApp, Receive, Scope, Send

from gateway.api.errors import refuse
from gateway.context import OWN_CONTEXT, Caller, RequestContext, current_request
from gateway.core import Core
from gateway.errors import RequestError
from gateway.settings.schema import ApiKey

MINUTE = 60


class Account:
    def __init__(self, key: ApiKey) -> None:
        self.key, self.caller = key, Caller.of(key)
        # Digests are all of one length, so comparing them shows nothing of a key's.
        self.digest = sha256(key.key.get_secret_value().encode()).digest()
        self._began: deque[float] = deque(maxlen=key.requests_per_minute or 0)
        self._open: list[RequestContext] = []

    def update(self, key: ApiKey) -> None:
        self.key, self.caller = key, Caller.of(key)
        self._began = deque(self._began, key.requests_per_minute or 0)

    def revoke(self) -> None:
        for context in self._open:
            context.end(
                RequestError("This key has been revoked.", code="invalid_api_key", status=401)
            )

    def check(self) -> None:
        key, began = self.key, self._began
        if key.concurrent_requests and len(self._open) >= key.concurrent_requests:
            raise _too_many("concurrent_requests", key.concurrent_requests, 1)
        if (
            len(began) == key.requests_per_minute
            and (wait := began[0] + MINUTE - time.monotonic()) > 0
        ):
            raise _too_many("requests_per_minute", len(began), wait)

    @contextmanager
    def charged(self) -> Iterator[None]:
        self._began.append(time.monotonic())
        self._open.append(context := current_request())
        try:
            yield
        finally:
            self._open.remove(context)


class RequireKey:
    def __init__(self, app: ASGIApp, gateway: Core, without_keys: ASGIApp) -> None:
        self._app, self._gateway, self._without_keys = app, gateway, without_keys
        self._public_paths = gateway.public_paths
        self._accounts = list(map(Account, gateway.settings.server.api_keys))
        gateway.after_reload.append(self._update)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get(OWN_CONTEXT):
            return await self._app(scope, receive, send)
        if not self._accounts:
            return await self._without_keys(scope, receive, send)
        is_reading = scope.get("method") in ("GET", "HEAD")
        if scope["type"] == "lifespan" or (is_reading and scope["path"] in self._public_paths):
            return await self._app(scope, receive, send)
        try:
            account = self._identify(scope)
            context = current_request()
            context.key, context.caller = account.key, account.caller
            account.check()
        except RequestError as error:
            return await refuse(error, scope, receive, send)
        with account.charged():
            await self._app(scope, receive, send)

    async def _update(self) -> None:
        """A key that stays keeps its counts. One that has gone loses its open requests."""
        earlier, self._accounts = {each.key.key: each for each in self._accounts}, []
        for key in self._gateway.settings.server.api_keys:
            self._accounts.append(account := earlier.pop(key.key, None) or Account(key))
            account.update(key)
        for account in earlier.values():
            account.revoke()

    def _identify(self, scope: Scope) -> Account:
        headers = dict(scope["headers"])
        scheme, _, bearer = headers.get(b"authorization", b"").partition(b" ")
        given = bearer if scheme.lower() == b"bearer" else b"", headers.get(b"x-api-key", b"")
        digests = [sha256(each.strip()).digest() for each in given]
        found = [it for each in digests for it in self._accounts if compare_digest(each, it.digest)]
        if not found:
            message = "A valid API key is needed, as 'Authorization: Bearer KEY' or 'x-api-key'."
            raise RequestError(message, code="invalid_api_key", status=401)
        return found[0]


def _too_many(name: str, limit: int, seconds: float) -> RequestError:
    message = f"This key is at its {name}, which is {limit}."
    return RequestError(message, code="rate_limit_exceeded", status=429, retry_after=seconds)
