"""Runs the app on uvicorn."""

import logging
import socket

import uvicorn
from fastapi import FastAPI

from gateway.errors import SettingError, StartupError
from gateway.settings.schema import ServerSettings

logger = logging.getLogger("gateway")

SHUTDOWN_SECONDS = 5
# Longer than clients keep an idle connection, so that none is closed as they reuse it.
IDLE_CONNECTION_SECONDS = 75


def bind(settings: ServerSettings) -> socket.socket:
    """A socket that has its address, and refuses connections until `run`."""
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    # asyncio turns Nagle's delay off only for sockets whose protocol is named.
    listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((settings.host, settings.port))
    except (OSError, TypeError) as error:  # The second is for a host that cannot be encoded.
        listener.close()
        problem = f"cannot listen on {settings.host}, port {settings.port}: {error}."
        raise SettingError(("server",), problem) from error
    return listener


def make_server(app: FastAPI) -> uvicorn.Server:
    config = uvicorn.Config(
        app,
        log_config=None,
        lifespan="on",
        timeout_graceful_shutdown=SHUTDOWN_SECONDS,
        timeout_keep_alive=IDLE_CONNECTION_SECONDS,
    )
    return uvicorn.Server(config)


def run(app: FastAPI, listener: socket.socket) -> None:
    host, port = listener.getsockname()[:2]
    try:
        listener.listen()
    except OSError as error:  # Another server took the port while the models loaded.
        raise StartupError(f"Cannot listen on {host}, port {port}: {error.strerror}.") from error
    logger.info("Serving at http://%s:%d/v1", f"[{host}]" if ":" in host else host, port)
    server = make_server(app)
    server.run([listener])
    if not server.started:
        raise StartupError("The server did not start: see the error above.")
