"""The gateway: its plugins, its models, and the one way in for a generation."""

import asyncio
import threading
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    AsyncExitStack,
    ExitStack,
    asynccontextmanager,
    contextmanager,
    suppress,
)
from dataclasses import replace
from typing import Literal, NoReturn, TypeAlias
from uuid import uuid4

from gateway.backend import Backend, Generator, Runner
from gateway.context import current_request
from gateway.errors import GatewayError, RequestError, StartupError, shutting_down
from gateway.generation import CacheIsolation, Generation
from gateway.models.budget import loading
from gateway.models.model import HostedModel, Model
from gateway.models.plan import ModelPlan
from gateway.models.pool import LoadError, Pool
from gateway.models.registry import ModelRegistry
from gateway.plugins.fields import PluginFields
from gateway.plugins.manager import DIALECTS, Plugins, starting
from gateway.prompt_cache.cache import PromptCache
from gateway.request.attempt import Attempt, Reply
from gateway.request.hooks import HookCaller
from gateway.request.images import with_image_data
from gateway.settings.schema import Settings

SECONDS_BETWEEN_TRIES = 30
Loader: TypeAlias = Callable[[], AbstractContextManager[tuple[str, Generator]]]


class Gateway(ABC):
    """A running server, as hooks see it."""

    models: Sequence[Model]
    public_paths: set[str]
    """Anyone may GET these. Every other route needs a key, if there are any."""

    @abstractmethod
    def generate(self, generation: Generation) -> AbstractAsyncContextManager[Reply]:
        """Entering validates the request and starts it. Leaving cancels what is left of it."""

    def open_runner(self, name: str) -> AbstractContextManager[Runner | None]:
        """Loads a configured model again, for a plugin to run by itself. Enter it on a thread.

        It gives None for a model that has no runner, such as a remote one.
        """
        raise NotImplementedError

    def model_names(self) -> list[str]:
        """Those that the current request may use, the routes' included."""
        raise NotImplementedError

    def find_model(self, name: str) -> Model | None:
        """None for a name that a plugin answers to. Refuses one that the request may not use."""
        raise NotImplementedError

    def allowed_models(self) -> Sequence[str] | None:
        """The `models` of the current request's API key. None if it may use all."""
        key = current_request().key
        return key.models if key else None

    def may_monitor(self) -> bool:
        """Whether the current request's API key has `metrics: true`."""
        key = current_request().key
        return bool(key and key.metrics)

    def require_admin(self) -> None:
        """Refuses the current request, unless it is an admin's."""
        if not current_request().is_admin:
            message = "This needs a key with `admin: true`."
            raise RequestError(message, code="admin_key_required", status=403)


