"""Holds every route's body to `limits.body_bytes`, not counting its `prompt_embeds`."""

import asyncio

from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from gateway.api.measuring import FIELD, size_beside_embeddings
from gateway.core import Core

TAKES_EMBEDDINGS = "gateway.takes_embeddings"
"""A route sets this to false in its scope, to have a large body refused without being read."""


class LimitBodySize:
    def __init__(self, app: ASGIApp, gateway: Core) -> None:
        self._app = app
        self._gateway = gateway

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        limits = self._gateway.settings.limits
        usual, body = limits.body_bytes, bytearray()
        announced = int(dict(scope["headers"]).get(b"content-length", 0))

        async def receive_within_limits() -> Message:
            """What lies beyond `body_bytes` is held back until the whole body has been measured."""
            with_embeddings = limits.prompt_embeds_bytes * scope.get(TAKES_EMBEDDINGS, True)
            passed_on = len(body)
            while max(announced, len(body)) <= max(usual, with_embeddings):
                message = await receive()
                body.extend(message.get("body", b""))
                if len(body) <= usual or message["type"] != "http.request":
                    if not message.get("more_body"):
                        body.clear()
                    return message
                if not message.get("more_body") and len(body) <= with_embeddings:
                    if await asyncio.to_thread(size_beside_embeddings, body) > usual:
                        break
                    rest = bytes(memoryview(body)[passed_on:])
                    body.clear()
                    return {**message, "body": rest}
            raise self._too_large()

        await self._app(scope, receive_within_limits, send)

    def _too_large(self) -> HTTPException:
        """FastAPI would word any other kind of exception as a body that does not parse."""
        limits = self._gateway.settings.limits
        return HTTPException(
            413,
            f"The body is over this server's limits.body_bytes, which is {limits.body_bytes} "
            f"(for valid JSON with {FIELD}, limits.prompt_embeds_bytes, which is "
            f"{limits.prompt_embeds_bytes})",
        )
