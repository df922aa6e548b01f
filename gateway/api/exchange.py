"""An exchange over HTTP."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import (
    AbstractAsyncContextManager,
    AsyncExitStack,
    asynccontextmanager,
)
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import quote

from gateway.api.body import BodyReader, Unknown
from gateway.api.openai.chat import ChatRequest
from gateway.api.openai.completions import CompletionRequest
from gateway.api.openai.fields import FEATURES, asks_for_nothing
from gateway.api.openai.request import GenerationRequest
from gateway.api.writer import FRAMINGS, Writer
from gateway.core import Core
from gateway.errors import RequestError
from gateway.exchange import Exchange, Framing, Send
from gateway.generation import Chat, Generation
from gateway.model import Model
from gateway.request.limits import require_within
from gateway.server import Reply
from gateway.utils.concurrency import run_all
from gateway.utils.validation import ModelT

MOST_COUNTED_TOKENS = 2**18


@dataclass(frozen=True)
class HttpExchange(Exchange[ModelT]):
    _gateway: Core
    _writer: Writer
    _unknown: Unknown

    @asynccontextmanager
    async def generate(self, *generations: Generation) -> AsyncIterator[list[Reply]]:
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
        return self._gateway.prepare(generation)

    async def count_tokens(self, generation: Generation) -> int:
        def count(chat: Chat, model: Model) -> int:
            limit = max(MOST_COUNTED_TOKENS, model.context_length or 0)
            if model.require_tokenizer("model").exceeds(model.render(chat), limit):
                message = f"messages: this route counts up to {limit} tokens."
                raise RequestError(message, param="messages", code="limit_exceeded")
            return len(model.encode(chat))

        async with self.prepare(generation) as (prepared, model):
            assert isinstance(prepared.prompt, Chat)
            return await asyncio.to_thread(count, prepared.prompt, model)

    def read_chat(self, body: dict[str, Any]) -> Generation:
        return self._read(ChatRequest, body)

    def read_translation(self, body: dict[str, Any]) -> Generation:
        further = dict(self.body.model_extra or {})
        for name in further.keys() & body.keys():
            if name in FEATURES and asks_for_nothing(name, further.pop(name)):
                continue
            raise RequestError(f"Unknown field '{name}'.", param=name, code="unknown_parameter")
        is_chat = body.get("prompt") is None
        return self._read(ChatRequest if is_chat else CompletionRequest, body | further)

    async def send(self, data: object) -> None:
        await self._writer.json(data)

    @asynccontextmanager
    async def stream(
        self, framing: Framing = "sse", keep_alive: Callable[[], object] | None = None
    ) -> AsyncIterator[Send]:
        seconds = self._gateway.settings.server.keep_alive_seconds
        async with self._writer.stream(FRAMINGS[framing], seconds, keep_alive):
            yield self._writer.frame

    def _read(self, kind: type[GenerationRequest], body: dict[str, Any]) -> Generation:
        settings, declared = self._gateway.settings, self._gateway.fields[kind.dialect]
        request, fields = BodyReader(kind, declared, self._unknown).validate(body, settings.limits)
        [generation] = request.generations(fields)
        return replace(generation, omits_hints=True) if self._unknown == "omit" else generation
