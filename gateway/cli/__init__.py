"""The `gateway` command."""

import argparse
import shlex
import signal
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext

from gateway.api.known_fields import BOOKKEEPING, FEATURES
from gateway.api.openai.chat import ChatRequest
from gateway.api.openai.completions import CompletionRequest
from gateway.cli.logs import log_as_json, log_as_text
from gateway.cli.reports import diagnosis, effective_settings
from gateway.cli.scaffold import write_plugin
from gateway.core import Core
from gateway.errors import StartupError
from gateway.settings.schema import DEFAULT_SOURCE
from gateway.settings.sources import Sources
from gateway.workers.front import on_ray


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


@contextmanager
def _exiting_on_sigterm() -> Iterator[None]:
    """By default it kills the process on the spot, with the models still loaded."""
    previous = signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


@contextmanager
def _configured(flags: argparse.Namespace) -> Iterator[Core]:
    sources = Sources(vars(flags))
    with sources.locating_errors():
        yield Core(sources.settings())


def _serve(flags: argparse.Namespace) -> int:
    # FastAPI is slow to import, and `--help` has no use for it.
    from gateway.api.server import Server, bind

    with _configured(flags) as gateway:
        settings = gateway.settings.server
        if settings.log_format == "json":
            log_as_json()
        server = Server(gateway)
        cluster = on_ray(gateway, settings.ray) if settings.ray else nullcontext()
        with bind(settings) as socket, cluster:
            server.serve_on(socket)
    return 0


def _check(flags: argparse.Namespace) -> int:
    from gateway.testing.conformance import run_checks  # No other command needs the suite.

    outcomes: Counter[str] = Counter()
    with _configured(flags) as gateway:
        for plan in gateway.plans.values():
            for result in run_checks(plan, flags.tolerance):
                print(result, flush=True)
                outcomes[result.outcome] += 1
    print(f"{outcomes['pass']} passed, {outcomes['fail']} failed, {outcomes['skip']} skipped")
    return 1 if outcomes["fail"] else 0


def _doctor(flags: argparse.Namespace) -> int:
    with _configured(flags) as gateway:
        for line in diagnosis(gateway.backends):
            print(line, flush=True)
    return 0


def _print_config(flags: argparse.Namespace) -> int:
    from gateway.api.app import create_app

    flags.config = flags.file or flags.config
    with _configured(flags) as gateway:
        create_app(gateway)
        print(effective_settings(gateway), end="")
    return 0


def _list_plugins(flags: argparse.Namespace) -> int:
    from gateway.api.app import create_app

    with _configured(flags) as gateway:
        create_app(gateway)  # It finds the plugins that clash with a route.
        owners = [pair for each in gateway.fields.values() for pair in each.owners.items()]
        for name, found in gateway.plugins.found.items():
            print(f"{name} ({found.origin}){': off' if found.section is None else ''}")
            if found.section is not None:
                print("  hooks: ", ", ".join(gateway.plugins.hooks_of(name)))
            if fields := dict.fromkeys(field for field, owner in owners if owner == name):
                print("  fields:", ", ".join(fields))
    return 0


def _new_plugin(flags: argparse.Namespace) -> int:
    gateway = Core(Sources({}).settings())
    taken = {*BOOKKEEPING, *FEATURES, *ChatRequest.model_fields, *CompletionRequest.model_fields}
    taken.update(gateway.plugins.found, *(each.owners for each in gateway.fields.values()))
    folder, python = write_plugin(flags.name, taken), shlex.quote(sys.executable)
    print(f"Wrote {folder}/. To install it and run its tests:")
    print(f"  {python} -m pip install --editable ./{folder} pytest openai")
    print(f"  {python} -m pytest {folder}")
    return 0


def parse_arguments(arguments: Sequence[str] | None) -> argparse.Namespace:
    config = argparse.ArgumentParser(add_help=False)
    config.add_argument("--config", metavar="FILE", help="a YAML file of settings")
    model = argparse.ArgumentParser(add_help=False, parents=[config])
    model.add_argument(
        "source",
        nargs="?",
        metavar="SOURCE",
        help="a hub id, a folder, a .gguf file, hub-id:file.gguf or a URL "
        f"(default: {DEFAULT_SOURCE})",
    )
    model.add_argument("--backend", metavar="NAME", help="the engine to run it on (default: auto)")

    parser = argparse.ArgumentParser(prog="gateway", description="An OpenAI-compatible server.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    serve = commands.add_parser(
        "serve",
        parents=[model],
        help="serve models over HTTP",
        epilog="Flags override GATEWAY_* variables, which override the file.",
    )
    serve.set_defaults(command=_serve)
    serve.add_argument("--host", help="the address to listen on (default: 127.0.0.1)")
    serve.add_argument("--port", help="the port to listen on (default: 8000)")
    serve.add_argument(
        "--ray",
        metavar="CLUSTER",
        help="run the models on Ray Serve: local, auto, or a cluster's address",
    )

    show = commands.add_parser(
        "config", parents=[config], help="check the settings and print them, without secrets"
    )
    show.set_defaults(command=_print_config)
    show.add_argument("file", nargs="?", metavar="FILE", help="the same as --config")

    doctor = commands.add_parser(
        "doctor", parents=[config], help="say which engines and devices work here"
    )
    doctor.set_defaults(command=_doctor)

    check = commands.add_parser(
        "check",
        parents=[model],
        help="hold a model's backend to the conformance suite",
        epilog="The last checks fill the cache and the context, which takes minutes on a CPU.",
    )
    check.set_defaults(command=_check)
    check.add_argument(
        "--tolerance",
        type=float,
        metavar="LOGPROB",
        help="how far two logprobs may differ (default: what the backend declares)",
    )

    plugins = commands.add_parser(
        "plugins", parents=[config], help="list the plugins, with their hooks and fields"
    )
    plugins.set_defaults(command=_list_plugins)

    new_plugin = commands.add_parser("new-plugin", help="write a plugin's package, to start from")
    new_plugin.set_defaults(command=_new_plugin)
    new_plugin.add_argument("name", metavar="NAME", help="of the plugin, and of its new folder")
    return parser.parse_args(arguments)
