"""How much memory this process can still take without swapping, within its cgroup's limit."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

# The files of a limit and of its use, and the keys of the page cache and of its mapped part.
CGROUP_V1 = "memory.limit_in_bytes", "memory.usage_in_bytes", "total_cache", "total_mapped_file"
CGROUP_V2 = "memory.max", "memory.current", "file", "file_mapped"


@dataclass(frozen=True)
class HostMemory:
    total: int
    available: int
    """What can be had without swapping."""
    spare: int
    """The same, and without pushing out mapped files, such as a model's weights."""


def host_memory(root: Path = Path("/")) -> HostMemory:
    system = psutil.virtual_memory()
    mapped = _figures(root / "proc/meminfo").get("Mapped:", 0) * 1024
    bounds = [(system.total, system.available, system.available - mapped), *_cgroups(root)]
    return HostMemory(*(max(min(each), 0) for each in zip(*bounds, strict=True)))


def _cgroups(root: Path) -> Iterator[tuple[int, int, int]]:
    """Those of this process, and their ancestors, that have a limit."""
    for line in _lines(root / "proc/self/cgroup"):
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        limit_file, use_file, cache_key, mapped_key = CGROUP_V1 if controllers else CGROUP_V2
        group = Path(path.lstrip("/"))
        for ancestor in (group, *group.parents):
            folder = root / "sys/fs/cgroup" / ("memory" if controllers else "") / ancestor
            # Past `memory.high`, a process is slowed to a crawl.
            limits = _lines(folder / limit_file) + _lines(folder / "memory.high")
            match sorted(int(each) for each in limits if each.isdigit()), _lines(folder / use_file):
                case [limit, *_], [used]:
                    figures = _figures(folder / "memory.stat")
                    # Shared memory counts as cache, but only swap can take it.
                    shared = figures.get("total_shmem" if controllers else "shmem", 0)
                    available = limit - int(used) + figures.get(cache_key, 0) - shared
                    yield limit, available, available - figures.get(mapped_key, 0)


def _figures(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value, *_ in map(str.split, _lines(path))}


def _lines(path: Path) -> list[str]:
    with suppress(OSError):
        return path.read_text().splitlines()
    return []
