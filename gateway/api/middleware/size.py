"""Holds every route's body to `limits.body_bytes`, not counting its `prompt_embeds`."""

import asyncio

from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from gateway.api.parsing import FIELD, size_beside_embeddings
from gateway.settings.schema import Limits


class LimitBodySize:
    def __init__(self, app: ASGIApp, limits: Limits) -> None:
        self._app = app
        self._limits = limits

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        usual = self._limits.body_bytes
        largest = max(usual, self._limits.prompt_embeds_bytes)
        announced, body = int(dict(scope["headers"]).get(b"content-length", 0)), bytearray()

        async def receive_within_limits() -> Message:
            if announced > largest:
                raise self._too_large()
            message = await receive()
            body.extend(message.get("body", b""))
            if len(body) > largest:
                raise self._too_large()
            if message["type"] == "http.request" and not message.get("more_body"):
                size = len(body)
                if size > usual:
                    size = await asyncio.to_thread(size_beside_embeddings, body)
                body.clear()
                if size > usual:
                    raise self._too_large()
            return message

        await self._app(scope, receive_within_limits, send)

    def _too_large(self) -> HTTPException:
        """FastAPI would word any other kind of exception as a body that does not parse."""
        limits = self._limits
        return HTTPException(
            413,
            f"The body is over this server's limits.body_bytes, which is {limits.body_bytes} "
            f"(for valid JSON with {FIELD}, limits.prompt_embeds_bytes, which is "
            f"{limits.prompt_embeds_bytes})",
        )
