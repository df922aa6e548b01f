"""The gateway: its plugins, its models, and the one way in for a generation."""

import asyncio
import logging
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    AsyncExitStack,
    ExitStack,
    asynccontextmanager,
    closing,
    contextmanager,
    suppress,
)
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias
from uuid import uuid4

from gateway.backend import Backend, Runner
from gateway.context import Caller, RequestContext, current_request, within
from gateway.errors import GatewayError, RequestError, StartupError, shutting_down
from gateway.generation import CacheIsolation, Generation
from gateway.model import Model
from gateway.models.auxiliary import AuxiliaryModels
from gateway.models.budget import loading, still_to_load
from gateway.models.discovery import Discovery, Expansion
from gateway.models.download import download, model_to_pull
from gateway.models.files import identify_files
from gateway.models.lease import Lease
from gateway.models.loaded import Loaded
from gateway.models.model import HostedModel, load_beside
from gateway.models.plan import ModelPlan
from gateway.models.pool import LoadError, Pool, unavailable
from gateway.models.registry import ModelRegistry
from gateway.plugins.fields import PluginFields
from gateway.plugins.manager import DIALECTS, Plugins, starting
from gateway.prompt_cache.cache import SnapshotCache
from gateway.request.attempt import Attempt
from gateway.request.documents import with_documents_read
from gateway.request.executor import LocalExecutor
from gateway.request.hooks import HookCaller
from gateway.request.images import with_image_data, without_results_images
from gateway.request.own_routes import post_to
from gateway.server import Gateway, Reply
from gateway.settings.schema import EVERY_MODEL, ApiKey, ModelSettings, Settings, state_directory
from gateway.usage import Ledger

if TYPE_CHECKING:
    from httpx import Response
    from starlette.types import ASGIApp

logger = logging.getLogger("gateway")

SECONDS_BETWEEN_TRIES = 30
NO_CALLER = "This needs an API key. Outside a request, a plugin must use `gateway.acting_as`."
Loader: TypeAlias = Callable[[HostedModel], AbstractContextManager[Loaded]]


