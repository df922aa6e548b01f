"""One time that a model spends in memory: its phase, its users, and when it is over.

waiting ─▶ loading ─▶ serving ─▶ unloading ─▶ gone
   └──────────┴───────── it fails ─────────────▲
"""

import asyncio
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Literal, TypeAlias

from gateway.engine.watchdog import Watchdog
from gateway.errors import GatewayError, shutting_down
from gateway.model import State
from gateway.models.lease import Lease, Leases

Phase: TypeAlias = Literal["waiting", "loading", "serving", "unloading", "gone"]

# A model that is in another's way waits this long for clients that have stopped reading.
UNREAD_SECONDS = 5


class Lifecycle:
    def __init__(self, leases: Leases, phase: Phase = "gone") -> None:
        self.phase = phase
        self.watchdog = Watchdog()
        self.has_loaded = False
        self.memory_bytes = 0
        """Its weights and its full KV cache, which it holds until it has gone."""
        self.cause: BaseException | None = None
        """Why it did not load, or hung."""
        self.outage: GatewayError | None = None
        """Set while it is hung, or its process is being replaced. Requests get this at once."""
        self.used_at = time.monotonic()
        self.leave_by: float | None = None
        """Once this is set, it takes no new users."""
        self.settled = asyncio.Event()
        """Set when it has loaded, or never will."""
        self.released = asyncio.Event()
        """Set when it has gone, or is hung and so not worth waiting for."""
        self._leases = leases
        self._changed = asyncio.Event()

    @property
    def state(self) -> State:
        if self.cause or self.outage:
            return "failed"
        if self.phase in ("waiting", "loading"):
            return "loading"
        return "loaded" if self.phase == "serving" else "unloaded"

    @property
    def takes_room(self) -> bool:
        return self.phase != "waiting" and not self.released.is_set()

    @property
    def is_used(self) -> bool:
        return any(self.users())

    def users(self) -> Iterator[Lease]:
        """With those that wait for it to load."""
        return (lease for lease in self._leases if lease.granted_by is self)

    @contextmanager
    def granting(self, lease: Lease) -> Iterator[None]:
        lease.granted_by = self
        try:
            yield
        finally:
            lease.granted_by = None
            self.used_at = time.monotonic()
            self._changed.set()

    async def serve(self, idle_seconds: float | None) -> None:
        """Returns when it is time to unload."""
        self.phase, self.has_loaded, self.used_at = "serving", True, time.monotonic()
        self.settled.set()
        while (left := self._end(idle_seconds or math.inf) - time.monotonic()) > 0:
            self._changed.clear()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), left if left < math.inf else None)
        self._end_leases(shutting_down())
        self.phase = "unloading"

    def leave(self, seconds: float) -> None:
        """When its users are done, or after this long."""
        self.leave_by = min(self.leave_by or math.inf, time.monotonic() + seconds)
        self._changed.set()

    def hang(self, error: GatewayError) -> None:
        self.cause = self.outage = error
        self._end_leases(error)
        self._release()

    def end(self) -> None:
        self.phase, self.outage = "gone", None
        self._release()

    def _release(self) -> None:
        self.settled.set()
        self.released.set()

    def _end_leases(self, error: GatewayError) -> None:
        for lease in self.users():
            lease.end(error)
        self.leave(0)

    def _end(self, idle_seconds: float) -> float:
        if not self.is_used:
            return 0 if self.leave_by else self.used_at + idle_seconds
        if self.leave_by == math.inf:  # It is in another model's way.
            return max(lease.wanted_at for lease in self.users()) + UNREAD_SECONDS
        return self.leave_by or math.inf
