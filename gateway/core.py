"""The one generation path, from a `Generation` through the hooks and a backend to events."""

from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import AsyncExitStack, ExitStack, aclosing, asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any, Self

from gateway.backend import Backend
from gateway.blame import BlamedProcessor, BlamedSearch, blame, blamed_events
from gateway.decoding.search import Decoding
from gateway.errors import GatewayError, RequestError, StartupError
from gateway.events import Event, Usage
from gateway.fields import ROUTES, PluginFields
from gateway.generation import Generation
from gateway.models import Model, ModelPlan
from gateway.plugins import Plugins, ask_one, starting
from gateway.settings.schema import Settings


@dataclass(frozen=True)
class Reply:
    generation: Generation
    """With the model's defaults and the plugins' changes."""
    model: Model
    events: AsyncIterator[Event]


class Gateway:
    """Checks its settings when made, and holds its models inside a `with` block."""

    def __init__(self, settings: Settings, plugins: Mapping[str, object] | None = None) -> None:
        """`plugins` are used beside the installed ones."""
        self.settings = settings
        self.plugins = Plugins(settings.plugins, plugins or {})
        self.fields = {route: PluginFields(self.plugins, route) for route in ROUTES}
        self.models: list[Model] = []
        backends: dict[str, Backend] = {}
        for plugin, backend in self.plugins.gather("gateway_backend"):
            if backends.setdefault(backend.name, backend) is not backend:
                raise StartupError(f"The plugin '{plugin}' adds a second backend '{backend.name}'.")
        self.plans = {
            name: ModelPlan(name, model, backends, self.fields)
            for name, model in settings.models.items()
        }
        self._loaded = ExitStack()

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            stack.callback(self.models.clear)
            for plan in self.plans.values():
                model = stack.enter_context(plan.load())
                for plugin, context in self.plugins.gather("gateway_model_lifespan", model=model):
                    with starting(plugin):
                        stack.enter_context(context)
                self.models.append(model)
            self._loaded = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._loaded.close()

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        """Runs the plugins' lifespans, on the event loop that will serve the requests."""
        async with AsyncExitStack() as stack:
            for plugin, context in self.plugins.gather("gateway_lifespan", gateway=self):
                with starting(plugin):
                    await stack.enter_async_context(context)
            yield

    def find_model(self, name: str) -> Model:
        for wanted in (name, "*"):
            for model in self.models:
                if wanted == model.name or wanted in model.settings.aliases:
                    return model
            if name == "default" and self.models:
                return self.models[0]
        known = ", ".join(model.name for model in self.models)
        raise RequestError(
            f"There is no model '{name}'. This server has: {known}.",
            param="model",
            code="model_not_found",
            status=404,
        )

    @asynccontextmanager
    async def generate(self, generation: Generation) -> AsyncIterator[Reply]:
        """Entering validates the request and starts it. Leaving cancels what is left of it."""
        model = await self._choose_model(generation)
        usages: list[Usage] = []
        error = None
        try:
            generation = await self._prepare(generation, model)
            async with AsyncExitStack() as stack:
                events = await self._start(generation, model, stack)
                events = await stack.enter_async_context(aclosing(_tap(events, usages)))
                yield Reply(generation, model, events)
        except GatewayError as raised:
            error = raised
            raise
        finally:
            usage = usages[0] if usages else None
            for observer in self.plugins.implementations("gateway_finished"):
                # The failure is in the log, and the reply is complete without this plugin.
                with suppress(GatewayError):
                    await ask_one(
                        observer, generation=generation, model=model, usage=usage, error=error
                    )

    async def _choose_model(self, generation: Generation) -> Model:
        chosen: list[tuple[str, Model]] = await self.plugins.ask(
            "gateway_choose_model", generation=generation, models=self.models
        )
        return chosen[0][1] if chosen else self.find_model(generation.model)

    async def _prepare(self, generation: Generation, model: Model) -> Generation:
        generation = self.plans[model.name].defaults.apply(generation)
        for plugin in self.plugins.implementations("gateway_prepare"):
            generation = await ask_one(plugin, generation=generation, model=model) or generation
        return generation

    async def _start(
        self, generation: Generation, model: Model, stack: AsyncExitStack
    ) -> AsyncIterator[Event]:
        async def ask(hook: str) -> list[tuple[str, Any]]:
            return await self.plugins.ask(hook, generation=generation, model=model)

        processors = [BlamedProcessor(*answer) for answer in await ask("gateway_logits_processor")]
        searches = [BlamedSearch(*answer) for answer in await ask("gateway_search")]
        transforms = await ask("gateway_transform")

        backend = f"The backend '{model.backend}'"
        with blame(backend):
            started = model.generator.generate(generation, Decoding(processors, *searches))
            events = await stack.enter_async_context(started)
        for culprit, transform in [(backend, None), *transforms]:
            blamed = aclosing(blamed_events(culprit, events, transform))
            events = await stack.enter_async_context(blamed)
        return events


async def _tap(events: AsyncIterator[Event], usages: list[Usage]) -> AsyncGenerator[Event, None]:
    async for event in events:
        if isinstance(event, Usage):
            usages.append(event)
        yield event
