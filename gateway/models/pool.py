"""Loads models when they are wanted, and unloads them when idle, in the way, or told to."""

import asyncio
import logging
import math
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractContextManager, AsyncExitStack, asynccontextmanager
from contextvars import Context

from gateway.engine.watchdog import SlowStep, find_slow_step
from gateway.errors import GatewayError, RequestError, StartupError, shutting_down
from gateway.models.lease import Lease
from gateway.models.memory import forget_locals, return_memory
from gateway.models.model import HostedModel
from gateway.models.reference import ModelRef
from gateway.utils.concurrency import on_a_thread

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
        super().__init__(message, code="model_unavailable", status=503, retry_after=RETRY_SECONDS)
        self.cause = cause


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
            model.require_working()
            await asyncio.wait([ref.released])
        model.require_working()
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
            await asyncio.wait([ref.released])

    async def close(self) -> None:
        self._closed = True
        for ref in reversed(list(self._refs.values())):
            ref.leave(0)
            if not ref.settled.is_set():
                ref.task.cancel()
        for ref in list(self._refs.values()):
            await asyncio.wait([ref.released])
            ref.task.cancel()
            await asyncio.wait([ref.task])

    def _begin(self, model: HostedModel) -> ModelRef:
        if self._closed:
            raise shutting_down()
        ref = self._refs[model] = ModelRef()
        model.state = "loading"
        # It outlives the request that begins it.
        ref.task = asyncio.create_task(self._keep(model, ref), context=Context())
        ref.task.add_done_callback(lambda _: ref.release())
        return ref

    async def _keep(self, model: HostedModel, ref: ModelRef) -> None:
        watchdog = asyncio.create_task(self._watch(model, ref))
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
                model.state = "failed" if model.failure else "unloaded"
                logger.info("Unloading %s", model.name)
        except Exception as error:
            ref.failure = error
            if not isinstance(error, StartupError):
                logger.exception("The model '%s' failed", model.name)
            elif not self.is_quiet:
                logger.error("%s", error)
        finally:
            watchdog.cancel()
            has_failed = model.failure or (ref.failure and not ref.is_loaded)
            model.state, model.failure = "failed" if has_failed else "unloaded", None
            del self._refs[model]

    async def _watch(self, model: HostedModel, ref: ModelRef) -> None:
        """A hung model refuses requests until its thread returns. It then unloads."""
        step = await self._wait_for_hang(model)
        owner, seconds = (
            step.plugin or f"The backend '{model.backend}'",
            time.monotonic() - step.began,
        )
        message = f"{owner} has hung the model '{model.name}'"
        logger.error("%s for %.0f seconds, here:\n%s", message, seconds, step.stack.rstrip())
        error = unavailable(f"{message}. See the server's log.")
        model.state, model.failure, ref.failure = "failed", error, error
        ref.end_leases(error)
        ref.release()
        step.interrupt()

    async def _wait_for_hang(self, model: HostedModel) -> SlowStep:
        usual = model.settings.watchdog_seconds
        while True:
            await asyncio.sleep(min(usual / 4, 0.5))
            is_leaving = self._closed or model.state == "unloaded"
            step = find_slow_step(model.settings, LEAVING_SECONDS) if is_leaving else None
            if step and (self._closed or step.plugin):
                return step
            if step := find_slow_step(model.settings, usual):
                return step

    async def _make_room(self, ref: ModelRef) -> None:
        """It can take as long as a request, so it must not hold up the loads that need none."""
        async with self._queue_for_room:
            while (
                len(others := [it for it in self._refs.values() if it.has_room]) >= self._max_lazy
            ):
                first = min(others, key=lambda it: (not it.leave_by, bool(it.users), it.used_at))
                first.leave(math.inf)
                await asyncio.wait(
                    [it.released for it in others], return_when=asyncio.FIRST_COMPLETED
                )
            ref.has_room = True

    async def _tidy(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        forget_locals(error)
        if not self._closed:
            await asyncio.to_thread(return_memory)
