"""`/v1/responses`. A request becomes a chat, so every feature works here."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext
from functools import partial
from typing import Any

from pydantic import BaseModel, Field

from gateway import ContextError, Endpoint, Exchange, Gateway, GatewayError, Generation, hookimpl
from gateway_responses.database import USUAL_AGE_SECONDS
from gateway_responses.history import whole_input
from gateway_responses.items import Json
from gateway_responses.request import REFUSED, ResponseRequest, as_generation
from gateway_responses.response import ResponseWriter
from gateway_responses.store import Store
from gateway_responses.stored_routes import stored_routes
from gateway_responses.tools import Toolbox


class Responses:
    class Settings(BaseModel):
        path: str | None = Field(None, min_length=1)
        max_age_seconds: float = Field(USUAL_AGE_SECONDS, gt=0)
        max_bytes: int = Field(2**28, ge=0, le=2**60)

    def __init__(self, settings: Settings) -> None:
        self._store = Store(settings.path, settings.max_age_seconds, settings.max_bytes)
        self._has_routes = False

    @hookimpl
    def gateway_endpoints(self) -> list[Endpoint[Any]]:
        self._has_routes = True
        return [
            Endpoint(
                "/v1/responses", ResponseRequest, self._respond, is_lenient=True, is_batchable=True
            ),
            Endpoint("/v1/responses/input_tokens", ResponseRequest, self._count, is_lenient=True),
            *stored_routes(self._store, lambda id: self._gateway.forget(id)),
        ]

    @hookimpl
    @asynccontextmanager
    async def gateway_lifespan(self, gateway: Gateway) -> AsyncIterator[None]:
        self._gateway = gateway
        # A model's own process has no routes, and may be on a machine that lacks the file.
        async with self._store.opened() if self._has_routes else nullcontext():
            yield

    async def _respond(self, exchange: Exchange[ResponseRequest]) -> None:
        body = exchange.body
        items, tools, generation = await self._translate(exchange)
        keep = partial(self._store.add, exchange.key_digest, items) if body.store else None
        async with AsyncExitStack() as stack:
            writer, send = ResponseWriter(body, tools, generation, keep), None
            streaming = exchange.stream("typed", writer.in_progress)
            try:
                [reply] = await stack.enter_async_context(exchange.generate(generation))
                send = await stack.enter_async_context(streaming) if body.stream else None
                async for event in writer.events(reply):
                    if send:
                        await send(event)
            except GatewayError as error:
                # As at OpenAI. Clients compact on this event, and give up on a status of 400.
                if body.stream and not send and isinstance(error, ContextError):
                    await (send := await stack.enter_async_context(streaming))(writer.created())
                if not send:
                    raise
                exchange.note_error(error)
                for event in writer.failure(error):
                    await send(event)
            if not send:
                await exchange.send(writer.response)

    async def _count(self, exchange: Exchange[ResponseRequest]) -> None:
        *_, generation = await self._translate(exchange)
        count = await exchange.count_tokens(generation)
        await exchange.send({"object": "response.input_tokens", "input_tokens": count})

    async def _translate(
        self, exchange: Exchange[ResponseRequest]
    ) -> tuple[list[Json], Toolbox, Generation]:
        body = exchange.body
        earlier, own = await whole_input(body, self._store, exchange.key_digest)
        tools, asked = await asyncio.to_thread(as_generation, body, earlier, own)
        exchange.omit(*tools.omitted)
        return [*earlier, *own], tools, exchange.with_fields(asked, refused=REFUSED)
