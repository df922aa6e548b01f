"""An exchange over HTTP."""

import asyncio
from collections.abc import AsyncIterator, Callable, Collection, Container, Mapping
from contextlib import (
    AbstractAsyncContextManager,
    AsyncExitStack,
    asynccontextmanager,
)
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import quote

from gateway.api.body import BodyReader, Unknown
from gateway.api.openai.chat import ChatOptions, ChatRequest
from gateway.api.openai.completions import CompletionRequest
from gateway.api.openai.request import GenerationRequest, Options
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
    _aliases: Mapping[str, str]
    _timeout: asyncio.Timeout

    @asynccontextmanager
    async def generate(self, *generations: Generation) -> AsyncIterator[list[Reply]]:
        async with AsyncExitStack() as stack:
            replies = await run_all(
                stack.enter_async_context(self._gateway.generate(self._named(each)))
                for each in generations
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
        return self._gateway.prepare(self._named(generation))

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

    def with_fields(
        self, generation: Generation, own: Mapping[str, Any] = {}, refused: Collection[str] = ()
    ) -> Generation:
        kind = ChatOptions if isinstance(generation.prompt, Chat) else Options
        reader = BodyReader(self._gateway, kind, generation.dialect, self._unknown)
        declared = self._gateway.fields[generation.dialect]
        names = {name: path for name, _, path in declared.from_features(generation)}
        taken = {*refused, *names, *declared.openai_only, *generation.sampling.model_fields_set}
        taken |= {alias for alias, name in reader.aliases.items() if name in taken}
        for name in declared.openai_only.intersection(generation.fields):
            raise RequestError(f"Unknown field '{name}'.", param=name, code="unknown_parameter")
        further = self._further(taken, {**names, **generation.params})
        return self._read(reader, {**further, **own}, generation)

    def read_chat(self, body: dict[str, Any]) -> Generation:
        return self._read(BodyReader(self._gateway, ChatRequest, "chat", self._unknown), body)

    def read_translation(self, body: dict[str, Any]) -> Generation:
        kind: type[GenerationRequest] = (
            ChatRequest if body.get("prompt") is None else CompletionRequest
        )
        reader = BodyReader(self._gateway, kind, kind.dialect, self._unknown)
        return self._read(reader, body | self._further(body, {}))

    def allow(self, seconds: float) -> None:
        if deadline := self._timeout.when():
            self._timeout.reschedule(deadline + seconds)

    async def send(self, data: object, media_type: str | None = None) -> None:
        await self._writer.whole(data, media_type)

    @asynccontextmanager
    async def stream(
        self, framing: Framing = "sse", keep_alive: Callable[[], object] | None = None
    ) -> AsyncIterator[Send]:
        seconds = self._gateway.settings.server.keep_alive_seconds
        async with self._writer.stream(FRAMINGS[framing], seconds, keep_alive):
            yield self._writer.frame

    def _further(self, taken: Container[str], names: Mapping[str, str]) -> dict[str, Any]:
        """The body's undeclared fields. One that is `taken` must ask for nothing."""
        given, known = self.body.model_extra or {}, self._gateway.plugins.known_fields
        for name, value in given.items():
            if name in taken and not (name in known and known[name].is_idle(value)):
                advice = f" Use '{names[name]}'." if names.get(name, name) != name else ""
                message = f"Unknown field '{name}'.{advice}"
                raise RequestError(message, param=name, code="unknown_parameter")
        return {name: value for name, value in given.items() if name not in taken}

    def _read(
        self, reader: BodyReader[Any], given: dict[str, Any], begun: Generation | None = None
    ) -> Generation:
        """Without a generation that a dialect has `begun`, what is given has the prompt too."""
        body, fields, aliases = reader.validate(given, begun.params if begun else {})
        if begun:
            generation: Generation = body.applied_to(
                replace(begun, fields={**begun.fields, **fields})
            )
        else:
            [generation] = body.generations(fields)
        params = {**generation.params, **aliases}
        return replace(generation, params=params, omits_hints=self._unknown == "omit")

    def _named(self, generation: Generation) -> Generation:
        if not self._aliases:
            return generation
        return replace(generation, params={**generation.params, **self._aliases})
