"""The gateway: its plugins, its models, and the one way in for a generation."""

import asyncio
import logging
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import (
    AbstractContextManager,
    AsyncExitStack,
    ExitStack,
    asynccontextmanager,
    closing,
    contextmanager,
    suppress,
)
from dataclasses import replace
from typing import Literal, NoReturn, TypeAlias
from uuid import uuid4

from gateway.backend import Backend, Generator, Runner
from gateway.context import current_request
from gateway.errors import GatewayError, StartupError, shutting_down
from gateway.generation import CacheIsolation, Generation
from gateway.model import Model
from gateway.models.auxiliary import AuxiliaryModels
from gateway.models.budget import loading
from gateway.models.files import identify_files
from gateway.models.model import HostedModel
from gateway.models.plan import ModelPlan
from gateway.models.pool import LoadError, Pool, unavailable
from gateway.models.registry import ModelRegistry
from gateway.plugins.fields import PluginFields
from gateway.plugins.manager import DIALECTS, Plugins, starting
from gateway.prompt_cache.cache import PromptCache
from gateway.request.attempt import Attempt
from gateway.request.hooks import HookCaller
from gateway.request.images import with_image_data, without_results_images
from gateway.request.plan import Delegate
from gateway.server import Gateway, Reply
from gateway.settings.schema import ModelSettings, Settings

logger = logging.getLogger("gateway")

