"""Knows how long each thread that works for a model has been in its step, and where."""

import ctypes
import sys
import threading
import time
import traceback
from dataclasses import dataclass

from gateway.plugins.attribution import owner_of
from gateway.settings.schema import ModelSettings

# By thread. A model is known by its settings, since those are all that its backend is given.
_steps: dict[int, tuple[ModelSettings, float]] = {}


class Watched:
    """Enter it for each step."""

    def __init__(self, settings: ModelSettings, grace: float = 0) -> None:
        """A step's first `grace` seconds do not count."""
        self._settings, self._grace = settings, grace

    def __enter__(self) -> None:
        _steps[threading.get_ident()] = self._settings, time.monotonic() + self._grace

    def __exit__(self, *_: object) -> None:
        del _steps[threading.get_ident()]


class Interrupted(BaseException):
    """Not an `Exception`, so that a loop which retries on those does not swallow it."""


@dataclass(frozen=True)
class SlowStep:
    thread: int
    began: float
    plugin: str | None
    """Its label, if a plugin's code is running."""
    stack: str

    def interrupt(self) -> None:
        """This ends a loop in Python at once, and a blocking call only when it returns."""
        if _steps.get(self.thread, (None, None))[1] == self.began:
            thread, error = ctypes.c_ulong(self.thread), ctypes.py_object(Interrupted)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, error)


def find_slow_step(settings: ModelSettings, seconds: float) -> SlowStep | None:
    """One of this model's that has lasted that long."""
    for thread, (owner, began) in _steps.copy().items():
        is_slow = owner is settings and time.monotonic() - began >= seconds
        if is_slow and (frame := sys._current_frames().get(thread)):
            return SlowStep(thread, began, owner_of(frame), "".join(traceback.format_stack(frame)))
    return None
