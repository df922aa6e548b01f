"""Settles which route a request is for, so that the guards after it can refuse in its dialect."""

from collections.abc import Callable
from typing import Any

from fastapi import FastAPI
from starlette.routing import Match
from starlette.types import ASGIApp, Receive, Scope, Send

from gateway.context import current_request
from gateway.errors import GatewayError

PREFIX = "/v1"


class FindDialect:
    def __init__(self, app: ASGIApp, api: FastAPI) -> None:
        self._app = app
        self._routes = api.routes
        self._error_bodies = api.state.error_bodies

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            path = scope["path"]
            # A base URL may lack the prefix.
            if not path.startswith(f"{PREFIX}/") and not self._has_route(scope, path):
                scope["path"] = PREFIX + path if self._has_route(scope, PREFIX + path) else path
            current_request().error_body = self._error_body(scope)
        await self._app(scope, receive, send)

    def _error_body(self, scope: Scope) -> Callable[[GatewayError], dict[str, Any]] | None:
        """Its own route's, or else that of a route whose path it is beneath."""
        routes = self._error_bodies
        own = (body for route, body in routes if route.matches(scope)[0] is Match.FULL)
        above = (body for route, body in routes if scope["path"].startswith(f"{route.path}/"))
        return next(own, None) or next(above, None)

    def _has_route(self, scope: Scope, path: str) -> bool:
        scope = {**scope, "path": path}
        return any(route.matches(scope)[0] is not Match.NONE for route in self._routes)
