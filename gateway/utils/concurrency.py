"""Concurrency without exception groups, and threads for what blocks."""

import asyncio
import threading
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Coroutine, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, asynccontextmanager
from contextvars import copy_context
from typing import Any, TypeVar

T = TypeVar("T")

MOST_READ_AHEAD = 64


async def run_all(coroutines: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Their results, in order. The first to fail cancels the others, and its error is raised."""
    waiting, tasks = deque(coroutines), []
    if len(waiting) == 1:
        return [await waiting[0]]
    try:
        async with asyncio.TaskGroup() as group:
            while waiting:
                tasks.append(group.create_task(waiting.popleft()))
                await asyncio.sleep(0)  # Started together, thousands would hold up the event loop.
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    finally:
        for coroutine in waiting:
            coroutine.close()
    return [task.result() for task in tasks]


async def interleave(streams: Sequence[AsyncIterator[T]]) -> AsyncGenerator[tuple[int, T], None]:
    """The items of all the streams as they come, each with its stream's index.

    An error in one stream, or closing the result, cancels the reading of the others.
    """
    if len(streams) == 1:
        async for only in streams[0]:
            yield 0, only
        return

    queue: asyncio.Queue[tuple[int, T] | asyncio.Task[None]] = asyncio.Queue()
    room = asyncio.Semaphore(MOST_READ_AHEAD)

    async def pump(index: int) -> None:
        async for each in streams[index]:
            await room.acquire()
            queue.put_nowait((index, each))
            await asyncio.sleep(0)

    pumps = [asyncio.create_task(pump(index)) for index in range(len(streams))]
    try:
        for task in pumps:
            task.add_done_callback(queue.put_nowait)
        for _ in pumps:
            while isinstance(item := await queue.get(), tuple):
                room.release()
                yield item
            item.result()
    finally:
        for task in pumps:
            task.cancel()
        await asyncio.gather(*pumps, return_exceptions=True)


def leave_threads_for_short_texts() -> None:
    """Long texts wait for the tokenizer on the running loop's default threads."""
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(256))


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
    thread = threading.Thread(
        target=copy_context().run, args=[hold], name="gateway-loader", daemon=True
    )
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


async def outcome_of(awaitable: Awaitable[T]) -> tuple[T | None, Exception | None]:
    """Its result, or what it raised. Only cancelling the current task raises here."""
    try:
        return await awaitable, None
    except BaseException as error:
        task = asyncio.current_task()
        if not task or task.cancelling():
            raise
        return None, _ordinary(error)


async def first_of(waits: Iterable[Coroutine[Any, Any, object]]) -> None:
    tasks = list(map(asyncio.create_task, waits))
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
