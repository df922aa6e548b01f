"""One generation on one model: through the hooks and the backend, to events."""

import logging
from collections.abc import AsyncGenerator, AsyncIterator, Set
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any, Literal

from pydantic import TypeAdapter

from gateway.blame import BlamedProcessor, BlamedSearch, blame, blamed_events
from gateway.constraints import field_of, steer
from gateway.decoding.search import Decoding
from gateway.defaults import Defaults
from gateway.errors import GatewayError, RequestError, UnsupportedError
from gateway.events import Delta, Event, Usage
from gateway.fields import PluginFields
from gateway.generation import Generation, Texts
from gateway.models import Model
from gateway.plugins import Plugins, ask_one, culprit

logger = logging.getLogger("gateway")

ANY: TypeAdapter[Any] = TypeAdapter(Any)


@dataclass(frozen=True)
class Reply:
    generation: Generation
    """With the model's defaults and the plugins' changes."""
    model: Model
    way: Literal["native", "stepped"]
    events: AsyncIterator[Event]


@dataclass
class Attempt:
    generation: Generation
    model: Model
    plugins: Plugins
    defaults: Defaults
    fields: PluginFields | None
    usage: Usage | None = None
    error: GatewayError | None = None

    @asynccontextmanager
    async def run(self, *, hold: bool) -> AsyncIterator[Reply]:
        """With `hold`, entering waits until the client would be sent something."""
        try:
            async with AsyncExitStack() as stack:
                try:
                    stack.enter_context(self.model.admitting(self.generation.request_id))
                    reply = await self._start(stack, hold)
                except GatewayError as error:
                    self.error = self._located(error)
                    raise
                yield reply
        finally:
            outcome = {"usage": self.usage, "error": self.error}
            for observer in self.plugins.implementations("gateway_finished"):
                # The failure is in the log, and the reply is complete without this plugin.
                with suppress(GatewayError):
                    await ask_one(observer, generation=self.generation, model=self.model, **outcome)

    async def _start(self, stack: AsyncExitStack, hold: bool) -> Reply:
        generator, backend = self.model.generator, f"The backend '{self.model.backend}'"
        asked = self.defaults.apply(self.generation)
        self._check_kind()
        with blame(backend):
            claimed = await generator.claims(asked)
        decoding = await self._consult_plugins(asked, claimed)
        if claimed and generator.tokenizer and (decoding.processors or decoding.search):
            # A request that is stepped has no native part, so every plugin must act.
            decoding = await self._consult_plugins(asked, frozenset())
        transforms = await self._ask("gateway_transform")

        with blame(backend):
            stepped = generator.steps(self.generation, decoding)
            events = await stack.enter_async_context(generator.generate(self.generation, decoding))
        for name, transform in [(backend, None), *transforms]:
            events = await stack.enter_async_context(
                aclosing(blamed_events(name, events, transform))
            )
        held = await _hold(events, whole=not self.generation.stream) if hold else []
        events = await stack.enter_async_context(aclosing(self._watch(held, events)))
        reply = Reply(self.generation, self.model, "stepped" if stepped else "native", events)
        names = self.generation.request_id, self.model.name, self.model.backend, reply.way
        logger.info("Request %s: %s on %s, %s", *names)
        return reply

    async def prepare(self) -> Generation:
        """The generation as the model would be given it, with no part left to the backend."""
        await self._prepare(self.defaults.apply(self.generation), frozenset())
        return self.generation

    def _check_kind(self) -> None:
        generator, embedding = self.model.generator, isinstance(self.generation.prompt, Texts)
        if embedding and not generator.embeds:
            problem = "generates text, and has no embeddings. Ask an embedding model"
        elif not embedding and not generator.generates:
            problem = "is an embedding model, and generates no text. Use /v1/embeddings"
        else:
            return
        raise RequestError(f"The model '{self.model.name}' {problem}.", param="model")

    async def _prepare(self, asked: Generation, claimed: Set[str]) -> None:
        """A plugin does not see the fields that the backend has claimed, and so stands down."""
        self.generation = asked
        if claimed:
            fields = {name: value for name, value in asked.fields.items() if name not in claimed}
            native = {name: value for name, value in asked.fields.items() if name in claimed}
            native = ANY.dump_python(native, mode="json", by_alias=True, exclude_unset=True)
            here = "messages" not in claimed
            self.generation = replace(asked, fields=fields, native=native, renders_here=here)
        for plugin in self.plugins.implementations("gateway_prepare"):
            changed = await ask_one(plugin, generation=self.generation, model=self.model)
            self.generation = changed or self.generation

    async def _consult_plugins(self, asked: Generation, claimed: Set[str]) -> Decoding:
        await self._prepare(asked, claimed)
        if isinstance(asked.prompt, Texts):
            return Decoding()
        processors = await self._ask("gateway_logits_processor")
        steering = await steer(self.generation, self.model, self.plugins)
        searches = await self._ask("gateway_search")
        if len(searches) > 1:
            first, second = (self._field_of(name) or name for name, _ in searches[:2])
            raise RequestError(
                f"{first} and {second} each replace the search. Ask for one of them.",
                param=self._field_of(searches[1][0]),
            )
        params = [self._field_of(name) for name, _ in processors]
        params += [field_of(each) for each in self.generation.outline.constraints]
        params += [self._field_of(name) for name, _ in searches]
        return Decoding(
            [*(BlamedProcessor(*answer) for answer in processors), *steering],
            BlamedSearch(*searches[0]) if searches else None,
            next(iter(params), None),
        )

    async def _ask(self, hook: str) -> list[tuple[str, Any]]:
        return await self.plugins.ask(hook, generation=self.generation, model=self.model)

    def _field_of(self, plugin: str) -> str | None:
        owners = self.fields.owners.items() if self.fields else ()
        own = (name for name, owner in owners if culprit(owner) == plugin)
        return next((name for name in own if name in self.generation.fields), None)

    def _located(self, error: GatewayError) -> GatewayError:
        if isinstance(error, UnsupportedError):
            error.locate(self.model.name, self.model.backend)
        return error

    async def _watch(
        self, held: list[Event], events: AsyncIterator[Event]
    ) -> AsyncGenerator[Event, None]:
        try:
            for event in held:
                yield self._noted(event)
            async for event in events:
                yield self._noted(event)
        except GatewayError as error:
            self.error = self._located(error)
            raise

    def _noted(self, event: Event) -> Event:
        if isinstance(event, Usage):
            self.usage = event
        return event


async def _hold(events: AsyncIterator[Event], *, whole: bool) -> list[Event]:
    held = []
    async for event in events:
        held.append(event)
        if isinstance(event, Delta) and not whole:
            break
    return held
