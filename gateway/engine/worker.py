"""The engine's thread, and the queues between it and the event loop."""

import logging
import threading
from collections import defaultdict
from contextlib import suppress
from functools import partial
from typing import TypeAlias

from gateway.backend import Runner
from gateway.engine.request import Request
from gateway.engine.scheduler import Scheduler
from gateway.engine.watchdog import Watched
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
        self, runner: Runner, settings: ModelSettings, store: SnapshotStore | None
    ) -> None:
        self._runner, self._store = runner, store
        self._deterministic = settings.deterministic
        self._watched = Watched(settings)
        self._watched_saving = Watched(settings, grace=SAVING_SECONDS)
        self._scheduler = Scheduler(runner, store, deterministic=self._deterministic)
        self._scheduled: list[Request] = []
        # Guards the four below. The thread never holds it while the model runs.
        self._changed = threading.Condition()
        self._open: dict[Request, OutputQueue] = {}
        self._paused: set[Request] = set()
        self._is_stale = False
        self._closing = False
        self._thread = threading.Thread(target=self._serve, name="gateway-engine", daemon=True)
        self._thread.start()

    def submit(self, request: Request) -> OutputQueue:
        with self._changed:
            if self._closing:
                raise shutting_down()
            queue = self._open[request] = FlowQueue(partial(self._set_paused, request))
            self._note_change()
        return queue

    def abort(self, request: Request) -> None:
        """Does nothing to a request that has finished."""
        with self._changed:
            if request in self._open:
                self._forget(request)

    def gauges(self) -> dict[str, int]:
        return self._scheduler.gauges()

    def close(self) -> None:
        with self._changed:
            self._closing = True
            self._changed.notify()
        self._thread.join()

    def _set_paused(self, request: Request, is_paused: bool) -> None:
        with self._changed:
            # One that runs alone would hold up all the others, and preempting it would change bits.
            if request in self._open and not self._deterministic:
                (self._paused.add if is_paused else self._paused.discard)(request)
                self._note_change()

    def _forget(self, request: Request) -> None:
        del self._open[request]
        self._paused.discard(request)
        self._note_change()

    def _note_change(self) -> None:
        self._is_stale = True
        self._changed.notify()

    def _has_work(self) -> bool:
        return self._is_stale or self._closing or len(self._open) > len(self._paused)

    def _serve(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(self._has_work)
                requests, closing = self._read_changes(), self._closing
            with self._watched:
                if closing:
                    self._cancel_all()
                    self._fail(requests, shutting_down())
                    break
                self._step(requests)
        if self._store:
            with self._watched_saving:
                self._save_all(self._store)

    def _cancel_all(self) -> None:
        """Their prompts then count as finished, and are saved."""
        with suppress(BaseException):
            self._catch_up([])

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
        if not self._is_stale:
            return self._scheduled
        self._is_stale = False
        for request in self._open:
            self._scheduler.set_paused(request, request in self._paused)
        return list(self._open)

    def _step(self, requests: list[Request]) -> None:
        try:
            self._catch_up(requests)
            self._scheduler.step()
        except BaseException as cause:  # If this thread ended, every request would hang.
            self._fail(requests, to_gateway_error(cause, "The engine"))
            self._start_afresh()
        else:
            self._deliver(requests)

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
        self._scheduler = Scheduler(self._runner, self._store, deterministic=self._deterministic)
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
                        self._forget(request)
        for loop, deliveries in by_loop.items():
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(_put_all, deliveries)


def _put_all(deliveries: list[tuple[OutputQueue, list[Output]]]) -> None:
    for queue, outputs in deliveries:
        queue.put(outputs)
