"""One request and its response, as a dialect sees them. The core's dialects and plugins' alike."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from typing import Any, Generic, Literal
from urllib.parse import quote

from gateway.api.body import BodyReader
from gateway.api.openai.chat import ChatRequest
from gateway.api.writer import FRAMINGS, Writer
from gateway.core import Core
from gateway.generation import Generation
from gateway.models.model import Model
from gateway.request.attempt import Reply
from gateway.request.limits import require_within
from gateway.utils.concurrency import run_all
from gateway.utils.validation import ModelT


@dataclass(frozen=True)
class Exchange(Generic[ModelT]):
    body: ModelT
    fields: dict[str, Any]
    """The plugins' fields, for `Generation.fields`."""
    key: str | None
    """The name of the API key that the client gave. None if there are none."""
    arrived_at: float
    """By `time.monotonic`, before the body was read."""
    _gateway: Core
    _writer: Writer

    @asynccontextmanager
    async def generate(self, *generations: Generation) -> AsyncIterator[list[Reply]]:
        """Starts them all, or raises. Leaving cancels what is left of them."""
        async with AsyncExitStack() as stack:
            replies = await run_all(
                stack.enter_async_context(self._gateway.generate(each)) for each in generations
            )
            if len(replies) > 1:  # The model's defaults and the plugins may have raised them.
                asked = (reply.generation.sampling for reply in replies)
                choices = sum(sampling.best_of or sampling.n for sampling in asked)
                require_within(self._gateway.settings.limits, "batch_size", choices, "prompt")
            ways = ",".join(dict.fromkeys(f"{each.model.backend}/{each.way}" for each in replies))
            self._writer.headers.append((b"x-gateway-path", quote(ways, safe="/,").encode()))
            yield replies

    def prepare(
        self, generation: Generation
    ) -> AbstractAsyncContextManager[tuple[Generation, Model]]:
        """Yields it as its model would be given it, and that model. Nothing is generated."""
        return self._gateway.prepare(generation)

    def read_chat(self, body: dict[str, Any]) -> Generation:
        """What a body for /v1/chat/completions asks for. A dialect can translate into one."""
        settings, declared = self._gateway.settings, self._gateway.fields["chat"]
        ignore = settings.server.unknown_fields == "ignore"
        reader = BodyReader(ChatRequest, declared, settings.limits, ignore_unknown=ignore)
        request, fields = reader.validate(body)
        [generation] = request.generations(fields)
        return generation

    async def send(self, data: object) -> None:
        """The whole response, as JSON."""
        await self._writer.json(data)

    @asynccontextmanager
    async def stream(
        self, framing: Literal["sse", "typed", "nul"] = "sse"
    ) -> AsyncIterator[Callable[[object], Awaitable[None]]]:
        """Yields a function that sends JSON as a server-sent event, or with a NUL byte after it.

        "sse" ends with `[DONE]`. "typed" does not, and names each event by its key `type`.
        """
        seconds = self._gateway.settings.server.keep_alive_seconds
        async with self._writer.stream(FRAMINGS[framing], seconds):
            yield self._writer.frame


@dataclass(frozen=True)
class Endpoint(Generic[ModelT]):
    """A POST route. The core reads its body, shapes its errors, and cancels it on a disconnect."""

    path: str
    body: type[ModelT]
    respond: Callable[[Exchange[ModelT]], Awaitable[None]]
    dialect: str | None = None
    """Whose plugins' fields it also takes: "chat" or "completions"."""
