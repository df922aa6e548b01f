"""The engine's thread, and the queues between it and the event loop."""

import logging
import threading
from collections import defaultdict
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import TypeAlias

from gateway.backend import Runner
from gateway.engine.kv_cache.rollback import Rollback
from gateway.engine.request.request import Request
from gateway.engine.scheduler.scheduler import Scheduler
from gateway.engine.waiting import Wait
from gateway.engine.watchdog import watchdog_of
from gateway.errors import GatewayError, shutting_down
from gateway.events import Event, Progress
from gateway.plugins.attribution import to_gateway_error
from gateway.prompt_cache.store import SAVING_SECONDS, SnapshotStore
from gateway.settings.schema import ModelSettings
from gateway.utils.flow import FlowQueue

logger = logging.getLogger("gateway")

Output: TypeAlias = Event | Progress | GatewayError
OutputQueue: TypeAlias = FlowQueue[Output]


class Worker:
    def __init__(
        self,
        runner: Runner,
        rollback: Rollback,
        settings: ModelSettings,
        store: SnapshotStore | None,
    ) -> None:
        self._runner, self._store = runner, store
        self._deterministic = settings.deterministic
        self._watchdog = watchdog_of(settings)
        self._stop = bytearray(2)  # Set while the scheduler has yet to see an interactive request.
        self._new_scheduler = partial(
            Scheduler,
            runner,
            rollback,
            store,
            deterministic=settings.deterministic,
            stop=self._stop,
        )
        self._scheduler = self._new_scheduler()
        self._scheduled: list[Request] = []
        # Guards the four below. The thread never holds it while the model runs.
        self._lock = threading.Lock()
        self._open: dict[Request, OutputQueue] = {}
        self._unread: dict[Request, Future[None]] = {}  # Each ends when its reader has caught up.
        self._changed = Future[None]()
        self._closing = False
        self._thread = threading.Thread(target=self._serve, name="gateway-engine", daemon=True)
        self._thread.start()

    def submit(self, request: Request) -> OutputQueue:
        with self._lock:
            if self._closing:
                raise shutting_down()
            queue = self._open[request] = FlowQueue(partial(self._set_paused, request))
            self._stop[0] |= not request.is_flex
            self._note_change()
        return queue

    def abort(self, request: Request) -> None:
        """Does nothing to a request that has finished."""
        with self._lock:
            if request in self._open:
                self._forget(request)

    def gauges(self) -> dict[str, int]:
        return self._scheduler.gauges()

    def close(self) -> None:
        with self._lock:
            self._closing = True
            self._note_change()
        self._thread.join()

    def _set_paused(self, request: Request, is_paused: bool) -> None:
        with self._lock:
            # One that runs alone would hold up all the others, and preempting it would change bits.
            if is_paused and request in self._open and not self._deterministic:
                self._unread[request] = Future()
                self._note_change()
            elif caught_up := self._unread.pop(request, None):
                caught_up.set_result(None)

    def _forget(self, request: Request) -> None:
        del self._open[request]
        self._unread.pop(request, None)
        self._note_change()

    def _note_change(self) -> None:
        if not self._changed.done():
            self._changed.set_result(None)

    def _serve(self) -> None:
        while True:
            with self._lock:
                requests, closing = self._read_changes(), self._closing
            if closing:
                break
            with self._watchdog:
                has_work = self._step(requests)
            if not has_work:
                self._scheduler.sleep(self._changed)
        with self._watchdog:
            with suppress(BaseException):  # Their prompts then count as finished, and are saved.
                self._catch_up([])
            self._fail(requests, shutting_down())
            if self._store:
                self._watchdog.allow(SAVING_SECONDS)
                self._save_all(self._store)

    def _save_all(self, store: SnapshotStore) -> None:
        """The most recent prompts go first, since the time may run out."""
        store.stop_writing_after(SAVING_SECONDS)
        try:
            while store.can_write and self._scheduler.swap_out_newest():
                store.spill_newest()
            while store.spill_newest():
                pass
        except BaseException:
            logger.exception("Saving the prompts failed.")

    def _read_changes(self) -> list[Request]:
        if not self._changed.done():
            return self._scheduled
        self._changed = Future()
        self._stop[0] = 0
        for request, caught_up in self._unread.items():
            self._scheduler.hold(request, Wait(caught_up))
        return list(self._open)

    def _step(self, requests: list[Request]) -> bool:
        """Says whether there may be more to do."""
        try:
            self._catch_up(requests)
            has_work = self._scheduler.step()
        except BaseException as cause:  # If this thread ended, every request would hang.
            self._fail(requests, to_gateway_error(cause, "The engine"))
            self._start_afresh()
            return True
        self._deliver(requests)
        return has_work

    def _catch_up(self, requests: list[Request]) -> None:
        if requests is self._scheduled:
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
        self._scheduler = self._new_scheduler()
        self._scheduled = []

    def _fail(self, requests: list[Request], error: GatewayError) -> None:
        for request in requests:
            request.fail(error)
            request.close()
        self._deliver(requests)

    def _deliver(self, requests: list[Request]) -> None:
        """Wakes each loop once, however many requests have output."""
        by_loop = defaultdict(list)
        with self._lock:
            for request in requests:
                if request.outbox and (queue := self._open.get(request)):
                    by_loop[queue.loop].append((queue, request.outbox.copy()))
                    request.outbox.clear()
                    if request.state == "finished":
                        self._forget(request)
        for loop, deliveries in by_loop.items():
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(_put_all, deliveries)


def _put_all(deliveries: list[tuple[OutputQueue, list[Output]]]) -> None:
    for queue, outputs in deliveries:
        queue.put(outputs)
