"""Keeps other sites' pages from driving a server that has no keys, through a visitor's browser."""

from contextlib import suppress
from ipaddress import ip_address
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from gateway.api.errors import refuse
from gateway.context import current_request
from gateway.errors import RequestError
from gateway.settings.schema import ServerSettings


class RequireOwnOrigin:
    def __init__(self, app: ASGIApp, settings: ServerSettings) -> None:
        self._app = app
        self._is_loopback = settings.is_loopback
        self._origins = settings.cors_origins
        self._hosts = {*settings.allowed_hosts, "localhost", settings.host.lower()}
        # Beyond loopback it has names that only its operator knows.
        self._checks_host = settings.is_loopback or bool(settings.allowed_hosts)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "lifespan" and (problem := self._problem(Headers(scope=scope))):
            error = RequestError(problem, code="foreign_origin", status=403)
            return await refuse(error, scope, receive, send)
        current_request().is_admin = self._is_loopback
        await self._app(scope, receive, send)

    def _problem(self, headers: Headers) -> str | None:
        host, origin = headers.get("host", "localhost"), headers.get("origin")
        if self._checks_host and not self._is_ours(host):
            return (
                "The Host header names another site. Add it to server.allowed_hosts, or set keys."
            )
        if origin is None or origin.partition("://")[2] == host or {origin, "*"} & {*self._origins}:
            return None
        return "The Origin header names another site. Add it to server.cors_origins."

    def _is_ours(self, host: str) -> bool:
        """Any site can point its own name at 127.0.0.1, and none can own an address."""
        with suppress(ValueError):
            name = urlsplit(f"//{host}").hostname or ""
            return name in self._hosts or name.endswith(".localhost") or bool(ip_address(name))
        return False
