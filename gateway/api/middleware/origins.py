"""Keeps other sites' pages from driving a server that has no keys, through a visitor's browser."""

import re
from collections.abc import Set
from contextlib import suppress
from ipaddress import ip_address
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from gateway.api.errors import refuse
from gateway.context import current_request
from gateway.errors import RequestError
from gateway.settings.schema import ServerSettings

PROXY_HEADER = re.compile(r"(x-)?forwarded.*|via|x-original-.*|.*-(real|client|connecting)-ip")


class RequireOwnOrigin:
    def __init__(self, app: ASGIApp, settings: ServerSettings) -> None:
        self._app = app
        self._is_loopback = settings.is_loopback
        self._origins = settings.cors_origins
        self._own_hosts = {"localhost", settings.host.lower()}
        self._hosts = {*settings.allowed_hosts, *self._own_hosts}
        # Beyond loopback it has names that only its operator knows.
        self._checks_host = settings.is_loopback or bool(settings.allowed_hosts)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        if problem := self._problem(headers := Headers(scope=scope)):
            error = RequestError(problem, code="foreign_origin", status=403)
            return await refuse(error, scope, receive, send)
        current_request().is_admin = self._is_loopback and not self._is_proxied(scope, headers)
        await self._app(scope, receive, send)

    def _is_proxied(self, scope: Scope, headers: Headers) -> bool:
        """A local proxy makes anyone seem local. Plain nginx adds no header, but uses HTTP/1.0."""
        return (
            any(map(PROXY_HEADER.fullmatch, headers))
            or scope.get("http_version") == "1.0"
            or not _is_among(headers.get("host", "localhost"), self._own_hosts, any_address=False)
        )

    def _problem(self, headers: Headers) -> str | None:
        host, origin = headers.get("host", "localhost"), headers.get("origin")
        if self._checks_host and not _is_among(host, self._hosts, any_address=True):
            return (
                "The Host header names another site. Add it to server.allowed_hosts, or set keys."
            )
        if origin is None or origin.partition("://")[2] == host or {origin, "*"} & {*self._origins}:
            return None
        return "The Origin header names another site. Add it to server.cors_origins."


def _is_among(host: str, names: Set[str], *, any_address: bool) -> bool:
    """Any site can point its own name at 127.0.0.1, and none can own an address."""
    with suppress(ValueError):
        name = urlsplit(f"//{host}").hostname or ""
        is_named = name in names or name.endswith(".localhost")
        return is_named or ip_address(name).is_loopback or any_address
    return False
