"""The engine's thread, and the mail between it and the event loop."""

import asyncio
import threading
from collections import defaultdict
from contextlib import suppress
from typing import TypeAlias

from gateway.backend import Runner
from gateway.engine.request import Request
from gateway.engine.scheduler import Scheduler
from gateway.errors import GatewayError, shutting_down
from gateway.events import Event, Usage
from gateway.plugins.attribution import to_gateway_error

# Unbounded, so that a slow reader holds up nobody. A reply's own length bounds it.
Mailbox: TypeAlias = asyncio.Queue[Event | GatewayError]
Mail: TypeAlias = list[tuple[Mailbox, Event | GatewayError]]


class Worker:
    def __init__(self, runner: Runner, *, deterministic: bool) -> None:
        self._runner = runner
        self._deterministic = deterministic
        self._scheduler = Scheduler(runner, deterministic=deterministic)
        self._scheduled: list[Request] = []
        # Guards the two below. The thread never holds it while the model runs.
        self._changed = threading.Condition()
        self._open: dict[Request, tuple[asyncio.AbstractEventLoop, Mailbox]] = {}
        self._closing = False
        self._thread = threading.Thread(target=self._serve, name="gateway-engine", daemon=True)
        self._thread.start()

    def submit(self, request: Request) -> Mailbox:
        mailbox: Mailbox = asyncio.Queue()
        with self._changed:
            if self._closing:
                raise shutting_down()
            self._open[request] = asyncio.get_running_loop(), mailbox
            self._changed.notify()
        return mailbox

    def withdraw(self, request: Request) -> None:
        """Cancel a request, unless it has ended."""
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
                requests, closing = dict(self._open), self._closing
            if closing:
                self._fail(list(requests), shutting_down())
                return
            try:
                self._catch_up(list(requests))
                self._scheduler.step()
            except BaseException as cause:  # If this thread ended, every request would hang.
                self._fail(list(requests), to_gateway_error(cause, "The engine"))
                self._start_afresh()
            else:
                self._deliver(self._scheduled)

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
            request.outbox.append(error)
        self._deliver(requests)

    def _deliver(self, requests: list[Request]) -> None:
        """Wakes each loop once, however many requests have news."""
        mail: dict[asyncio.AbstractEventLoop, Mail] = defaultdict(list)
        with self._changed:
            for request in requests:
                if request.outbox and request in self._open:
                    loop, mailbox = self._open[request]
                    mail[loop] += [(mailbox, event) for event in request.outbox]
                    if isinstance(request.outbox[-1], Usage | GatewayError):
                        del self._open[request]
                    request.outbox.clear()
        for loop, letters in mail.items():
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(_post, letters)


def _post(letters: Mail) -> None:
    for mailbox, event in letters:
        mailbox.put_nowait(event)
