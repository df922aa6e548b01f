"""The `gateway` command."""

import argparse
import logging
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from gateway.core import Gateway
from gateway.errors import StartupError
from gateway.settings.schema import DEFAULT_SOURCE
from gateway.settings.sources import Sources


def main(arguments: Sequence[str] | None = None) -> int:
    flags = _parser().parse_args(arguments)
    logging.basicConfig(format="%(levelname)s: %(message)s")
    logging.getLogger("gateway").setLevel(logging.INFO)
    try:
        with _exiting_on_sigterm():
            _serve(Sources(vars(flags)))
    except StartupError as error:
        print(f"gateway: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return 0


@contextmanager
def _exiting_on_sigterm() -> Iterator[None]:
    """By default it kills the process on the spot, with the models still loaded."""
    previous = signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


def _serve(sources: Sources) -> None:
    # FastAPI is slow to import, and `--help` has no use for it.
    from gateway.api.app import create_app
    from gateway.api.server import bind, run

    with sources.locating_errors():
        gateway = Gateway(sources.settings())
        app = create_app(gateway)
        # The port comes first, so that a taken one is reported before a long download.
        with bind(gateway.settings.server) as socket, gateway:
            run(app, socket)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="gateway", description="An OpenAI-compatible server.")
    serve = parser.add_subparsers(required=True, metavar="COMMAND").add_parser(
        "serve",
        help="serve models over HTTP",
        epilog="Flags override GATEWAY_* variables, which override the file.",
    )
    serve.add_argument(
        "source",
        nargs="?",
        metavar="SOURCE",
        help=f"a hub id, a folder, a .gguf file or hub-id:file.gguf (default: {DEFAULT_SOURCE})",
    )
    serve.add_argument("--backend", metavar="NAME", help="the engine to run it on (default: auto)")
    serve.add_argument("--config", metavar="FILE", help="a YAML file of settings")
    serve.add_argument("--host", help="the address to listen on (default: 127.0.0.1)")
    serve.add_argument("--port", help="the port to listen on (default: 8000)")
    return parser
