"""The `gateway` command. Each subcommand is a module with `add_parser` and `run`."""

import argparse
import logging
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.metadata import entry_points, version

from gateway.cli import (
    batch,
    chat,
    check,
    config,
    connect,
    doctor,
    models,
    new_plugin,
    plugins,
    ps,
    pull,
    rm,
    serve,
    service,
    usage,
)
from gateway.errors import StartupError, nearest
from gateway.plugins.manager import starting
from gateway.utils.logs import log_as_text

COMMANDS = (
    serve,
    chat,
    connect,
    ps,
    usage,
    batch,
    pull,
    models,
    rm,
    service,
    config,
    doctor,
    check,
    plugins,
    new_plugin,
)
OLLAMAS_COMMANDS = {"run": "chat", "list": "models", "ls": "models"}
EXAMPLES = """examples:
  gateway chat                       talk to a small model, which it downloads
  gateway models                     list the models here, with Ollama's and LM Studio's
  gateway serve --all                serve them all at http://127.0.0.1:8000/v1
  gateway serve smollm2:135m         serve one of Ollama's
  gateway serve HuggingFaceTB/SmolLM2-1.7B-Instruct --quantization q4
  gateway transcribe talk.mp3        turn speech into text

`gateway COMMAND --help` says more."""


def main(arguments: Sequence[str] | None = None) -> int:
    flags = parse_arguments(arguments)
    log_as_text()
    level = getattr(flags, "log_level", None) or ("warning" if "is_quiet" in flags else "info")
    logging.getLogger("gateway").setLevel(level.upper())
    # Libraries read these as they are imported. A bar for a moment's work is only noise.
    os.environ.setdefault("TQDM_DELAY", "1")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        with _exiting_on_sigterm():
            status: int = flags.command(flags)
    except StartupError as error:
        print(f"gateway: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # As after `| head`. Python would flush once more as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return status


def parse_arguments(arguments: Sequence[str] | None) -> argparse.Namespace:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    parser = argparse.ArgumentParser(
        prog="gateway",
        description="Serves language models through OpenAI's, Anthropic's and Ollama's APIs.",
        epilog=EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "--version", action="version", version=f"gateway {version('pluggable-gateway')}"
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in COMMANDS:
        command.add_parser(commands).set_defaults(command=command.run)
    for entry in entry_points(group="gateway.commands"):
        if entry.name not in commands.choices:
            commands.add_parser(entry.name, help=f"from {entry.dist and entry.dist.name}")
            if arguments[:1] == [entry.name]:  # It reads its own arguments.
                return argparse.Namespace(command=_run_added, entry=entry, rest=arguments[1:])
    first = next(iter(arguments), "--help")
    if first not in commands.choices and not first.startswith("-"):
        match = OLLAMAS_COMMANDS.get(first) or nearest(first, commands.choices)
        hint = f"Did you mean '{match}'?" if match else "`gateway --help` lists them."
        parser.error(f"there is no command '{first}'. {hint}")
    return parser.parse_args(arguments or [first], argparse.Namespace(arguments=arguments[1:]))


def _run_added(flags: argparse.Namespace) -> int:
    with starting(flags.entry.name):
        command = flags.entry.load()
    return int(command(flags.rest) or 0)


@contextmanager
def _exiting_on_sigterm() -> Iterator[None]:
    """By default it kills the process on the spot, with the models still loaded."""
    previous = signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
