"""Stops reading a body that is over the limit, on every route."""

from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from gateway.api.parsing import FIELD
from gateway.settings.schema import Limits

KEY = f'"{FIELD}"'.encode()


class LimitBodySize:
    def __init__(self, app: ASGIApp, limits: Limits) -> None:
        self._app = app
        self._limits = limits

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        usual, with_rows = self._limits.body_bytes, self._limits.prompt_embeds_bytes
        announced = int(dict(scope["headers"]).get(b"content-length", 0))
        size, tail, has_rows = 0, b"", False

        async def counted() -> Message:
            nonlocal size, tail, has_rows
            if announced <= max(usual, with_rows):
                message = await receive()
                block = message.get("body", b"")
                has_rows = has_rows or KEY in tail + block
                size, tail = size + len(block), (tail + block[-len(KEY) :])[-len(KEY) :]
                if size <= (with_rows if has_rows else usual):
                    return message
            # FastAPI would word any other kind of exception as a body that does not parse.
            raise HTTPException(
                413,
                f"The body is over this server's limits.body_bytes, which is {usual} (with "
                f"{FIELD}, limits.prompt_embeds_bytes, which is {with_rows})",
            )

        await self._app(scope, counted, send)
