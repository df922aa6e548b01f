"""Loads models when they are wanted, and unloads them when idle, in the way, or told to."""

import asyncio
import logging
import math
import time
from collections.abc import AsyncIterator, Callable, Collection, Iterator
from contextlib import AbstractContextManager, AsyncExitStack, asynccontextmanager, contextmanager
from contextvars import Context

from gateway.context import RequestContext
from gateway.engine.watchdog import SlowStep
from gateway.errors import GatewayError, RequestError, StartupError, shutting_down
from gateway.models.budget import MemoryShortageError, RoomWantedError
from gateway.models.lease import Lease
from gateway.models.lifecycle import Lifecycle
from gateway.models.memory import forget_locals, return_memory
from gateway.models.model import HostedModel
from gateway.utils.concurrency import first_of, on_a_thread

logger = logging.getLogger("gateway")

RETRY_SECONDS = 5
# The watchdog's patience with a step that holds up an exit, or a plugin that holds up an unload.
LEAVING_SECONDS = 3


def unavailable(message: str, retry_after: float = RETRY_SECONDS) -> GatewayError:
    return GatewayError(message, code="model_unavailable", status=503, retry_after=retry_after)


class LoadError(GatewayError):
    """The cause may hold paths, so only the log and an admin are told it."""

    def __init__(self, model: HostedModel, cause: BaseException) -> None:
        message = f"The model '{model.name}' failed to load. See the server's log."
        if isinstance(cause, MemoryShortageError):
            message = str(cause)
        super().__init__(message, code="model_unavailable", status=503, retry_after=RETRY_SECONDS)
        self.cause = cause


