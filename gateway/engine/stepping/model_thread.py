"""A thread for the blocking work of a `Generator`."""

import threading
from collections.abc import Callable
from concurrent.futures import Executor, Future
from functools import partial
from queue import SimpleQueue
from typing import Any, ParamSpec, TypeVar

from gateway.engine.watchdog import watchdog_of
from gateway.errors import shutting_down
from gateway.settings.schema import ModelSettings

P = ParamSpec("P")
T = TypeVar("T")


class ModelThread(Executor):
    """Makes one call at a time, under the model's watchdog. A hung one cannot hold up an exit."""

    def __init__(self, settings: ModelSettings) -> None:
        """`settings` are those that the backend was given."""
        self._watchdog = watchdog_of(settings)
        self._calls: SimpleQueue[tuple[Future[Any], Callable[[], object]] | None] = SimpleQueue()
        self._lock = threading.Lock()
        self._is_shut = self._cancels = False
        self._thread = threading.Thread(target=self._serve, name="gateway-model", daemon=True)

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        with self._lock:
            if self._is_shut:
                raise shutting_down()
            if not self._thread.ident:
                self._thread.start()
            self._calls.put((future := Future[T](), partial(fn, *args, **kwargs)))
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        with self._lock:
            self._is_shut, self._cancels = True, cancel_futures
            self._calls.put(None)
        if wait and self._thread.ident:
            self._thread.join()

    def _serve(self) -> None:
        while call := self._calls.get():
            self._run(*call)
            del call  # Or it would keep its request while it waits for the next.

    def _run(self, future: Future[Any], work: Callable[[], object]) -> None:
        if self._cancels:
            future.cancel()
        if future.set_running_or_notify_cancel():
            try:
                with self._watchdog:
                    result = work()
            except BaseException as error:
                future.set_exception(error)
            else:
                future.set_result(result)
