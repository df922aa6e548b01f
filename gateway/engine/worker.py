"""The engine's thread, and the queues between it and the event loop."""

import asyncio
import threading
from collections import defaultdict
from collections.abc import AsyncGenerator
from contextlib import suppress
from typing import TypeAlias

from gateway.backend import Runner
from gateway.engine.request import Request
from gateway.engine.scheduler import Scheduler
from gateway.errors import GatewayError, shutting_down
from gateway.events import Event, Usage
from gateway.plugins.attribution import to_gateway_error

Outputs: TypeAlias = list[Event | GatewayError]


class OutputQueue:
    """One request's events, on its event loop. They come a step's worth at a time.

    It is unbounded, so that a slow reader holds up nobody. A reply's own length bounds it.
    """

    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self._outputs: Outputs = []
        self._ready = self.loop.create_future()

    def put(self, outputs: Outputs) -> None:
        self._outputs += outputs
        if not self._ready.done():
            self._ready.set_result(None)

    async def events(self) -> AsyncGenerator[Event, None]:
        while True:
            await self._ready
            outputs, self._outputs, self._ready = self._outputs, [], self.loop.create_future()
            for output in outputs:
                if isinstance(output, GatewayError):
                    raise output
                yield output
                if isinstance(output, Usage):
                    return


class Worker:
    def __init__(self, runner: Runner, *, deterministic: bool) -> None:
        self._runner = runner
        self._deterministic = deterministic
        self._scheduler = Scheduler(runner, deterministic=deterministic)
        self._scheduled: list[Request] = []
        # Guards the two below. The thread never holds it while the model runs.
        self._changed = threading.Condition()
        self._open: dict[Request, OutputQueue] = {}
        self._closing = False
        self._thread = threading.Thread(target=self._serve, name="gateway-engine", daemon=True)
        self._thread.start()

    def submit(self, request: Request) -> OutputQueue:
        with self._changed:
            if self._closing:
                raise shutting_down()
            queue = self._open[request] = OutputQueue()
            self._changed.notify()
        return queue

    def abort(self, request: Request) -> None:
        """Does nothing to a request that has finished."""
        with self._changed:
            self._open.pop(request, None)

    def gauges(self) -> dict[str, int]:
        return self._scheduler.gauges()

    def close(self) -> None:
        with self._changed:
            self._closing = True
            self._changed.notify()
        self._thread.join()

    def _serve(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._open or self._scheduled or self._closing)
                requests, closing = list(self._open), self._closing
            if closing:
                self._fail(requests, shutting_down())
                return
            try:
                self._catch_up(requests)
                self._scheduler.step()
            except BaseException as cause:  # If this thread ended, every request would hang.
                self._fail(requests, to_gateway_error(cause, "The engine"))
                self._start_afresh()
            else:
                self._deliver(requests)

    def _catch_up(self, requests: list[Request]) -> None:
        if requests == self._scheduled:
            return
        known = set(self._scheduled)
        for request in known.difference(requests):
            self._scheduler.cancel(request)
        for request in requests:
            if request not in known:
                self._scheduler.add(request)
        self._scheduled = requests

    def _start_afresh(self) -> None:
        """After a failure outside `forward`, nothing is known of what the runner holds."""
        for sequence in range(self._runner.capacity.sequences):
            with suppress(BaseException):
                self._runner.release(sequence)
        self._scheduler = Scheduler(self._runner, deterministic=self._deterministic)
        self._scheduled = []

    def _fail(self, requests: list[Request], error: GatewayError) -> None:
        for request in requests:
            request.fail(error)
            request.close()
        self._deliver(requests)

    def _deliver(self, requests: list[Request]) -> None:
        """Wakes each loop once, however many requests have output."""
        by_loop = defaultdict(list)
        with self._changed:
            for request in requests:
                if request.outbox and (queue := self._open.get(request)):
                    by_loop[queue.loop].append((queue, request.outbox))
                    request.outbox = []
                    if request.is_finished:
                        del self._open[request]
        for loop, deliveries in by_loop.items():
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(_put_all, deliveries)


def _put_all(deliveries: list[tuple[OutputQueue, Outputs]]) -> None:
    for queue, outputs in deliveries:
        queue.put(outputs)
