"""One generation on one model: through the hooks and the backend, to events."""

import time
from abc import abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import (
    AbstractAsyncContextManager,
    AsyncExitStack,
    aclosing,
    asynccontextmanager,
    suppress,
)
from dataclasses import dataclass, field, replace
from typing import Literal, NoReturn, TypeAlias

from gateway.backend import Generator
from gateway.context import current_request
from gateway.decoding.search import Decoding
from gateway.errors import GatewayError, RequestError, UnsupportedError
from gateway.events import Delta, Event, Usage
from gateway.generation import Chat, Generation, Texts
from gateway.models.defaults import Defaults
from gateway.models.lease import Lease
from gateway.models.model import Model
from gateway.models.pool import Pool
from gateway.plugins.attribution import attribute_errors, attributed_events
from gateway.plugins.manager import ask_one, plugin_label
from gateway.request.hooks import HookCaller
from gateway.request.limits import check_generation

Way: TypeAlias = Literal["native", "stepped"]


@dataclass(frozen=True)
class Reply:
    generation: Generation
    """With the model's defaults and the plugins' changes."""
    model: Model
    way: Way
    events: AsyncIterator[Event]

    @property
    def model_name(self) -> str:
        """What to tell the client: the adapter's, if there is one."""
        return self.generation.adapter or self.model.name


@dataclass
class Outcome:
    """How a generation ended. With no usage and no error, its reader left."""

    usage: Usage | None = None
    error: GatewayError | None = None
    seconds: float = 0.0
    """These two count the wait for the model."""
    first_token_seconds: float | None = None
    finish_reasons: list[str] = field(default_factory=list)


class Delegate(Generator):
    """Hands generations to another process of this gateway, where the plugins then act."""

    @abstractmethod
    def delegate(
        self, generation: Generation
    ) -> AbstractAsyncContextManager[tuple[Generation, Way, AsyncIterator[Event]]]: ...

    @abstractmethod
    async def prepare(self, generation: Generation) -> Generation: ...

    def generate(self, generation: Generation, decoding: Decoding) -> NoReturn:
        raise NotImplementedError

    def close(self) -> None:
        pass


