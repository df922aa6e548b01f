"""Loads models when they are wanted, and unloads them when idle, in the way, or told to."""

import asyncio
import logging
import math
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractContextManager, AsyncExitStack, asynccontextmanager, suppress
from contextvars import Context

from gateway.errors import GatewayError, RequestError, StartupError, shutting_down
from gateway.models.lease import Lease
from gateway.models.memory import forget_locals, return_memory
from gateway.models.model import HostedModel
from gateway.utils.concurrency import on_a_thread

logger = logging.getLogger("gateway")

RETRY_SECONDS = 5


class LoadError(GatewayError):
    """The cause may hold paths, so only the log and an admin are told it."""

    def __init__(self, model: HostedModel, cause: BaseException) -> None:
        message = f"The model '{model.name}' failed to load. See the server's log."
        super().__init__(message, code="model_unavailable", status=503, retry_after=RETRY_SECONDS)
        self.cause = cause


class ModelRef:
    """A counted reference to a model in memory. Requests count while they wait for it to load."""

    task: asyncio.Task[None]

    def __init__(self) -> None:
        self.users: Counter[str] = Counter()
        self.leases: set[Lease] = set()
        self.used_at = time.monotonic()
        self.has_room = False
        self.settled = asyncio.Event()
        self.is_loaded = False
        self.failure: BaseException | None = None
        self.leave_by: float | None = None
        """Once this is set, it takes no new users."""
        self.changed = asyncio.Event()

    def leave(self, seconds: float) -> None:
        """When its users are done, or after this long."""
        self.leave_by = min(self.leave_by or math.inf, time.monotonic() + seconds)
        self.changed.set()

    async def last(self, idle_seconds: float | None) -> None:
        while True:
            if self.users:
                end = self.leave_by or math.inf
            else:
                end = 0 if self.leave_by else self.used_at + (idle_seconds or math.inf)
            if (left := end - time.monotonic()) <= 0:
                for lease in self.leases:
                    lease.end()
                return self.leave(0)
            self.changed.clear()
            with suppress(TimeoutError):
                await asyncio.wait_for(self.changed.wait(), left if left < math.inf else None)


class Pool:
    def __init__(
        self, open: Callable[[HostedModel], AbstractContextManager[object]], max_lazy: int | None
    ) -> None:
        self._open = open
        self._max_lazy = max_lazy or math.inf
        self._refs: dict[HostedModel, ModelRef] = {}
        # transformers changes global state while it loads.
        self._one_at_a_time = asyncio.Lock()
        self._queue_for_room = asyncio.Lock()
        self._closed = False
        self.is_quiet = False
        """Set where a failure to load will end the program, with its message."""

    def is_second(self, model: HostedModel, request_id: str) -> bool:
        """Whether it may need room that this request holds: a batch would then wait for itself."""
        held = (each for each, ref in self._refs.items() if request_id in ref.users)
        others = (each.settings.lazy and each is not model for each in held)
        return self._max_lazy < math.inf and model.settings.lazy and any(others)

    @asynccontextmanager
    async def using(self, model: HostedModel, request_id: str) -> AsyncIterator[Lease]:
        # A batch's later prompts must not wait for an unload that its earlier ones are holding up.
        while (ref := self._refs.get(model)) and ref.leave_by and request_id not in ref.users:
            await asyncio.wait([ref.task])
        if self.is_second(model, request_id):
            message = "A batch may use only one of the models under server.max_lazy_models."
            raise RequestError(message, param="model", code="limit_exceeded")
        ref = ref or self._begin(model)
        ref.users[request_id] += 1
        ref.leases.add(lease := Lease())
        try:
            await ref.settled.wait()
            if not ref.is_loaded:
                raise LoadError(model, ref.failure) if ref.failure else shutting_down()
            yield lease
        finally:
            ref.leases.remove(lease)
            ref.users[request_id] -= 1
            if not ref.users[request_id]:
                del ref.users[request_id]
            ref.used_at = time.monotonic()
            ref.changed.set()

    async def unload(self, model: HostedModel, seconds: float) -> None:
        if ref := self._refs.get(model):
            ref.leave(seconds)
            await asyncio.wait([ref.task])

    async def close(self) -> None:
        self._closed = True
        for ref in reversed(list(self._refs.values())):
            ref.leave(0)
            if not ref.settled.is_set():
                ref.task.cancel()
        for ref in list(self._refs.values()):
            await asyncio.wait([ref.task])

    def _begin(self, model: HostedModel) -> ModelRef:
        if self._closed:
            raise shutting_down()
        ref = self._refs[model] = ModelRef()
        model.state = "loading"
        # It outlives the request that begins it.
        ref.task = asyncio.create_task(self._keep(model, ref), context=Context())
        return ref

    async def _keep(self, model: HostedModel, ref: ModelRef) -> None:
        try:
            async with AsyncExitStack() as stack:
                stack.push_async_exit(self._tidy)
                if model.settings.lazy:
                    await self._make_room(ref)
                async with self._one_at_a_time:
                    await stack.enter_async_context(on_a_thread(self._open(model)))
                await stack.enter_async_context(model.generator.serving())
                model.state, ref.is_loaded, ref.used_at = "loaded", True, time.monotonic()
                ref.settled.set()
                await ref.last(model.settings.idle_seconds)
                model.state = "unloaded"
                logger.info("Unloading %s", model.name)
        except Exception as error:
            ref.failure = error
            if not isinstance(error, StartupError):
                logger.exception("The model '%s' failed", model.name)
            elif not self.is_quiet:
                logger.error("%s", error)
        finally:
            model.state = "failed" if ref.failure and not ref.is_loaded else "unloaded"
            del self._refs[model]
            ref.settled.set()

    async def _make_room(self, ref: ModelRef) -> None:
        """It can take as long as a request, so it must not hold up the loads that need none."""
        async with self._queue_for_room:
            while (
                len(others := [it for it in self._refs.values() if it.has_room]) >= self._max_lazy
            ):
                first = min(others, key=lambda it: (not it.leave_by, bool(it.users), it.used_at))
                first.leave(math.inf)
                await asyncio.wait([it.task for it in others], return_when=asyncio.FIRST_COMPLETED)
            ref.has_room = True

    async def _tidy(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        forget_locals(error)
        if not self._closed:
            await asyncio.to_thread(return_memory)
