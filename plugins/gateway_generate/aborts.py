"""Lets one request end another, by its `trace_id`."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import TypeAlias

Name: TypeAlias = tuple[int | None, str | None]
"""The API key that began a request, and its `trace_id`."""


class Aborts:
    def __init__(self) -> None:
        self._open: dict[Name, set[asyncio.Timeout]] = {}

    @asynccontextmanager
    async def scope(self, name: Name) -> AsyncIterator[None]:
        """An abort leaves the block, from wherever it waits, and raises nothing."""
        deadline = asyncio.timeout(None)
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
        """Returns how many requests it ends."""
        scopes = self._open.pop(name, set())
        for deadline in scopes:
            deadline.reschedule(0)
        return len(scopes)
