"""Who is using a model, or waiting to."""

import asyncio
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from gateway.context import current_request
from gateway.errors import GatewayError
from gateway.generation import Generation


class Lease:
    """One generation's claim on a model, or one load's.

    Wait for the model inside it, so that the generation ends if the model goes. It is entered for
    each event, by whichever task reads them.
    """

    def __init__(self, generation: Generation | None = None) -> None:
        self.generation = generation
        self.context = current_request()
        self.request_id = generation.request_id if generation else ""
        self.began = time.monotonic()
        self.tokens = 0
        self.granted_by: object = None
        """The `Lifecycle` that it keeps from ending."""
        self._error: GatewayError | None = None
        self._waiter: asyncio.Task[Any] | None = None
        self._left_at: float | None = None
        self._interruption: asyncio.Handle | None = None
        self._has_interrupted = False

    @property
    def wanted_at(self) -> float:
        """When its reader last waited for the model. One whose client does not read never does."""
        return time.monotonic() if self._waiter or self._left_at is None else self._left_at

    def end(self, error: GatewayError) -> None:
        """Events that are ready can still be read. Any wait for more raises the error."""
        if not self._error:
            self._error = error
            self._interrupt()

    def __enter__(self) -> None:
        self._waiter = asyncio.current_task()
        if self._error:
            self._interruption = asyncio.get_running_loop().call_soon(self._interrupt)

    def __exit__(self, *_: object) -> None:
        waiter, self._waiter, self._left_at = self._waiter, None, time.monotonic()
        if not self._error:
            return
        if self._interruption:
            self._interruption.cancel()
        was_interrupted, self._has_interrupted = self._has_interrupted, False
        # If something else has cancelled it too, that goes on.
        if was_interrupted and waiter and not waiter.uncancel():
            raise self._error from None

    def _interrupt(self) -> None:
        self._has_interrupted = bool(self._waiter and self._waiter.cancel())

    def is_beside(self, other: "Lease") -> bool:
        """Whether both are one request's: a batch's prompts, or a reply and its plugin's query."""
        return other is not self and (
            other.context is self.context or (other.request_id == self.request_id != "")
        )


class Leases:
    """One model's."""

    def __init__(self) -> None:
        self._all: dict[Lease, None] = {}

    def __iter__(self) -> Iterator[Lease]:
        return iter(self._all)

    @contextmanager
    def adding(self, lease: Lease, max_requests: int) -> Iterator[None]:
        if lease.generation and len(self._all) >= max_requests:
            self._require_room(lease, max_requests)
        self._all[lease] = None
        try:
            yield
        finally:
            del self._all[lease]

    def _require_room(self, lease: Lease, most: int) -> None:
        """A full queue still takes a key that has under its share, so none can lock others out."""
        if any(map(lease.is_beside, reversed(self._all))):
            return
        requests = {(it.context.caller, it.request_id) for it in self._all if it.generation}
        by_caller = Counter(caller for caller, _ in requests)
        share = most / len({lease.context.caller, *by_caller})
        if len(requests) >= most and by_caller[lease.context.caller] >= share:
            message = (
                f"The model's queue is full, at its max_requests of {most}. Try again shortly."
            )
            raise GatewayError(message, code="queue_full", status=429)
