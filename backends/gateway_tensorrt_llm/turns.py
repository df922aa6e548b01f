"""Keeps two kinds of request out of each other's batches."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field


@dataclass(eq=False)
class _Group:
    kind: str
    members: int = 0
    may_run: asyncio.Event = field(default_factory=asyncio.Event)


class Turns:
    """Those of one kind run together. Once another kind waits, newcomers wait behind it."""

    def __init__(self) -> None:
        self._groups: list[_Group] = []  # The first is running.

    @asynccontextmanager
    async def take(self, kind: str) -> AsyncIterator[None]:
        groups = self._groups
        if not (group := next((it for it in groups[1:] or groups if it.kind == kind), None)):
            groups.append(group := _Group(kind))
        group.members += 1
        groups[0].may_run.set()
        try:
            await group.may_run.wait()
            yield
        finally:
            group.members -= 1
            if not group.members:
                groups.remove(group)
            if groups:
                groups[0].may_run.set()
