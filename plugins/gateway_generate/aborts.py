"""Lets one request end another, by its `trace_id`."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import TypeAlias

Name: TypeAlias = tuple[str | None, str | None]
"""The API key that began a request, and its `trace_id`."""
MOST_REMEMBERED = 1024


class Aborts:
    def __init__(self) -> None:
        self._open: dict[Name, set[asyncio.Timeout]] = {}
        self._aborted_at: dict[Name, float] = {}  # For requests whose bodies are still being read.

    @asynccontextmanager
    async def scope(self, name: Name, arrived_at: float) -> AsyncIterator[None]:
        """An abort leaves the block, from wherever it waits, and raises nothing."""
        is_late = self._aborted_at.get(name, arrived_at) > arrived_at
        deadline = asyncio.timeout(0 if is_late else None)
        scopes = self._open.setdefault(name, set())
        try:
            async with deadline:
                scopes.add(deadline)
                yield
        except TimeoutError:
            if not deadline.expired():
                raise
        finally:
            scopes.discard(deadline)
            if not scopes and self._open.get(name) is scopes:
                del self._open[name]

    def abort(self, name: Name) -> int:
        """Returns how many requests it ends, of those that have started."""
        self._aborted_at.pop(name, None)
        self._aborted_at[name] = time.monotonic()
        if len(self._aborted_at) > MOST_REMEMBERED:
            del self._aborted_at[next(iter(self._aborted_at))]
        scopes = self._open.pop(name, set())
        for deadline in scopes:
            if not deadline.expired():
                deadline.reschedule(0)
        return len(scopes)
