"""The `gateway` command. Each subcommand is a module with `add_parser` and `run`."""

import argparse
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from gateway.cli import check, config, doctor, new_plugin, plugins, serve
from gateway.errors import StartupError
from gateway.utils.logs import log_as_text

COMMANDS = (serve, config, doctor, check, plugins, new_plugin)


def main(arguments: Sequence[str] | None = None) -> int:
    flags = parse_arguments(arguments)
    log_as_text()
    try:
        with _exiting_on_sigterm():
            status: int = flags.command(flags)
    except StartupError as error:
        print(f"gateway: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return status


def parse_arguments(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="gateway", description="An OpenAI-compatible server.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in COMMANDS:
        command.add_parser(commands).set_defaults(command=command.run)
    return parser.parse_args(arguments)


@contextmanager
def _exiting_on_sigterm() -> Iterator[None]:
    """By default it kills the process on the spot, with the models still loaded."""
    previous = signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
