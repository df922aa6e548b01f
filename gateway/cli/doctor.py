"""`gateway doctor`"""

import os
import platform
import shutil
from argparse import ArgumentParser, Namespace
from importlib.metadata import version
from pathlib import Path

from gateway.backend import Backend
from gateway.cli.flags import CONFIG_FLAGS, Commands, configured
from gateway.errors import spell_size
from gateway.settings.schema import cache_directory, state_directory
from gateway.utils.free_memory import host_memory


def add_parser(commands: Commands) -> ArgumentParser:
    return commands.add_parser(
        "doctor",
        parents=[CONFIG_FLAGS],
        help="show the memory, the disk and the engines that work here",
    )


def run(flags: Namespace) -> int:
    with configured(flags) as gateway:
        machine = f"Python {platform.python_version()}, {platform.system()} {platform.machine()}"
        print(f"pluggable-gateway {version('pluggable-gateway')}, {machine}", flush=True)
        _print_room()
        for name, backend in gateway.backends.items():
            print(f"{name:14}{_verdict(backend)}".rstrip(), flush=True)
    return 0


def _print_room() -> None:
    from huggingface_hub import constants  # It is slow to import.

    memory = host_memory()
    print(f"{'memory':14}{spell_size(memory.available)} free of {spell_size(memory.total)}")
    places = {
        "downloads": Path(constants.HF_HUB_CACHE),
        "cache": cache_directory(),
        "state": state_directory(),
    }
    for name, folder in places.items():
        disk = shutil.disk_usage(next(it for it in (folder, *folder.parents) if os.path.isdir(it)))
        print(f"{name:14}{spell_size(disk.free)} free on disk, in {folder}", flush=True)


def _verdict(backend: Backend) -> str:
    try:
        missing = backend.missing()
        return f"no   {missing}" if missing else f"yes  {backend.devices()}"
    except Exception as error:  # An engine can fail to import in any way.
        return f"no   it is installed, and fails with {error!r}"
