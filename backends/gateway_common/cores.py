"""How many cores this process can keep busy. An engine's threads spin, so more is far slower."""

import os
import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path


def usable_cores() -> int:
    if sys.platform == "linux":
        return linux_cores(os.sched_getaffinity(0), Path("/"))
    if sys.platform == "darwin":
        with suppress(OSError, ValueError, subprocess.CalledProcessError):
            # The performance cores: the others would hold each step back.
            return int(subprocess.check_output(["sysctl", "-n", "hw.perflevel0.physicalcpu"]))
    return max((os.cpu_count() or 2) // 2, 1)


def linux_cores(cpus: set[int], root: Path) -> int:
    """The physical cores behind `cpus`, within the container's quota."""
    topology = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    # Intel's efficiency cores would hold each step back.
    cpus = cpus & _listed(_read(root / "sys/devices/cpu_core/cpus")) or cpus
    cores = {_read(root / topology.format(cpu)) or cpu for cpu in cpus}
    return max(min([len(cores), *_quotas(root)]), 1)


def _listed(text: str) -> set[int]:
    """Such as `0-3,8`."""
    ranges = re.findall(r"(\d+)(?:-(\d+))?", text)
    return {cpu for first, last in ranges for cpu in range(int(first), int(last or first) + 1)}


def _quotas(root: Path) -> Iterator[int]:
    """The CPU limits of this process's cgroups and of their ancestors, in version 1 or 2."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        group = Path(path.lstrip("/"))
        for ancestor in (group, *group.parents):
            folder = root / "sys/fs/cgroup" / ("cpu" if controllers else "") / ancestor
            files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            match " ".join(_read(folder / name) for name in files).split():
                case [quota, period] if quota.isdigit():
                    yield int(quota) // int(period)


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
