"""Holds every route's body to its limit, which by default is `limits.body_bytes`."""

from typing import NamedTuple

from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from gateway.core import Core

BODY_LIMIT = "gateway.body_limit"
"""A route with another limit puts it in its scope, before it reads the body."""


class BodyLimit(NamedTuple):
    bytes: int
    name: str = "this server's limits.body_bytes"

    def refusal(self) -> HTTPException:
        """FastAPI would word any other kind of exception as a body that does not parse."""
        return HTTPException(413, f"The body is over {self.name}, which is {self.bytes}")


class LimitBodySize:
    def __init__(self, app: ASGIApp, gateway: Core) -> None:
        self._app = app
        self._gateway = gateway

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        scope[BODY_LIMIT] = BodyLimit(self._gateway.settings.limits.body_bytes)
        announced, received = int(dict(scope["headers"]).get(b"content-length", 0)), 0

        async def receive_within_limit() -> Message:
            nonlocal received
            limit: BodyLimit = scope[BODY_LIMIT]
            if announced > limit.bytes:
                raise limit.refusal()
            message = await receive()
            received += len(message.get("body", b""))
            if received > limit.bytes:
                raise limit.refusal()
            return message

        await self._app(scope, receive_within_limit, send)