class Core(Gateway):
    """Checks its settings when made, and can hold models while it is `serving`."""

    models: list[HostedModel]

    def __init__(self, settings: Settings, plugins: Mapping[str, object] | None = None) -> None:
        """`plugins` are used beside the installed ones."""
        self.settings = settings
        self.state: Literal["starting", "serving", "draining"] = "starting"
        self.public_paths = {"/health"}
        self.given_plugins = plugins or {}
        self.plugins = Plugins(settings.plugins, self.given_plugins)
        self.fields = {name: PluginFields(self.plugins, name) for name in DIALECTS}
        self.backends: dict[str, Backend] = {}
        for plugin, backend in self.plugins.gather("gateway_backend"):
            if self.backends.setdefault(backend.name, backend) is not backend:
                raise StartupError(f"The plugin '{plugin}' adds a second backend '{backend.name}'.")
        self._prompt_cache = PromptCache(settings.prompt_cache)
        self.plans = {
            name: ModelPlan(name, model, self.backends, self.fields, self._prompt_cache)
            for name, model in settings.models.items()
        }
        self.loaders: dict[str, Loader] = {name: plan.load for name, plan in self.plans.items()}
        self.models = [HostedModel(name, model) for name, model in settings.models.items()]
        self.registry = ModelRegistry(self.models, self.plugins, settings.server.api_keys)
        self._loading = threading.RLock()  # transformers changes global state while it loads.
        self._pool = Pool(self._open, settings.server.max_lazy_models)

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        """Runs the plugins' lifespans, on the event loop that will serve requests."""
        async with AsyncExitStack() as stack:
            for plugin, context in self.plugins.gather("gateway_lifespan", gateway=self):
                with starting(plugin):
                    await stack.enter_async_context(context)
            stack.push_async_callback(self._pool.close)
            yield

    async def start(self, only: HostedModel | None = None) -> None:
        """Loads the models that are not lazy. It fails only if no model is left to serve."""
        models = [only] if only else self.models
        loads = (self.load(model) for model in models if not model.settings.lazy)
        self._pool.is_quiet = len(models) == 1
        results = await asyncio.gather(*loads, return_exceptions=True)
        self._pool.is_quiet = False
        failures = [each.cause for each in results if isinstance(each, LoadError)]
        drafts = [model.settings.defaults.get("draft_model") for model in models]
        if len(failures) >= sum(not (it.settings.lazy and it.name in drafts) for it in models) > 0:
            raise failures[0]
        self.state = "serving"

    async def keep_trying(self) -> NoReturn:
        """A server that is not ready gets no request that would load a failed model again."""
        while True:
            await asyncio.sleep(SECONDS_BETWEEN_TRIES)
            for model in self.models:
                if model.state == "failed" and not model.settings.lazy:
                    with suppress(GatewayError):
                        await self.load(model)

    async def load(self, model: HostedModel) -> None:
        async with self._pool.using(model, uuid4().hex):
            pass

    async def unload(self, model: HostedModel) -> None:
        """Its requests have `drain_seconds` to end."""
        await self._pool.unload(model, self.settings.server.drain_seconds)

    @asynccontextmanager
    async def generate(self, generation: Generation) -> AsyncIterator[Reply]:
        server, context = self.settings.server, current_request()
        if server.log_prompts:
            prompt = getattr(generation.prompt, "messages", generation.prompt)
            context.log_fields.setdefault("prompts", []).append(str(prompt))
        scope = context.cache_scope(generation.cache_scope, shared=server.share_cache)
        adapter = self.registry.adapter(generation.model, context.key)
        scope = f"{scope}/{adapter}" if adapter else scope
        by_key = len(server.api_keys) > 1 and not server.share_cache
        isolation: CacheIsolation = "salt" if generation.cache_scope else "key" if by_key else None
        generation = replace(
            generation, cache_scope=scope, cache_isolation=isolation, adapter=adapter
        )
        models = await self._choose(generation)
        if generation.images:
            generation = await with_image_data(generation, self.settings)
        errors: list[GatewayError] = []
        async with AsyncExitStack() as stack:
            for model in self._in_turn(models, generation.request_id):
                attempt = self.attempt(generation, model)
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
        for image in generation.images.values():
            raise image.refusal("an image's tokens are counted only in a reply's usage")
        adapter = self.registry.adapter(generation.model, current_request().key)
        model, *_ = await self._choose(generation := replace(generation, adapter=adapter))
        async with self.attempt(generation, model).prepare() as prepared:
            yield prepared, model

    @contextmanager
    def open_runner(self, name: str) -> Iterator[Runner | None]:
        with ExitStack() as stack:
            with self._turn_to_load(name):
                _, loaded = stack.enter_context(self.plans[name].open())
            yield loaded if isinstance(loaded, Runner) else None

    def model_names(self) -> list[str]:
        return self.registry.names(current_request().key)

    def find_model(self, name: str) -> Model | None:
        if name in self.registry.added and name in self.model_names():
            return None
        return self.registry.find(name, current_request().key)

    def attempt(self, generation: Generation, model: HostedModel) -> Attempt:
        fields = self.fields.get(generation.dialect)
        hooks = HookCaller(model, self.plugins, fields, self.settings.limits)
        return Attempt(generation, hooks, self._pool, self.plans[model.name].defaults)

    async def _choose(self, generation: Generation) -> Sequence[HostedModel]:
        if self.state == "draining":
            raise shutting_down()
        return await self.registry.choose(generation, current_request().key)

    def _in_turn(self, models: Sequence[HostedModel], request_id: str) -> Iterator[HostedModel]:
        """A batch's prompts keep to the lazy model that one of them has."""
        left = list(models)
        while left:
            left.remove(model := min(left, key=lambda it: self._pool.is_second(it, request_id)))
            yield model

    @contextmanager
    def _turn_to_load(self, name: str) -> Iterator[None]:
        with self._loading:
            self._prompt_cache.make_way()
            loaded = {each.name for each in self.models if each.state == "loaded"}
            with loading(name, self.settings, loaded):
                yield

    @contextmanager
    def _open(self, model: HostedModel) -> Iterator[None]:
        with ExitStack() as stack:
            with self._turn_to_load(model.name):
                backend, generator = stack.enter_context(self.loaders[model.name]())
            stack.enter_context(model.running_on(backend, generator))
            for plugin, context in self.plugins.gather("gateway_model_lifespan", model=model):
                with starting(plugin):
                    stack.enter_context(context)
            yield