class Pool:
    def __init__(
        self,
        open: Callable[[HostedModel, int], AbstractContextManager[object]],
        max_lazy: int | None,
    ) -> None:
        """`open` also gets the bytes that unloading lazy models would give back."""
        self._open = open
        self._max_lazy = max_lazy or math.inf
        self._tasks: dict[HostedModel, asyncio.Task[None]] = {}
        self._holds: dict[HostedModel, asyncio.Event] = {}
        # transformers changes global state while it loads.
        self._one_at_a_time = asyncio.Lock()
        self._queue_for_room = asyncio.Lock()
        self._closed = False
        self.is_quiet = False
        """Set where a failure to load will end the program, with its message."""

    def held_beside(
        self, lease: Lease, apart_from: Collection[HostedModel]
    ) -> Iterator[tuple[HostedModel, Lease]]:
        """The models in memory that the same request is using already, each with one lease."""
        for model in self._tasks.keys() - apart_from:
            if other := next(filter(lease.is_beside, model.lifecycle.users()), None):
                yield model, other

    def would_wait_for_itself(self, model: HostedModel, lease: Lease) -> bool:
        """Whether it may need the room of another lazy model that this request is using."""
        if self._max_lazy == math.inf or not model.settings.lazy:
            return False
        held = [own for it, own in self.held_beside(lease, [model]) if it.settings.lazy]
        if any(it.request_id == lease.request_id for it in held):
            return True
        others = self._lazy_in_memory()
        needs_room = model.lifecycle not in others and len(others) >= self._max_lazy
        return needs_room and all(self._waits_for_room(it, lease.context) for it in others)

    def _waits_for_room(self, life: Lifecycle, *also: RequestContext) -> bool:
        """Whether one of its users does, as a plugin that asks another lazy model may."""
        waiting = (it.lifecycle for it in self._tasks if it.lifecycle.phase == "waiting")
        contexts = {*also, *(lease.context for each in waiting for lease in each.users())}
        return any(lease.context in contexts for lease in life.users())

    @asynccontextmanager
    async def using(
        self, model: HostedModel, lease: Lease, *, is_urgent: bool = False
    ) -> AsyncIterator[None]:
        """An urgent use does not wait while the model is `holding` its requests."""
        with model.leases.adding(lease, model.settings.max_requests):
            await self._wait_for_turn(model, lease, is_urgent=is_urgent)
            model.require_working()
            if self.would_wait_for_itself(model, lease):
                message = "A batch may use only one of the models under server.max_lazy_models."
                raise RequestError(message, param="model", code="limit_exceeded")
            if model not in self._tasks:
                self._begin(model)
            with (life := model.lifecycle).granting(lease):
                await life.settled.wait()
                if not life.has_loaded:
                    raise LoadError(model, life.cause) if life.cause else shutting_down()
                yield

    async def _wait_for_turn(self, model: HostedModel, lease: Lease, *, is_urgent: bool) -> None:
        while True:
            life, hold = model.lifecycle, None if is_urgent else self._holds.get(model)
            is_leaving = model in self._tasks and life.leave_by
            # A request must not wait for an unload that it is holding up itself.
            if not (hold or is_leaving) or any(map(lease.is_beside, life.users())):
                return
            # Nor for a model whose users may in turn be waiting for the one that it holds.
            if life.phase == "serving" and any(self.held_beside(lease, [model])):
                return
            if hold:
                await hold.wait()
            else:
                model.require_working()
                await life.released.wait()

    @contextmanager
    def holding(self, model: HostedModel) -> Iterator[None]:
        """New requests for the model wait until this ends."""
        self._holds[model] = asyncio.Event()
        try:
            yield
        finally:
            self._holds.pop(model).set()

    async def unload(self, model: HostedModel, seconds: float) -> None:
        if model in self._tasks:
            model.lifecycle.leave(seconds)
            await model.lifecycle.released.wait()

    async def close(self) -> None:
        self._closed = True
        for model, task in reversed(tasks := list(self._tasks.items())):
            model.lifecycle.leave(0)
            if not model.lifecycle.settled.is_set():
                task.cancel()
        for model, task in tasks:
            await model.lifecycle.released.wait()
            task.cancel()
            await asyncio.wait([task])

    def _begin(self, model: HostedModel) -> None:
        def end(_: object) -> None:
            del self._tasks[model]
            model.lifecycle.end()

        if self._closed:
            raise shutting_down()
        model.lifecycle = Lifecycle(model.leases, "waiting")
        # It outlives the request that begins it.
        self._tasks[model] = asyncio.create_task(self._keep(model), context=Context())
        self._tasks[model].add_done_callback(end)

    async def _keep(self, model: HostedModel) -> None:
        life, watching = model.lifecycle, asyncio.create_task(self._watch(model))
        try:
            async with AsyncExitStack() as stack:
                stack.push_async_exit(self._tidy)
                await self._load(model, stack)
                await stack.enter_async_context(model.generator.serving())
                await life.serve(model.settings.idle_seconds)
                logger.info("Unloading %s", model.name)
        except Exception as error:
            life.cause = life.cause if life.has_loaded else error
            if not isinstance(error, StartupError):
                logger.exception("The model '%s' failed", model.name)
            elif not self.is_quiet:
                logger.error("%s", error)
        finally:
            watching.cancel()

    async def _load(self, model: HostedModel, stack: AsyncExitStack) -> None:
        life = model.lifecycle
        while True:
            if model.settings.lazy:
                await self._make_room()
            life.phase = "loading"
            try:
                async with self._one_at_a_time:
                    opening = self._open(model, self.reclaimable_bytes(life))
                    await stack.enter_async_context(on_a_thread(opening))
                life.memory_bytes = model.memory_bytes
                return
            except RoomWantedError:
                life.phase = "waiting"
                await self._displace_one(life)

    def reclaimable_bytes(self, wanting: Lifecycle | None = None) -> int:
        return sum(life.memory_bytes for life in self._displaceable(wanting))

    def _displaceable(self, wanting: Lifecycle | None) -> list[Lifecycle]:
        """A model cannot leave while its user is waiting for room, here or elsewhere."""
        contexts = [lease.context for lease in wanting.users()] if wanting else []
        willing = (
            it.lifecycle
            for it in self._tasks
            if it.settings.lazy or it.lifecycle.phase == "unloading"
        )
        return [
            life
            for life in willing
            if life.memory_bytes and life.takes_room and not self._waits_for_room(life, *contexts)
        ]

    async def _displace_one(self, wanting: Lifecycle) -> None:
        while others := self._displaceable(wanting):
            await self._dismiss_readiest(others)
            if any(each.released.is_set() for each in others):
                return

    async def _watch(self, model: HostedModel) -> None:
        """A hung model refuses requests until its thread returns. It then unloads."""
        step = await self._wait_for_hang(model)
        owner, seconds = (
            step.plugin or f"The backend '{model.backend}'",
            time.monotonic() - step.began,
        )
        message = f"{owner} has hung the model '{model.name}'"
        logger.error("%s for %.0f seconds, here:\n%s", message, seconds, step.stack.rstrip())
        model.lifecycle.hang(unavailable(f"{message}. See the server's log."))
        model.lifecycle.watchdog.interrupt(step)

    async def _wait_for_hang(self, model: HostedModel) -> SlowStep:
        usual, watchdog = model.settings.watchdog_seconds, model.lifecycle.watchdog
        while True:
            await asyncio.sleep(min(usual / 4, 0.5))
            is_leaving = self._closed or model.lifecycle.phase == "unloading"
            step = watchdog.find_slow_step(LEAVING_SECONDS) if is_leaving else None
            if step and (self._closed or step.plugin):
                return step
            if step := watchdog.find_slow_step(usual):
                return step

    async def _make_room(self) -> None:
        """It can take as long as a request, so it must not hold up the loads that need none."""
        async with self._queue_for_room:
            while len(others := self._lazy_in_memory()) >= self._max_lazy:
                await self._dismiss_readiest(others)

    async def _dismiss_readiest(self, others: list[Lifecycle]) -> None:
        min(others, key=self._readiness_to_leave).leave(math.inf)
        # Its users may begin to wait for room themselves, so the choice is soon made again.
        await first_of([asyncio.sleep(1), *(each.released.wait() for each in others)])

    def _readiness_to_leave(self, life: Lifecycle) -> tuple[bool, bool, bool, float]:
        is_leaving = life.leave_by or life.phase == "unloading"
        return self._waits_for_room(life), not is_leaving, life.is_used, life.used_at

    def _lazy_in_memory(self) -> list[Lifecycle]:
        return [it.lifecycle for it in self._tasks if it.settings.lazy and it.lifecycle.takes_room]

    async def _tidy(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        forget_locals(error)
        if not self._closed:
            await asyncio.to_thread(return_memory)
