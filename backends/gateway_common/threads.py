"""Keeps loading from slowing every later pass."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import copy_context
from typing import TypeVar

T = TypeVar("T")


def on_a_temporary_thread(load: Callable[[], T]) -> T:
    """OpenMP keeps a team for each living thread that used it.

    With more threads in teams than cores, it sleeps at every barrier where it would have spun.
    """
    result: Future[T] = Future()

    def run() -> None:
        try:
            result.set_result(load())
        except BaseException as error:
            result.set_exception(error)

    threading.Thread(target=copy_context().run, args=[run], daemon=True).start()
    return result.result()
