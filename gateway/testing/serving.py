"""A gateway for a test: on a free port of this machine, in a thread."""

from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import Any

from gateway.backend import Runner
from gateway.core import Core
from gateway.settings.schema import Settings
from gateway.settings.section import validate_section
from gateway.testing.scripted import ScriptedBackend, ScriptedRunner
from gateway.workers.isolated import isolate_models


@contextmanager
def serve(
    runner: Runner | None = None,
    *,
    plugins: Mapping[str, object] | None = None,
    config: Mapping[str, Any] | None = None,
) -> Iterator[str]:
    """Yields the base URL for an OpenAI client.

    `config` is what a YAML file would hold. Unless it has `models`, the one model is `runner`, or
    else a scripted one, and answers to any name. `plugins` are used beside the installed ones.
    No prompt or response is saved on disk, unless `config` has settings for them.
    """
    model = {"source": "runner", "backend": "scripted", "aliases": ["*"]}
    backend = ScriptedBackend(runner=runner or ScriptedRunner())
    config = {"models": {"scripted": model}, "prompt_cache": {"disk": False}, **(config or {})}
    config["plugins"] = {"responses": {"path": ":memory:"}, **config.get("plugins", {})}
    with listening(make_gateway(config, {"scripted": backend, **(plugins or {})})) as (url, _):
        yield f"{url}/v1"


def make_gateway(config: Mapping[str, Any], plugins: Mapping[str, object] | None) -> Core:
    config = {**config, "server": {"port": 0, "drain_seconds": 5, **config.get("server", {})}}
    return Core(validate_section(Settings, config, ()), plugins)


@contextmanager
def listening(gateway: Core) -> Iterator[tuple[str, Any]]:
    """Loads the models and serves them. Yields the address, and uvicorn's server."""
    # FastAPI is slow to import, and `gateway check` has no use for it.
    from gateway.api.server import Server, bind

    isolate_models(gateway)
    server = Server(gateway)
    with bind(gateway.settings.server) as socket, ThreadPoolExecutor(1) as thread:
        url = f"http://127.0.0.1:{socket.getsockname()[1]}"
        running = thread.submit(server.serve_on, socket)
        try:
            while gateway.state != "serving" and not wait([running], 0.005).done:
                pass
            if running.done():
                running.result()
            yield url, server
        finally:
            server.should_exit = True