SECONDS_BETWEEN_TRIES = 30
Loader: TypeAlias = Callable[[HostedModel], AbstractContextManager[tuple[str, Generator]] | None]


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
        self.models, self.plans = [], dict[str, ModelPlan]()
        self.reconfigure(settings)
        self.load_elsewhere: Loader = lambda _: None
        """Gives None for a model that loads in this process."""
        self.after_reload: list[Callable[[], Awaitable[None]]] = []
        self._loading = threading.RLock()  # transformers changes global state while it loads.
        self.pool = Pool(self._open, settings.server.max_lazy_models)

    def reconfigure(self, settings: Settings) -> None:
        """Applies all of the settings, or raises and applies none. It loads and unloads nothing."""
        plans = {name: self._plan(name, model) for name, model in settings.models.items()}
        settings = settings.model_copy(
            update={"models": {n: it.settings for n, it in plans.items()}}
        )
        known = {model.name: model for model in self.models}
        models = [known.get(name) or HostedModel(name, it.settings) for name, it in plans.items()]
        with self.plugins.reconfiguring(self.settings.plugins, settings.plugins):
            self.registry = ModelRegistry(models, settings, self.plugins)
        for model in models:
            model.settings, model.defaults = settings.models[model.name], plans[model.name].defaults
        # Plugins hold the list, and loaded models hold the names.
        self.settings, self.models[:] = settings, models
        self.plans.clear()
        self.plans.update(plans)

    def _plan(self, name: str, settings: ModelSettings) -> ModelPlan:
        old = self.plans.get(name)
        if old and old.settings == settings and old.files == identify_files(settings):
            return old
        plan = ModelPlan(name, settings, self.backends, self.fields, self._prompt_cache)
        for model in self.models:
            if model.name == name and model.state == "loaded" and model.can_keep_for(settings):
                plan.adopt(model.generator)
        return plan

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        """Runs the plugins' lifespans, on the event loop that will serve requests."""
        async with AsyncExitStack() as stack:
            for plugin, context in self.plugins.gather("gateway_lifespan", gateway=self):
                with starting(plugin):
                    await stack.enter_async_context(context)
            stack.push_async_callback(self.pool.close)
            yield

    async def start(self, only: HostedModel | None = None) -> None:
        """Loads the models that are not lazy. It fails only if no model is left to serve."""
        models = [only] if only else self.models
        loads = (self.load(model) for model in models if not model.settings.lazy)
        self.pool.is_quiet = len(models) == 1
        results = await asyncio.gather(*loads, return_exceptions=True)
        self.pool.is_quiet = False
        failures = [each.cause for each in results if isinstance(each, LoadError)]
        auxiliary = {
            name for model in models for name in self.default_auxiliary(model.settings).values()
        }
        if (
            len(failures)
            >= sum(not (it.settings.lazy and it.name in auxiliary) for it in models)
            > 0
        ):
            raise failures[0]
        self.state = "serving"

    async def keep_trying(self) -> NoReturn:
        """A server that is not ready gets no request that would load a failed model again."""
        while True:
            await asyncio.sleep(SECONDS_BETWEEN_TRIES)
            for model in list(self.models):
                if model.state == "failed" and not model.settings.lazy:
                    with suppress(GatewayError):
                        await self.load(model)

    async def load(self, model: HostedModel, *, is_urgent: bool = False) -> None:
        async with self.pool.using(model, uuid4().hex, is_urgent=is_urgent):
            pass

    async def unload(self, model: Model) -> None:
        assert isinstance(model, HostedModel)
        await self.pool.unload(model, self.settings.server.drain_seconds)

    async def forget(self, request_id: str) -> None:
        try:
            await asyncio.to_thread(self._prompt_cache.forget, request_id)
        except OSError as error:
            logger.warning("A saved prompt may not have been deleted: %s", error)

    @asynccontextmanager
    async def generate(self, generation: Generation) -> AsyncIterator[Reply]:
        server, context = self.settings.server, current_request()
        if server.log_prompts:
            prompt = getattr(generation.prompt, "messages", generation.prompt)
            context.log_fields.setdefault("prompts", []).append(str(prompt))
        scope = context.cache_scope(generation.cache_scope, shared=server.share_cache)
        by_key = len(server.api_keys) > 1 and not server.share_cache
        isolation: CacheIsolation = "salt" if generation.cache_scope else "key" if by_key else None
        generation = replace(generation, cache_scope=scope, cache_isolation=isolation)
        generation, models = await self._resolve(generation)
        if generation.images:
            generation = await with_image_data(generation, self.settings)
        errors: list[GatewayError] = []
        async with AsyncExitStack() as stack:
            for model in self._in_turn(models, generation.request_id):
                if model not in self.models and generation.request_id not in model.lifecycle.users:
                    errors.append(unavailable(f"The model '{model.name}' has just been removed."))
                    continue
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
        generation = without_results_images(generation)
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
        return Attempt(generation, hooks, self.pool, model.defaults)

    async def _resolve(self, generation: Generation) -> tuple[Generation, Sequence[HostedModel]]:
        """Its adapter and models. A request's later prompts keep a model that has been removed."""
        context, asked = current_request(), (generation.request_id, generation.model)
        adapter, models = context.resolved.get(asked, (None, ()))
        is_current = all(model in self.models for model in models)
        if is_current:
            adapter = self.registry.adapter(generation.model, context.key)
        scope = f"{generation.cache_scope}/{adapter}" if adapter else generation.cache_scope
        generation = replace(generation, adapter=adapter, cache_scope=scope)
        if is_current:
            models = await self._choose(generation)
            context.resolved[asked] = adapter, models
        if not (allowed := [it for it in models if generation.served_by in (None, it.name)]):
            raise unavailable(f"The model '{generation.served_by}' no longer serves this name.")
        return generation, allowed

    async def _choose(self, generation: Generation) -> Sequence[HostedModel]:
        if self.state == "draining":
            raise shutting_down()
        return await self.registry.choose(generation, current_request().key)

    def _in_turn(self, models: Sequence[HostedModel], request_id: str) -> Iterator[HostedModel]:
        """A batch's prompts keep to the lazy model that one of them has."""
        left = list(models)
        while left:
            left.remove(
                model := min(left, key=lambda it: self.pool.would_wait_for_itself(it, request_id))
            )
            yield model

    def default_auxiliary(self, settings: ModelSettings) -> dict[str, str]:
        """The second models that a model's `defaults` name, by field."""
        named = (fields.auxiliary_names(settings.defaults) for fields in self.fields.values())
        return {field: name for each in named for field, name in each.items()}

    @contextmanager
    def _turn_to_load(self, name: str) -> Iterator[None]:
        with self._loading:
            self._prompt_cache.make_way()
            loaded = {it.name: it.untouched_bytes for it in self.models if it.is_in_memory}
            with loading(name, self.settings, loaded):
                yield

    @contextmanager
    def _open(self, model: HostedModel) -> Iterator[None]:
        with ExitStack() as stack:
            with self._turn_to_load(model.name):
                plan = self.plans[model.name]
                model.loaded_with = plan.settings
                backend, generator = stack.enter_context(self.load_elsewhere(model) or plan.load())
            auxiliary = AuxiliaryModels(model, self.plans.keys(), self.open_runner)
            stack.enter_context(model.running_on(backend, generator, auxiliary))
            stack.enter_context(closing(auxiliary))
            runs_plugins = not (isinstance(generator, Delegate) or generator.renders_chats)
            if runs_plugins and generator.tokenizer and not model.settings.deterministic:
                for field, name in self.default_auxiliary(model.settings).items():
                    auxiliary.load_default(field, name)
            for plugin, context in self.plugins.gather("gateway_model_lifespan", model=model):
                with starting(plugin):
                    stack.enter_context(context)
            yield
