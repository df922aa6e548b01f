"""Backpressure for a producer that cannot wait: another thread, or another process."""

import asyncio
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Generic, TypeVar

T = TypeVar("T")

MOST_UNREAD = 512


class FlowQueue(Generic[T]):
    """Never refuses an item, but asks its producer to pause while it is full. For one reader."""

    def __init__(self, set_paused: Callable[[bool], None]) -> None:
        self.loop = asyncio.get_running_loop()
        self._set_paused = set_paused
        self._items: list[T] = []
        self._is_closed = False
        self._waiter: asyncio.Future[None] | None = None
        self._wanted = 1

    def put(self, items: Iterable[T]) -> None:
        had_room = len(self._items) < MOST_UNREAD
        self._items += items
        if had_room and len(self._items) >= MOST_UNREAD:
            self._set_paused(True)
        if len(self._items) >= self._wanted:
            self._wake()

    def close(self) -> None:
        self._is_closed = True
        self._wake()

    async def take(self) -> list[T]:
        """All that it holds, once that is something. Nothing, once it is closed and empty."""
        await self._wait_for(1)
        items, self._items = self._items, []
        if len(items) >= MOST_UNREAD:
            self._set_paused(False)
        return items

    async def fill(self, seconds: float) -> None:
        """Waits until it is full or closed, or for this long."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._wait_for(MOST_UNREAD)

    async def _wait_for(self, count: int) -> None:
        if len(self._items) < count and not self._is_closed:
            self._wanted, self._waiter = count, self.loop.create_future()
            await self._waiter

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)
