"""Ends a generation that outlasts its model, even where the work is in another process."""

import asyncio
import time
from typing import Any

from gateway.errors import GatewayError


class Lease:
    """Wait for the model inside it. It is entered for each event, by whichever task reads them."""

    def __init__(self) -> None:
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
