"""Settles which route a request is for, so that the guards after it can refuse in its dialect."""

from fastapi import FastAPI
from starlette.routing import Match
from starlette.types import ASGIApp, Receive, Scope, Send

from gateway.context import current_request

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
            own = (
                body for route, body in self._error_bodies if route.matches(scope)[0] is Match.FULL
            )
            current_request().error_body = next(own, None)
        await self._app(scope, receive, send)

    def _has_route(self, scope: Scope, path: str) -> bool:
        scope = {**scope, "path": path}
        return any(route.matches(scope)[0] is not Match.NONE for route in self._routes)
