"""Tells a backend that is loading a model how much memory there is, and who else will need it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from gateway.settings.schema import ModelSettings, Settings
from gateway.utils.free_memory import host_memory

_STILL_TO_LOAD = ContextVar[Sequence[ModelSettings]]("still_to_load", default=())
_RESERVED = ContextVar[int]("reserved", default=0)


@dataclass(frozen=True)
class MemoryBudget:
    available: int
    """The bytes that the host can give without swapping, within the cgroup's limit.

    What the loaded models' caches have yet to take is left out.
    """
    spare: int
    """The same, and without pushing out mapped files, such as a model's weights."""
    other_models: Sequence[ModelSettings]
    """Those that may yet be loaded beside this one."""


def memory_budget() -> MemoryBudget:
    """As it is now. Call it in `Backend.load`, once the weights are in memory."""
    memory, reserved = host_memory(), _RESERVED.get()
    available, spare = (max(each - reserved, 0) for each in (memory.available, memory.spare))
    return MemoryBudget(available, spare, _STILL_TO_LOAD.get())


@contextmanager
def loading(name: str, settings: Settings, loaded: Mapping[str, int]) -> Iterator[None]:
    """Models load in the order of the settings, so the earlier ones have their memory already.

    `loaded` has the bytes that each loaded model's cache has yet to take.
    """
    names, own, server = list(settings.models), settings.models[name], settings.server
    displaces_lazy = own.lazy and server.max_lazy_models == 1
    others = [
        model
        for at, (other, model) in enumerate(settings.models.items())
        if other != name and other not in loaded and not (model.lazy and displaces_lazy)
        if model.lazy or model.idle_seconds or at > names.index(name)
    ]
    if server.ray:  # Any replica may be put on this machine.
        others += [it for it in settings.models.values() for _ in range(it.replicas.max - 1)]
    entered, reserving = _STILL_TO_LOAD.set(others), _RESERVED.set(sum(loaded.values()))
    try:
        yield
    finally:
        _STILL_TO_LOAD.reset(entered)
        _RESERVED.reset(reserving)
