"""Counts a loaded model's users, and decides when its time in memory is over."""

import asyncio
import math
import time
from collections import Counter
from contextlib import suppress

from gateway.errors import GatewayError, shutting_down
from gateway.models.lease import Lease

# A model that is in another's way waits this long for clients that have stopped reading.
UNREAD_SECONDS = 5


class ModelRef:
    """A counted reference to a model in memory. Requests count while they wait for it to load."""

    task: asyncio.Task[None]

    def __init__(self) -> None:
        self.users: Counter[str] = Counter()
        self.leases: set[Lease] = set()
        self.used_at = time.monotonic()
        self.has_room = False
        self.settled = asyncio.Event()
        self.is_loaded = False
        self.failure: BaseException | None = None
        self.leave_by: float | None = None
        """Once this is set, it takes no new users."""
        self.changed = asyncio.Event()
        self.released: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        """Done when it has gone, or is hung and so not worth waiting for."""

    def leave(self, seconds: float) -> None:
        """When its users are done, or after this long."""
        self.leave_by = min(self.leave_by or math.inf, time.monotonic() + seconds)
        self.changed.set()

    def end_leases(self, error: GatewayError) -> None:
        for lease in self.leases:
            lease.end(error)
        self.leave(0)

    def release(self) -> None:
        self.has_room = False
        self.settled.set()
        if not self.released.done():
            self.released.set_result(None)

    async def last(self, idle_seconds: float | None) -> None:
        while (left := self._end(idle_seconds or math.inf) - time.monotonic()) > 0:
            self.changed.clear()
            with suppress(TimeoutError):
                await asyncio.wait_for(self.changed.wait(), left if left < math.inf else None)
        self.end_leases(shutting_down())

    def _end(self, idle_seconds: float) -> float:
        if not self.users:
            return 0 if self.leave_by else self.used_at + idle_seconds
        if self.leave_by == math.inf:  # It is in another model's way.
            return max(lease.wanted_at for lease in self.leases) + UNREAD_SECONDS
        return self.leave_by or math.inf
