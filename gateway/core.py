"""The gateway: its plugins, its models, and the one way in for a generation."""

from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager
from typing import Self

from gateway.attempt import Attempt, Reply
from gateway.backend import Backend
from gateway.errors import GatewayError, RequestError, StartupError
from gateway.fields import ROUTES, PluginFields
from gateway.generation import Generation
from gateway.models import Model, ModelPlan
from gateway.plugins import Plugins, starting
from gateway.settings.schema import Settings
from gateway.together import together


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
        configured = list(settings.models)
        added = self.plugins.gather("gateway_model_names", configured=configured)
        self.added_names = {name: plugin for plugin, names in added for name in names}
        """The model names that plugins answer to, each with its plugin."""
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
        """Runs the backends' and plugins' lifespans, on the event loop that will serve requests."""
        async with AsyncExitStack() as stack:
            await together(
                stack.enter_async_context(each.generator.serving()) for each in self.models
            )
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
        known = ", ".join([*(model.name for model in self.models), *self.added_names])
        raise RequestError(
            f"There is no model '{name}'. This server has: {known}.",
            param="model",
            code="model_not_found",
            status=404,
        )

    @asynccontextmanager
    async def generate(self, generation: Generation) -> AsyncIterator[Reply]:
        """Entering validates the request and starts it. Leaving cancels what is left of it."""
        models = await self._choose(generation)
        errors: list[GatewayError] = []
        async with AsyncExitStack() as stack:
            for model in models:
                attempt = self._attempt(generation, model)
                try:
                    reply = await stack.enter_async_context(attempt.run(hold=len(models) > 1))
                except GatewayError as error:
                    errors.append(error)
                else:
                    yield reply
                    return
        # A model that is busy or down might have served what the others refuse.
        raise max(errors, key=lambda error: (error.status in (429, 503), error.status >= 429))

    @asynccontextmanager
    async def prepare(self, generation: Generation) -> AsyncIterator[tuple[Generation, Model]]:
        """The first model that would be tried, and what the plugins would give it."""
        model, *_ = await self._choose(generation)
        model.require_tokenizer("model")
        yield await self._attempt(generation, model).prepare(), model

    async def _choose(self, generation: Generation) -> Sequence[Model]:
        chosen = await self.plugins.ask(
            "gateway_choose_model", generation=generation, models=self.models
        )
        return chosen[0][1] if chosen and chosen[0][1] else [self.find_model(generation.model)]

    def _attempt(self, generation: Generation, model: Model) -> Attempt:
        defaults, fields = self.plans[model.name].defaults, self.fields.get(generation.route)
        return Attempt(generation, model, self.plugins, defaults, fields)
