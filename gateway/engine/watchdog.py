"""Knows how long each thread that works for a model has been in its step, and where."""

import ctypes
import sys
import threading
import time
import traceback
from dataclasses import dataclass

from gateway.plugins.attribution import owner_of
from gateway.settings.schema import ModelSettings


class Interrupted(BaseException):
    """Not an `Exception`, so that a loop which retries on those does not swallow it."""


@dataclass(frozen=True)
class SlowStep:
    thread: int
    began: float
    plugin: str | None
    """Its label, if a plugin's code is running."""
    stack: str


class Watchdog:
    """One loaded model's. A thread enters it for each step."""

    def __init__(self) -> None:
        self._began: dict[int, float] = {}  # By thread.

    def __enter__(self) -> None:
        self._began[threading.get_ident()] = time.monotonic()

    def __exit__(self, *_: object) -> None:
        del self._began[threading.get_ident()]

    def attached_to(self, settings: ModelSettings) -> ModelSettings:
        watched = WatchedSettings.model_construct(settings.model_fields_set, **dict(settings))
        watched._watchdog = self
        return watched

    def allow(self, seconds: float) -> None:
        """This much of the current thread's step does not count."""
        self._began[threading.get_ident()] += seconds

    def find_slow_step(self, seconds: float) -> SlowStep | None:
        for thread, began in self._began.copy().items():
            if time.monotonic() - began >= seconds and (frame := sys._current_frames().get(thread)):
                stack = "".join(traceback.format_stack(frame))
                return SlowStep(thread, began, owner_of(frame), stack)
        return None

    def interrupt(self, step: SlowStep) -> None:
        """This ends a loop in Python at once, and a blocking call only when it returns."""
        if self._began.get(step.thread) == step.began:
            thread, error = ctypes.c_ulong(step.thread), ctypes.py_object(Interrupted)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, error)


class WatchedSettings(ModelSettings):
    """What a backend is given. Its threads are made from these, and so find their watchdog."""

    _watchdog: Watchdog


def watchdog_of(settings: ModelSettings) -> Watchdog:
    return settings._watchdog if isinstance(settings, WatchedSettings) else Watchdog()