class Core(Gateway):
    """Checks its settings when made, and can hold models while it is `serving`."""

    models: list[HostedModel]

    def __init__(
        self,
        settings: Settings,
        plugins: Mapping[str, object] | None = None,
        *,
        is_replica: bool = False,
    ) -> None:
        """`plugins` are used beside the installed ones."""
        self._is_replica = is_replica
        self.settings = settings
        self.state = "starting"
        self.public_paths = {"/health"}
        self.given_plugins = plugins or {}
        self.plugins = Plugins(settings.plugins, self.given_plugins)
        self.fields = {name: PluginFields(self.plugins, name) for name in DIALECTS}
        self.backends: dict[str, Backend] = {}
        for plugin, backend in self.plugins.gather("gateway_backend"):
            if self.backends.setdefault(backend.name, backend) is not backend:
                raise StartupError(f"The plugin '{plugin}' adds a second backend '{backend.name}'.")
        self._prompt_cache = SnapshotCache(settings.prompt_cache)
        self.models = []
        self.discovery = Discovery(self.plugins, self.backends, self._plan)
        self.expansion = self.discovery.expand(settings.models)
        self.reconfigure(settings.model_copy(update={"models": self.expansion.models}))
        self.given_models = settings.models
        """As the settings have them, where a source may stand for many."""
        self.rescan: Callable[[bool], Awaitable[None]] | None = None
        """A server sets it. The argument says whether to wait for the result."""
        self.load_model: Loader = self._load_here
        """Isolation and Ray replace it, for the models that they put in other processes."""
        self.after_reload: list[Callable[[], Awaitable[None]]] = []
        self.ledger = Ledger()
        self.app: ASGIApp | None = None
        self.batch_routes: dict[str, dict[str, Any]] = {}
        self._loading = threading.RLock()  # transformers changes global state while it loads.
        self.pool = Pool(self._open, settings.server.max_lazy_models)

    def reconfigure(self, settings: Settings, expansion: Expansion | None = None) -> None:
        """Applies all of the settings, or raises and applies none. It loads and unloads nothing."""
        expansion = expansion or self.expansion
        known = {model.name: model for model in self.models}
        plans = [self._plan(name, own, known.get(name)) for name, own in settings.models.items()]
        models = [known.get(plan.name) or HostedModel(plan) for plan in plans]
        reconfiguring = self.plugins.reconfiguring(self.settings.plugins, settings.plugins)
        with within(RequestContext("")), reconfiguring:  # Hooks do not get the admin's rights.
            self.registry = ModelRegistry(
                models, settings, self.plugins, may_grow=expansion.may_grow or self._is_replica
            )
        for model, plan in zip(models, plans, strict=True):
            model.plan = plan
        self.settings, self.expansion = settings, expansion
        self.models[:] = models  # Plugins hold the list.
        self._keys = {Caller.of(key).digest: key for key in settings.server.api_keys}

    def _plan(
        self, name: str, settings: ModelSettings, model: HostedModel | None = None
    ) -> ModelPlan:
        if model and model.settings == settings and model.plan.files == identify_files(settings):
            return model.plan
        suggest = self.discovery.suggest
        plan = ModelPlan(name, settings, self.backends, self.fields, self._prompt_cache, suggest)
        if model and model.state == "loaded" and model.loaded.suits(settings):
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

    def recording_usage(self) -> AbstractAsyncContextManager[None]:
        has_budgets = any(key.tokens_per_day for key in self.settings.server.api_keys)
        return self.ledger.opened(state_directory() / "usage.db", has_budgets=has_budgets)

    async def post(
        self, path: str, body: Mapping[str, Any], *, is_flex: bool = False
    ) -> "Response":
        assert self.app
        own = current_request()
        context = RequestContext(
            uuid4().hex, own.key, own.caller, own.is_admin, own.is_trusted, is_flex=is_flex
        )
        try:
            context.key = self.current_key()
        except RequestError:
            return await post_to(self.app, path, body, None)  # The route refuses it in its own way.
        return await post_to(self.app, path, body, context)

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
        async with self.pool.using(model, Lease(), is_urgent=is_urgent):
            pass

    async def unload(self, model: Model) -> None:
        assert isinstance(model, HostedModel)
        await self.pool.unload(model, self.settings.server.drain_seconds)

    async def refresh_models(self, name: str | None = None) -> None:
        if self.rescan and (self.expansion.found or self.expansion.may_grow):
            await self.rescan(not (name and self.registry.is_at_hand(name)))

    async def pull(self, source: str) -> None:
        is_open = any(it.source == EVERY_MODEL for it in self.given_models.values())
        if wanted := model_to_pull(self, source, is_open=is_open):
            load = load_beside(self.models, self.pool.reclaimable_bytes())
            await download(self._plan(source, wanted), load)
            await self.refresh_models()

    async def forget(self, request_id: str) -> None:
        try:
            await asyncio.to_thread(self._prompt_cache.forget, request_id)
        except OSError as error:
            logger.warning("A saved prompt may not have been deleted: %s", error)

    @asynccontextmanager
    async def generate(self, generation: Generation) -> AsyncIterator[Reply]:
        server, context, key = self.settings.server, current_request(), self.current_key()
        if key and key.tokens_per_day and not context.is_admitted:
            self.ledger.require_budget(context.caller, key.tokens_per_day)
        generation = await with_documents_read(generation, self.plugins, self.settings.limits)
        if server.log_prompts:
            prompt = getattr(generation.prompt, "messages", generation.prompt)
            context.log_fields.setdefault("prompts", []).append(str(prompt))
        generation, models = await self._resolve(generation)
        context.is_admitted = bool(context.cancel)  # Only a client's request has an end.
        if generation.images:
            generation = await with_image_data(generation, self.settings)
        errors: list[GatewayError] = []
        async with AsyncExitStack() as stack:
            for model in self._in_turn(models, generation):
                if model not in self.models and not model.lifecycle.is_used:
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
        generation = await with_documents_read(generation, self.plugins, self.settings.limits)
        generation = without_results_images(generation)
        for image in generation.images.values():
            raise image.refusal("an image's tokens are counted only in a reply's usage")
        generation, [model, *_] = await self._resolve(generation)
        async with self.attempt(generation, model).prepare() as prepared:
            yield prepared, model

    @contextmanager
    def open_runner(self, name: str) -> Iterator[Runner | None]:
        plan = {model.name: model.plan for model in self.models}[name]
        with ExitStack() as stack:
            with self._turn_to_load(name):
                _, loaded = stack.enter_context(plan.open())
            yield loaded if isinstance(loaded, Runner) else None

    def model_names(self) -> list[str]:
        return self.registry.names(self.current_key())

    def find_model(self, name: str) -> Model | None:
        if name in self.registry.added and name in self.model_names():
            return None
        return self.registry.find(name, self.current_key())

    def allowed_models(self) -> Sequence[str] | None:
        key = self.current_key()
        return key.models if key else None

    def may_monitor(self) -> bool:
        key = self.current_key()
        return bool(key and key.metrics)

    def require_admin(self) -> None:
        key = self.current_key()
        if not (key.admin if key else current_request().is_admin):
            message = "This needs a key with `admin: true`."
            raise RequestError(message, code="admin_key_required", status=403)

    def acting_as(self, digest: str) -> AbstractContextManager[None]:
        key = self._keys.get(digest)
        return within(RequestContext(uuid4().hex, key, Caller(key.name if key else None, digest)))

    def current_key(self) -> ApiKey | None:
        """The caller's, with the rights that it has now. None if it needs none."""
        context = current_request()
        if context.is_trusted or not self._keys:
            return context.key
        if key := self._keys.get(context.caller.digest):
            return key
        message = "This key has been revoked." if context.caller.digest else NO_CALLER
        raise RequestError(message, code="invalid_api_key", status=401)

    def attempt(self, generation: Generation, model: HostedModel) -> Attempt:
        hooks = self._hooks(model, generation)
        return Attempt(generation, hooks, self.pool, self.current_key(), self.ledger)

    def _hooks(self, model: HostedModel, generation: Generation) -> HookCaller:
        fields = self.fields.get(generation.dialect)
        return HookCaller(model, self.plugins, fields, self.settings.limits)

    async def _resolve(self, generation: Generation) -> tuple[Generation, Sequence[HostedModel]]:
        """Gives it its scope and its adapter, and lists the models to try."""
        if self.state == "draining" and not current_request().is_admitted:
            raise shutting_down()
        await self.refresh_models(generation.model)
        server, context, key = self.settings.server, current_request(), self.current_key()
        scope = context.cache_scope(generation.cache_scope, shared=server.share_cache)
        by_key = len(server.api_keys) > 1 and not server.share_cache
        isolation: CacheIsolation = "salt" if generation.cache_scope else "key" if by_key else None
        is_flex = generation.is_flex or context.is_flex
        generation = replace(
            generation, cache_scope=scope, cache_isolation=isolation, is_flex=is_flex
        )
        if declared := self.fields.get(generation.dialect):
            meant = {
                name: it for name, it, _ in declared.from_features(generation) if it is not None
            }
            generation = (
                replace(generation, fields=meant | dict(generation.fields)) if meant else generation
            )
        # A request's later prompts keep a model that has been removed.
        for model, lease in self.pool.held_beside(Lease(generation), apart_from=self.models):
            if lease.generation and lease.generation.model == generation.model:
                return _with_adapter(generation, lease.generation.adapter), [model]
        generation = _with_adapter(generation, self.registry.adapter(generation.model, key))
        models = await self.registry.choose(generation, key)
        if not (allowed := [it for it in models if generation.served_by in (None, it.name)]):
            raise unavailable(f"The model '{generation.served_by}' no longer serves this name.")
        return generation, allowed

    def _in_turn(
        self, models: Sequence[HostedModel], generation: Generation
    ) -> Iterator[HostedModel]:
        """A batch's prompts keep to the lazy model that one of them has."""
        left, lease = list(models), Lease(generation)
        while left:
            model = min(left, key=lambda it: self.pool.would_wait_for_itself(it, lease))
            left.remove(model)
            yield model

    def default_auxiliary(self, settings: ModelSettings) -> dict[str, str]:
        """The second models that a model's `defaults` name, by field."""
        named = (fields.auxiliary_names(settings.defaults) for fields in self.fields.values())
        return {field: name for each in named for field, name in each.items()}

    @contextmanager
    def _turn_to_load(self, name: str, reclaimable: int = 0) -> Iterator[None]:
        with self._loading:
            self._prompt_cache.make_way()
            loaded = [it.name for it in self.models if it.is_in_memory]
            others = still_to_load(name, self.settings, loaded)
            with loading(replace(load_beside(self.models, reclaimable), other_models=others)):
                yield

    @contextmanager
    def _open(self, model: HostedModel, reclaimable: int) -> Iterator[None]:
        found = self.expansion.found.get(model.name)
        with ExitStack() as stack:
            with self._turn_to_load(model.name, reclaimable):
                loaded = stack.enter_context(self.load_model(model))
            for note in found.local.notes if found else ():
                logger.warning("%s: %s", model.name, note)
            stack.enter_context(model.running_as(loaded))
            if loaded.auxiliary:
                self._load_default_auxiliary(model, loaded.auxiliary)
            for plugin, context in self.plugins.gather("gateway_model_lifespan", model=model):
                with starting(plugin):
                    stack.enter_context(context)
            yield

    @contextmanager
    def _load_here(self, model: HostedModel) -> Iterator[Loaded]:
        plan = model.plan
        executor = LocalExecutor(partial(self._hooks, model))
        auxiliary = AuxiliaryModels(model, lambda it: it in self.settings.models, self.open_runner)
        with plan.load(model.lifecycle.watchdog) as (backend, generator), closing(auxiliary):
            yield Loaded(backend, plan.settings, generator, executor, auxiliary)

    def _load_default_auxiliary(self, model: HostedModel, auxiliary: AuxiliaryModels) -> None:
        if model.tokenizer and not (
            model.capabilities.renders_chats or model.settings.deterministic
        ):
            for field, name in self.default_auxiliary(model.settings).items():
                auxiliary.load_default(field, name)


def _with_adapter(generation: Generation, adapter: str | None) -> Generation:
    """Plugins and backends that cache by `cache_scope` alone must keep adapters apart too."""
    scope = f"{generation.cache_scope}/{adapter}" if adapter else generation.cache_scope
    return replace(generation, adapter=adapter, cache_scope=scope)
