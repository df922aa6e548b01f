"""Settles which route a request is for, so that the guards after it can refuse in its dialect."""

from fastapi import FastAPI
from starlette.routing import Match, compile_path
from starlette.types import ASGIApp, Receive, Scope, Send

from gateway.context import current_request

PREFIX = "/v1"


class FindDialect:
    def __init__(self, app: ASGIApp, api: FastAPI) -> None:
        self._app = app
        self._routes = api.routes
        self._error_bodies = [
            (compile_path(each.path)[0], each.error_body)
            for each in api.state.endpoints
            if each.error_body
        ]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            path = scope["path"]
            # A base URL may lack the prefix.
            if not path.startswith(f"{PREFIX}/") and not self._has_route(scope, path):
                scope["path"] = PREFIX + path if self._has_route(scope, PREFIX + path) else path
            own = (body for pattern, body in self._error_bodies if pattern.match(scope["path"]))
            current_request().error_body = next(own, None)
        await self._app(scope, receive, send)

    def _has_route(self, scope: Scope, path: str) -> bool:
        scope = {**scope, "path": path}
        return any(route.matches(scope)[0] is not Match.NONE for route in self._routes)
