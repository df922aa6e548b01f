"""`gateway batch`. Each line goes through the server's own routes, with no socket."""

import asyncio
import signal
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from pydantic_core import to_json

from gateway.batching import BatchClient, BatchRequest
from gateway.cli.batch_files import read_lines, resuming
from gateway.cli.flags import RUNNING_FLAGS, Commands, configured
from gateway.core import Core
from gateway.errors import RequestError, StartupError
from gateway.pipeline.loop_thread import most_at_once
from gateway.utils.concurrency import run_all
from gateway.workers.isolated import isolate_models

Json = dict[str, Any]
MOST_MODELS = 256
# A line that gets a 429 is sent again, until the server has taken none for this long.
PATIENCE_SECONDS = 300


def add_parser(commands: Commands) -> ArgumentParser:
    parser = commands.add_parser(
        "batch",
        parents=[RUNNING_FLAGS],
        help="answer a file of requests in OpenAI's batch format",
        epilog="Run it again to go on where it stopped. The exit status is 1 if any line failed.",
    )
    parser.add_argument("--input", required=True, type=Path, metavar="FILE")
    parser.add_argument("--output", required=True, type=Path, metavar="FILE")
    parser.set_defaults(is_quiet=True)
    return parser


def run(flags: Namespace) -> int:
    from tqdm import tqdm

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # It has not succeeded.
    flags.set = [*flags.set, "server.api_keys=[]"]
    try:
        if not flags.input.is_file():  # It is read twice, which a pipe cannot be.
            raise StartupError(f"there is no file {flags.input}.")
        wanted = {line.id: line.custom_id for line in read_lines(flags.input)}
        with (
            _configured_for_lines(flags) as gateway,
            resuming(flags.output, wanted) as (output, done),
            tqdm(total=len(wanted), initial=len(done), unit="request", disable=None) as bar,
        ):

            def record(result: Json) -> None:
                output.write(to_json(result) + b"\n")
                output.flush()
                done[result["id"]] = not result["error"]
                bar.update()

            if len(done) < len(wanted):
                asyncio.run(_run_all(gateway, _pending(gateway, flags.input, done), record))
    except asyncio.CancelledError:
        return 128 + signal.SIGTERM
    except OSError as error:
        raise StartupError(str(error)) from error
    failed = len(done) - sum(done.values())
    print(f"{len(done) - failed} answered, {failed} failed", file=sys.stderr)
    return int(failed > 0)


@contextmanager
def _configured_for_lines(flags: Namespace) -> Iterator[Core]:
    """A URL stands for all its server's models, so each that a line names gets an entry."""
    with configured(flags) as gateway:
        [first, *_] = models = list(gateway.settings.models.values())
        if "://" in (flags.source or "") and len(models) == 1 and "model" not in first.options:
            named = {}
            for name in _model_names(flags.input):
                own = {"aliases": [], "lazy": True, "options": first.options | {"model": name}}
                named[name] = first.model_copy(update=own)
            # For the lines that name none. A server with several models cannot serve those.
            unnamed = {
                name: first.model_copy(update={"lazy": True}) for name in gateway.settings.models
            }
            gateway.reconfigure(gateway.settings.model_copy(update={"models": unnamed | named}))
        yield gateway


def _model_names(path: Path) -> set[str]:
    names = set()
    for line in read_lines(path):
        with suppress(RequestError):
            if (
                isinstance(name := BatchRequest.read(line.text).body.get("model"), str)
                and name != "default"
            ):
                names.add(name)
    if len(names) > MOST_MODELS:
        raise StartupError(f"{path} names over {MOST_MODELS} models.")
    return names


def _pending(
    gateway: Core, path: Path, done: dict[str, bool]
) -> Iterator[tuple[Json, BatchRequest | None]]:
    """Each result so far, with its request unless the line is bad."""
    for line in read_lines(path):
        name = None if line.is_repeat else line.custom_id
        result: Json = {"id": line.id, "custom_id": name, "response": None, "error": None}
        request = None
        try:
            read = BatchRequest.read(line.text)
            read.require_route(gateway)
            if line.is_repeat:
                raise RequestError(f"custom_id: an earlier line has {read.custom_id!r} too.")
            request = read
        except RequestError as error:
            result["error"] = {"code": "invalid_line", "message": f"Line {line.number}: {error}"}
        if line.id not in done:
            yield result, request


async def _run_all(
    gateway: Core,
    pending: Iterator[tuple[Json, BatchRequest | None]],
    record: Callable[[Json], None],
) -> None:
    from gateway.api.app import add_own_routes

    async def work() -> None:
        for result, request in pending:
            record(result | await client.answer(request) if request else result)

    if task := asyncio.current_task():
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
    isolate_models(gateway)
    add_own_routes(gateway)
    async with gateway.serving():
        await gateway.start()
        client = BatchClient(gateway, PATIENCE_SECONDS)
        await run_all(work() for _ in range(most_at_once(gateway)))
