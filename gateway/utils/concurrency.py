"""Concurrency without exception groups, and without executors."""

import asyncio
import threading
from collections.abc import AsyncIterator, Coroutine, Iterable
from concurrent.futures import Future
from contextlib import AbstractContextManager, asynccontextmanager
from typing import Any, TypeVar

T = TypeVar("T")


async def run_all(coroutines: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Their results, in order. The first to fail cancels the others, and its error is raised."""
    waiting = list(coroutines)
    if len(waiting) == 1:
        return [await waiting[0]]
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(coroutine) for coroutine in waiting]
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return [task.result() for task in tasks]


@asynccontextmanager
async def on_a_thread(context: AbstractContextManager[object]) -> AsyncIterator[None]:
    """Enters and leaves a context that blocks. If cancelled, it leaves once it has entered."""
    entered, left, leave = Future[None](), Future[None](), threading.Event()

    def hold() -> None:
        try:
            with context:
                entered.set_result(None)
                leave.wait()
        except BaseException as error:
            (left if entered.done() else entered).set_exception(_ordinary(error))
        else:
            left.set_result(None)

    for future in (entered, left):
        future.set_running_or_notify_cancel()
    # A daemon, unlike an executor's thread, lets Ctrl-C end a download.
    thread = threading.Thread(target=hold, name="gateway-loader", daemon=True)
    thread.start()
    try:
        await asyncio.wrap_future(entered)
        try:
            yield
        finally:
            leave.set()
            await asyncio.wrap_future(left)
            thread.join()
    finally:
        leave.set()


def _ordinary(error: BaseException) -> Exception:
    """A library's `sys.exit` would stop the event loop, and a Rust panic would pass unseen."""
    if isinstance(error, Exception):
        return error
    wrapped = RuntimeError(repr(error))
    wrapped.__cause__ = error
    return wrapped
