"""A gateway for a test: on a free port of this machine, in a thread."""

import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from gateway.backend import Runner
from gateway.core import Gateway
from gateway.errors import StartupError
from gateway.settings.schema import Settings
from gateway.settings.section import validate_section
from gateway.testing.scripted import ScriptedBackend, ScriptedRunner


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
    """
    model = {"source": "runner", "backend": "scripted", "aliases": ["*"]}
    backend = ScriptedBackend(runner=runner or ScriptedRunner())
    config = {"models": {"scripted": model}, **(config or {})}
    with listening(make_gateway(config, {"scripted": backend, **(plugins or {})})) as (url, _):
        yield f"{url}/v1"


def make_gateway(config: Mapping[str, Any], plugins: Mapping[str, object] | None) -> Gateway:
    config = {**config, "server": {"port": 0, **config.get("server", {})}}
    return Gateway(validate_section(Settings, config, ()), plugins)


@contextmanager
def listening(gateway: Gateway) -> Iterator[tuple[str, Any]]:
    """Loads the models and serves them. Yields the address, and uvicorn's server."""
    # FastAPI is slow to import, and `gateway check` has no use for it.
    from gateway.api.app import create_app
    from gateway.api.server import bind, make_server

    server = make_server(create_app(gateway))
    with bind(gateway.settings.server) as socket, gateway:
        thread = threading.Thread(target=server.run, args=([socket],))
        thread.start()
        try:
            while not server.started:
                if not thread.is_alive():
                    raise StartupError("The server did not start: see the log.")
                time.sleep(0.005)
            yield f"http://127.0.0.1:{socket.getsockname()[1]}", server
        finally:
            server.should_exit = True
            thread.join()
