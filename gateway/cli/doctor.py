"""`gateway doctor`"""

import platform
from argparse import ArgumentParser, Namespace
from importlib.metadata import version

from gateway.backend import Backend
from gateway.cli.flags import CONFIG_FLAGS, Commands, configured


def add_parser(commands: Commands) -> ArgumentParser:
    return commands.add_parser(
        "doctor", parents=[CONFIG_FLAGS], help="say which engines and devices work here"
    )


def run(flags: Namespace) -> int:
    with configured(flags) as gateway:
        machine = f"Python {platform.python_version()}, {platform.system()} {platform.machine()}"
        print(f"pluggable-gateway {version('pluggable-gateway')}, {machine}", flush=True)
        for name, backend in gateway.backends.items():
            print(f"{name:14}{_verdict(backend)}".rstrip(), flush=True)
    return 0


def _verdict(backend: Backend) -> str:
    try:
        missing = backend.missing()
        return f"no   {missing}" if missing else f"yes  {backend.devices()}"
    except Exception as error:  # An engine can fail to import in any way.
        return f"no   it is installed, and fails with {error!r}"
