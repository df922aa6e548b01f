"""Backpressure for a producer that cannot wait: another thread, or another process."""

import asyncio
from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

T = TypeVar("T")

MOST_UNREAD = 512


class FlowQueue(Generic[T]):
    """Never refuses an item, but asks its producer to pause while it is full. For one loop."""

    def __init__(self, set_paused: Callable[[bool], None]) -> None:
        self.loop = asyncio.get_running_loop()
        self._set_paused = set_paused
        self._items: list[T] = []
        self._waiter: asyncio.Future[None] | None = None

    def put(self, items: Iterable[T]) -> None:
        had_room = len(self._items) < MOST_UNREAD
        self._items += items
        if had_room and len(self._items) >= MOST_UNREAD:
            self._set_paused(True)
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    async def take(self) -> list[T]:
        """All that it holds, once that is something."""
        while not self._items:
            self._waiter = self.loop.create_future()
            await self._waiter
        items, self._items = self._items, []
        if len(items) >= MOST_UNREAD:
            self._set_paused(False)
        return items
