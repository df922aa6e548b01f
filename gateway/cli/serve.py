"""`gateway serve`"""

import faulthandler
import resource
import signal
from argparse import ArgumentParser, Namespace, RawDescriptionHelpFormatter
from contextlib import nullcontext, suppress

from gateway.cli.flags import SERVING_FLAGS, Commands, configured
from gateway.settings.sources import Sources
from gateway.utils.logs import log_as_json
from gateway.workers.isolated import isolate_models
from gateway.workers.ray_cluster import on_ray

ENOUGH_FILES = 2**16
EXAMPLES = """examples:
  gateway serve --all --port 11434          in place of Ollama
  gateway serve ~/models --context 8192     each model in a folder
  gateway serve owner/repository:Q4_K_M     a GGUF file from the hub
  gateway serve team.yaml                   models, keys and limits from a file

Flags override GATEWAY_* variables, which override the file."""


def add_parser(commands: Commands) -> ArgumentParser:
    return commands.add_parser(
        "serve",
        parents=[SERVING_FLAGS],
        help="serve models over HTTP",
        epilog=EXAMPLES,
        formatter_class=RawDescriptionHelpFormatter,
    )


def run(flags: Namespace) -> int:
    # Until there is a server to reload, the signal would end the process.
    hangups: list[int] = []
    signal.signal(signal.SIGHUP, lambda number, _: hangups.append(number))
    # FastAPI is slow to import, and `--help` has no use for it.
    from gateway.api.server import Server, bind

    if not faulthandler.is_enabled():
        faulthandler.enable(2)
    _allow_more_files()
    with configured(flags, will_listen=True) as gateway:
        settings = gateway.settings.server
        if settings.log_format == "json":
            log_as_json()
        isolate_models(gateway)
        server = Server(gateway, lambda: Sources(vars(flags)))
        cluster = on_ray(gateway, settings.ray) if settings.ray else nullcontext()
        signal.signal(signal.SIGHUP, server.handle_hangup)
        if hangups:
            server.handle_hangup(signal.SIGHUP, None)
        with bind(settings) as socket, cluster:
            server.serve_on(socket)
    return 0


def _allow_more_files() -> None:
    """Each connection is one, and the usual soft limit is 1,024, or 256 on a Mac."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = ENOUGH_FILES if hard == resource.RLIM_INFINITY else min(hard, ENOUGH_FILES)
    if 0 < soft < wanted:
        with suppress(ValueError):  # The system has a lower limit of its own.
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
