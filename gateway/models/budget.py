"""Tells a backend that is loading a model how much memory there is, and who else will need it."""

from collections.abc import Iterator, Sequence, Set
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from gateway.settings.schema import ModelSettings, Settings
from gateway.utils.free_memory import host_memory

_STILL_TO_LOAD = ContextVar[Sequence[ModelSettings]]("still_to_load", default=())


@dataclass(frozen=True)
class MemoryBudget:
    available: int
    """The bytes that the host can give without swapping, within the cgroup's limit."""
    spare: int
    """The same, and without pushing out mapped files, such as a model's weights."""
    other_models: Sequence[ModelSettings]
    """Those that may yet be loaded beside this one."""


def memory_budget() -> MemoryBudget:
    """As it is now. Call it in `Backend.load`, once the weights are in memory."""
    memory = host_memory()
    return MemoryBudget(memory.available, memory.spare, _STILL_TO_LOAD.get())


@contextmanager
def loading(name: str, settings: Settings, loaded: Set[str]) -> Iterator[None]:
    """Models load in the order of the settings, so the earlier ones have their memory already."""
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
    entered = _STILL_TO_LOAD.set(others)
    try:
        yield
    finally:
        _STILL_TO_LOAD.reset(entered)
