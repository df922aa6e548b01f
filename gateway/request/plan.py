"""Decides how a model serves a generation: natively, stepped, in another process, or not at all."""

from abc import abstractmethod
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, aclosing, asynccontextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple, NoReturn, Protocol

from gateway.backend import Generator
from gateway.decoding.search import Decoding
from gateway.errors import RequestError
from gateway.events import Event
from gateway.generation import Chat, Generation, Texts
from gateway.model import Model
from gateway.plugins.attribution import attribute_errors, attributed_events
from gateway.plugins.manager import plugin_label
from gateway.request.hooks import HookCaller
from gateway.request.images import without_results_images
from gateway.server import Way


class Running(NamedTuple):
    generation: Generation
    way: Way
    events: AsyncIterator[Event]


class Executor(Protocol):
    """Where a model's plugins act."""

    async def prepare(self, generation: Generation) -> Generation: ...

    def start(self, generation: Generation) -> AbstractAsyncContextManager[Running]: ...


class Delegate(Generator):
    """A model in another process of this gateway. It is the executor of its own requests."""

    @abstractmethod
    async def prepare(self, generation: Generation) -> Generation: ...

    @abstractmethod
    def start(self, generation: Generation) -> AbstractAsyncContextManager[Running]: ...

    def generate(self, generation: Generation, decoding: Decoding) -> NoReturn:
        raise NotImplementedError

    def close(self) -> None:
        pass


def executor_for(hooks: HookCaller) -> Executor:
    generator = hooks.model.generator
    return generator if isinstance(generator, Delegate) else LocalExecutor(hooks)


@dataclass(frozen=True)
class LocalExecutor:
    hooks: HookCaller

    async def prepare(self, generation: Generation) -> Generation:
        return await self.hooks.prepare(generation)

    @asynccontextmanager
    async def start(self, generation: Generation) -> AsyncIterator[Running]:
        model = self.hooks.model
        backend = f"The backend '{model.backend}'"
        if not model.generator.sees_images:
            generation = without_results_images(generation)
        _check_kind(generation, model)
        async with AsyncExitStack() as stack:
            generation, decoding, way = await self._plan(generation, backend, stack)
            transforms = await self.hooks.ask("gateway_transform", generation)
            with attribute_errors(backend):
                started = model.generator.generate(generation, decoding)
                events = await stack.enter_async_context(started)
            stages = [(plugin_label(plugin), transform) for plugin, transform in transforms]
            for name, transform in [(backend, None), *stages]:
                staged = aclosing(attributed_events(name, events, transform))
                events = await stack.enter_async_context(staged)
            yield Running(generation, way, events)

    async def _plan(
        self, asked: Generation, backend: str, stack: AsyncExitStack
    ) -> tuple[Generation, Decoding, Way]:
        """The backend does what it can by itself, unless the plugins must choose the tokens."""
        hooks, generator = self.hooks, self.hooks.model.generator
        with attribute_errors(backend):
            claimed = await generator.claims(asked)
        here = not (generator.renders_chats and isinstance(asked.prompt, Chat))
        generation = await hooks.prepare(replace(asked, renders_here=here), claimed)
        decoding = await hooks.decoding(generation, stack)
        has_native_part = claimed or not here
        if has_native_part and generator.tokenizer and (decoding.processors or decoding.search):
            # Only their answers could show that. Now those that stood down must act too.
            generation = await hooks.prepare(asked)
            decoding = await hooks.decoding(generation, stack)
        with attribute_errors(backend):
            is_stepped = generator.steps(generation, decoding)
        return generation, decoding, "stepped" if is_stepped else "native"


def _check_kind(generation: Generation, model: Model) -> None:
    generator, prompt, name = model.generator, generation.prompt, model.name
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
    for image in () if generator.sees_images else generation.images.values():
        raise image.refusal(f"the model '{name}' cannot see images on {model.backend}")
