"""Ends a generation that outlasts its model, even where the work is in another process."""

import asyncio
from typing import Any

from gateway.errors import shutting_down


class Lease:
    """Wait for the model inside it. It is entered for each event, by whichever task reads them."""

    def __init__(self) -> None:
        self._is_over = False
        self._waiter: asyncio.Task[Any] | None = None

    def end(self) -> None:
        self._is_over = True
        if self._waiter:
            self._waiter.cancel()

    def __enter__(self) -> None:
        if self._is_over:
            raise shutting_down()
        self._waiter = asyncio.current_task()

    def __exit__(self, *_: object) -> None:
        waiter, self._waiter = self._waiter, None
        # If something else has cancelled it too, that goes on.
        if self._is_over and waiter and not waiter.uncancel():
            raise shutting_down() from None
