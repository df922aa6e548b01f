"""What a request waits for: a file, an encoder, its reader, or a plugin's coroutine."""

import asyncio
import contextvars
import math
import time
from collections.abc import Awaitable
from concurrent.futures import Future
from typing import Any, NamedTuple

from gateway.utils.concurrency import outcome_of


class Wait(NamedTuple):
    future: Future[Any]
    keeps_place: bool = False
    """Otherwise the request is not admitted meanwhile, and is the first to be preempted."""
    deadline: float = math.inf
    """By `time.monotonic`. The request then goes on without the result."""

    @property
    def is_over(self) -> bool:
        return self.future.done() or time.monotonic() >= self.deadline


class CallersLoop:
    """Runs a plugin's coroutines on its request's event loop, and as its request's API key."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._context = contextvars.copy_context()

    def start(self, awaitable: Awaitable[Any]) -> Future[tuple[Any, Exception | None]]:
        work = outcome_of(awaitable)
        return self._context.run(asyncio.run_coroutine_threadsafe, work, self._loop)
