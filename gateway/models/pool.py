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


class Stay:
    """One model's time in memory. Requests count as its users while they wait for it to load."""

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
        self._stays: dict[HostedModel, Stay] = {}
        # transformers changes global state while it loads.
        self._one_at_a_time = asyncio.Lock()
        self._queue_for_room = asyncio.Lock()
        self._closed = False
        self.is_quiet = False
        """Set where a failure to load will end the program, with its message."""

    def is_second(self, model: HostedModel, user: str) -> bool:
        """Whether it may need room that this user holds: a batch would then wait for itself."""
        held = (each for each, stay in self._stays.items() if user in stay.users)
        others = (each.settings.lazy and each is not model for each in held)
        return self._max_lazy < math.inf and model.settings.lazy and any(others)

    @asynccontextmanager
    async def using(self, model: HostedModel, user: str) -> AsyncIterator[Lease]:
        # A batch's later prompts must not wait for a stay that its earlier ones are keeping.
        while (stay := self._stays.get(model)) and stay.leave_by and user not in stay.users:
            await asyncio.wait([stay.task])
        if self.is_second(model, user):
            message = "A batch may use only one of the models under server.max_lazy_models."
            raise RequestError(message, param="model", code="limit_exceeded")
        stay = stay or self._begin(model)
        stay.users[user] += 1
        stay.leases.add(lease := Lease())
        try:
            await stay.settled.wait()
            if not stay.is_loaded:
                raise LoadError(model, stay.failure) if stay.failure else shutting_down()
            yield lease
        finally:
            stay.leases.remove(lease)
            stay.users[user] -= 1
            if not stay.users[user]:
                del stay.users[user]
            stay.used_at = time.monotonic()
            stay.changed.set()

    async def unload(self, model: HostedModel, seconds: float) -> None:
        if stay := self._stays.get(model):
            stay.leave(seconds)
            await asyncio.wait([stay.task])

    async def close(self) -> None:
        self._closed = True
        for stay in reversed(list(self._stays.values())):
            stay.leave(0)
            if not stay.settled.is_set():
                stay.task.cancel()
        for stay in list(self._stays.values()):
            await asyncio.wait([stay.task])

    def _begin(self, model: HostedModel) -> Stay:
        if self._closed:
            raise shutting_down()
        stay = self._stays[model] = Stay()
        model.state = "loading"
        # It outlives the request that begins it.
        stay.task = asyncio.create_task(self._keep(model, stay), context=Context())
        return stay

    async def _keep(self, model: HostedModel, stay: Stay) -> None:
        try:
            async with AsyncExitStack() as stack:
                stack.push_async_exit(self._tidy)
                if model.settings.lazy:
                    await self._make_room(stay)
                async with self._one_at_a_time:
                    await stack.enter_async_context(on_a_thread(self._open(model)))
                await stack.enter_async_context(model.generator.serving())
                model.state, stay.is_loaded, stay.used_at = "loaded", True, time.monotonic()
                stay.settled.set()
                await stay.last(model.settings.idle_seconds)
                model.state = "unloaded"
                logger.info("Unloading %s", model.name)
        except Exception as error:
            stay.failure = error
            if not isinstance(error, StartupError):
                logger.exception("The model '%s' failed", model.name)
            elif not self.is_quiet:
                logger.error("%s", error)
        finally:
            model.state = "failed" if stay.failure and not stay.is_loaded else "unloaded"
            del self._stays[model]
            stay.settled.set()

    async def _make_room(self, stay: Stay) -> None:
        """It can take as long as a request, so it must not hold up the loads that need none."""
        async with self._queue_for_room:
            while (
                len(others := [it for it in self._stays.values() if it.has_room]) >= self._max_lazy
            ):
                first = min(others, key=lambda it: (not it.leave_by, bool(it.users), it.used_at))
                first.leave(math.inf)
                await asyncio.wait([it.task for it in others], return_when=asyncio.FIRST_COMPLETED)
            stay.has_room = True

    async def _tidy(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        forget_locals(error)
        if not self._closed:
            await asyncio.to_thread(return_memory)
