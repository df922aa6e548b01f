"""Tells a backend that is loading a model how much memory there is, and who else will need it."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from gateway.errors import StartupError, spell_size
from gateway.settings.schema import ModelSettings, Settings
from gateway.utils.free_memory import host_memory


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


@dataclass(frozen=True)
class Load:
    """The circumstances of one load. Its numbers are bytes of the models that are in memory."""

    other_models: Sequence[ModelSettings] = ()
    weights: int = 0
    reserved: int = 0
    """What their caches have yet to take."""
    reclaimable: int = 0
    """What those that may be unloaded would give back."""
    is_download: bool = False
    """If so, nothing has to be unloaded yet."""


class MemoryShortageError(StartupError):
    """Its message names no path, so a client may read it."""


class RoomWantedError(Exception):
    """Unload another model, and try again."""


_LOAD = ContextVar[Load]("load")


def memory_budget() -> MemoryBudget:
    """As it is now. Call it in `Backend.load`, once the weights are in memory."""
    memory, load = host_memory(), _LOAD.get(Load())
    available, spare = (max(each - load.reserved, 0) for each in (memory.available, memory.spare))
    return MemoryBudget(available, spare, load.other_models)


def require_memory(
    least: int, usual: int, advise: Callable[[int], str] = lambda _: "", *, gpu_bytes: int = 0
) -> None:
    """Call it in `Backend.load`, before anything large is fetched or read.

    Lazy models are unloaded until there are `usual` bytes. With under `least`, the load is refused,
    and `advise` says what would fit in the bytes that are free. `gpu_bytes` are free on GPUs.
    """
    load, budget = _LOAD.get(Load()), memory_budget()
    # The weights of loaded models count as available, since they could be read from disk again.
    free = max(budget.spare, budget.available - load.weights) + gpu_bytes
    if sys.platform == "darwin":  # It compresses what others hold, and its GPU has no more.
        free = host_memory().total - load.weights
    free += load.reclaimable
    if least > free:
        problem = f"it needs {spell_size(least)} of memory, and {spell_size(free)} is free."
        raise MemoryShortageError(f"{problem} {advise(free)}".strip())
    if load.reclaimable and not load.is_download and usual > (gpu_bytes or budget.spare):
        raise RoomWantedError


def still_to_load(name: str, settings: Settings, loaded: Sequence[str]) -> list[ModelSettings]:
    """Models load in the order of the settings, so the earlier ones have their memory already."""
    names, own = list(settings.models), settings.models[name]
    others = [
        model
        for at, (other, model) in enumerate(settings.models.items())
        # One lazy model gives way to another, so it need leave no room.
        if other != name and other not in loaded and not (model.lazy and own.lazy)
        if model.lazy or model.idle_seconds or at > names.index(name)
    ]
    if settings.server.ray:  # Any replica may be put on this machine.
        others += [it for it in settings.models.values() for _ in range(it.replicas.max - 1)]
    return others


@contextmanager
def loading(load: Load) -> Iterator[None]:
    entered = _LOAD.set(load)
    try:
        yield
    finally:
        _LOAD.reset(entered)
