"""One model in a process of its own. The plugins act here, so no logits cross the network."""

import asyncio
import logging
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack
from dataclasses import dataclass, fields
from typing import Any, Self, TypeAlias

from gateway.core import Core
from gateway.errors import GatewayError
from gateway.events import Event
from gateway.generation import Generation
from gateway.plugins.attribution import to_gateway_error
from gateway.request.attempt import Way
from gateway.settings.schema import Settings
from gateway.text.tokenizer import Tokenizer

# A message costs the front over a millisecond, so a fast stream's tokens travel together.
SECONDS_BETWEEN_MESSAGES = 0.04


@dataclass(frozen=True)
class Failure:
    """An error as data. Ray would wrap an exception in a class and a message of its own."""

    message: str
    details: Mapping[str, Any]

    @classmethod
    def of(cls, error: GatewayError) -> Self:
        names = ("param", "code", "status", "retry_after")
        return cls(str(error), {name: getattr(error, name) for name in names})


@dataclass(frozen=True)
class Description:
    backend: str
    generator: Mapping[str, Any]
    tokenizer: Mapping[str, Any] | None
    """Its fields, but for `encode`."""


News: TypeAlias = Way | Event | Failure


class Replica:
    async def __init__(self, settings: Settings, name: str) -> None:  # type: ignore[misc]
        logging.getLogger("gateway").setLevel(logging.INFO)
        self._gateway = Core(settings)
        self._model = self._gateway.registry.find(name, None)
        self._serving = AsyncExitStack()
        await self._serving.enter_async_context(self._gateway.serving())
        await self._gateway.load(self._model)

    async def describe(self) -> Description:
        generator, tokenizer = self._model.generator, self._model.tokenizer
        names = [each.name for each in fields(Tokenizer) if each.name != "encode"]
        return Description(
            self._model.backend,
            {name: getattr(generator, name) for name in ("architecture", "generates", "embeds")},
            {name: getattr(tokenizer, name) for name in names} if tokenizer else None,
        )

    async def encode(self, text: str, control: bool) -> list[int]:
        encode = self._model.require_tokenizer(None).encode
        return await asyncio.to_thread(encode, text, control=control)

    async def run(self, generation: Generation) -> AsyncIterator[list[News]]:
        ready: list[News] = []
        changed = asyncio.Event()
        work = asyncio.create_task(self._generate(generation, ready, changed))
        work.add_done_callback(lambda _: changed.set())
        try:
            while ready or not work.done():
                await changed.wait()
                changed.clear()
                if news := ready[:]:
                    ready.clear()
                    yield news
                    if not isinstance(news[-1], str):
                        await asyncio.wait([work], timeout=SECONDS_BETWEEN_MESSAGES)
        finally:
            work.cancel()

    async def check_health(self) -> None:
        if not await self._model.generator.healthy():
            raise RuntimeError("The engine does not answer.")

    async def __del__(self) -> None:
        await self._serving.aclose()

    async def _generate(
        self, generation: Generation, ready: list[News], changed: asyncio.Event
    ) -> None:
        try:
            async with self._gateway.attempt(generation, self._model).run(observed=False) as reply:
                ready.append(reply.way)
                # A whole reply goes at the end, so another replica can still take it over.
                if generation.stream:
                    changed.set()
                async for event in reply.events:
                    ready.append(event)
                    if generation.stream:
                        changed.set()
        except Exception as error:
            ready.append(Failure.of(to_gateway_error(error, "The replica")))