class Attempt:
    def __init__(
        self, generation: Generation, hooks: HookCaller, pool: Pool, defaults: Defaults
    ) -> None:
        self._generation = generation
        self._hooks = hooks
        self._model = hooks.model
        self._pool = pool
        self._defaults = defaults
        self._outcome = Outcome()
        self._began = time.monotonic()

    @asynccontextmanager
    async def run(self, *, hold: bool = False, observed: bool = True) -> AsyncIterator[Reply]:
        """With `hold`, entering waits until the client would be sent something."""
        async with AsyncExitStack() as stack:
            if observed:
                stack.push_async_callback(self._report)
            # Once the events end, it is closed before any wait for the client.
            running = await stack.enter_async_context(AsyncExitStack())
            try:
                with (lease := await self._admit(running)):
                    reply = await self._start(running)
            except GatewayError as error:
                self._note_failure(error)
                raise
            current_request().log_fields["path"] = f"{self._model.backend}/{reply.way}"
            events = await stack.enter_async_context(
                aclosing(self._watch(reply.events, lease, running))
            )
            if hold:
                held = await _hold(events, whole=not self._generation.stream)
                events = await stack.enter_async_context(aclosing(_after(held, events)))
            yield replace(reply, events=events)

    @asynccontextmanager
    async def prepare(self) -> AsyncIterator[Generation]:
        """The generation as the model would be given it, with no part left to the backend."""
        async with AsyncExitStack() as stack:
            await self._admit(stack)
            self._model.require_tokenizer("model")
            generator = self._model.generator
            plugins = generator if isinstance(generator, Delegate) else self._hooks
            yield await plugins.prepare(self._generation)

    async def _admit(self, stack: AsyncExitStack) -> Lease:
        current_request().log_fields["model"] = self._model.name
        if adapter := self._generation.adapter:
            current_request().log_fields["adapter"] = adapter
        self._generation = self._defaults.apply(self._generation)
        check_generation(self._generation, self._hooks.limits)
        key = current_request().key
        stack.enter_context(
            self._model.admitting(self._generation.request_id, key.name if key else None)
        )
        using = self._pool.using(self._model, self._generation.request_id)
        lease = await stack.enter_async_context(using)
        self._generation = self._defaults.apply_publishers(self._generation)
        return lease

    async def _start(self, stack: AsyncExitStack) -> Reply:
        asked, hooks = self._generation, self._hooks
        generator, backend = self._model.generator, f"The backend '{self._model.backend}'"
        self._check_kind()
        if isinstance(generator, Delegate):
            self._generation, way, events = await stack.enter_async_context(
                generator.delegate(asked)
            )
            return Reply(self._generation, self._model, way, events)

        with attribute_errors(backend):
            claimed = await generator.claims(asked)
        here = not (generator.renders_chats and isinstance(asked.prompt, Chat))
        generation = await hooks.prepare(replace(asked, renders_here=here), claimed)
        decoding = await hooks.decoding(generation)
        has_native_part = claimed or not here
        if has_native_part and generator.tokenizer and (decoding.processors or decoding.search):
            # A request that is stepped has no native part, so every plugin must act.
            generation = await hooks.prepare(asked)
            decoding = await hooks.decoding(generation)
        self._generation = generation
        transforms = await hooks.ask("gateway_transform", generation)

        with attribute_errors(backend):
            stepped = generator.steps(generation, decoding)
            events = await stack.enter_async_context(generator.generate(generation, decoding))
        stages = [(plugin_label(plugin), transform) for plugin, transform in transforms]
        for name, transform in [(backend, None), *stages]:
            events = await stack.enter_async_context(
                aclosing(attributed_events(name, events, transform))
            )
        return Reply(generation, self._model, "stepped" if stepped else "native", events)

    def _check_kind(self) -> None:
        generator, prompt, name = self._model.generator, self._generation.prompt, self._model.name
        if not isinstance(prompt, Texts):
            route = "/v1/embeddings" if generator.embeds else "/v1/rerank"
            is_able, wanted = generator.generates, f"generates no text. Use {route}"
        elif prompt.query is None:
            is_able, wanted = generator.embeds, "has no embeddings. Ask an embedding model"
        else:
            is_able, wanted = generator.reranks, "does not rerank. Ask a cross-encoder"
        if not is_able:
            kind = "is a reranker" if generator.reranks else "generates text"
            kind = "is an embedding model" if generator.embeds else kind
            raise RequestError(f"The model '{name}' {kind}, and {wanted}.", param="model")
        for image in () if generator.sees_images else self._generation.images.values():
            raise image.refusal(f"the model '{name}' cannot see images on {self._model.backend}")

    async def _watch(
        self, events: AsyncIterator[Event], lease: Lease, running: AsyncExitStack
    ) -> AsyncGenerator[Event, None]:
        outcome = self._outcome
        try:
            while True:
                with lease:
                    if (event := await anext(events, None)) is None:
                        break
                if isinstance(event, Delta):
                    if outcome.first_token_seconds is None:
                        outcome.first_token_seconds = time.monotonic() - self._began
                    if event.finish_reason:
                        outcome.finish_reasons.append(event.finish_reason)
                elif isinstance(event, Usage):
                    outcome.usage, outcome.seconds = event, time.monotonic() - self._began
                yield event
        except GatewayError as error:
            self._note_failure(error)
            raise
        current_request().finished.append(running)

    def _note_failure(self, error: GatewayError) -> None:
        if isinstance(error, UnsupportedError):
            error._locate(self._model.name, self._model.backend)
        self._outcome.error = error

    async def _report(self) -> None:
        outcome = self._outcome
        if usage := outcome.usage:
            current_request().count(
                prompt_tokens=usage.prompt_tokens, completion_tokens=usage.completion_tokens
            )
            if usage.cached_tokens > 0:
                current_request().count(cached_tokens=usage.cached_tokens)
            if usage.draft_tokens:
                current_request().count(
                    draft_tokens=usage.draft_tokens,
                    accepted_draft_tokens=usage.accepted_draft_tokens,
                )
        else:
            outcome.seconds = time.monotonic() - self._began
        for observer in self._hooks.plugins.implementations("gateway_finished"):
            # The failure is in the log, and the reply is complete without this plugin.
            with suppress(GatewayError):
                await ask_one(
                    observer, generation=self._generation, model=self._model, outcome=outcome
                )


async def _hold(events: AsyncIterator[Event], *, whole: bool) -> list[Event]:
    held = []
    async for event in events:
        held.append(event)
        if isinstance(event, Delta) and not whole:
            break
    return held


async def _after(held: list[Event], rest: AsyncIterator[Event]) -> AsyncGenerator[Event, None]:
    for event in held:
        yield event
    async for event in rest:
        yield event
