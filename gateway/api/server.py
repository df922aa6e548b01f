"""Runs the app on uvicorn."""

import asyncio
import faulthandler
import logging
import os
import signal
import socket
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from types import FrameType
from typing import Any

import uvicorn
from starlette.types import Lifespan

from gateway.api.app import create_app, with_middleware
from gateway.api.protocol import Connection
from gateway.core import Core
from gateway.errors import SettingError, StartupError
from gateway.reload import Reloader
from gateway.settings.schema import ServerSettings
from gateway.settings.sources import Sources
from gateway.utils.concurrency import leave_threads_for_short_texts

logger = logging.getLogger("gateway")

# Longer than clients keep an idle connection, so that none is closed as they reuse it.
IDLE_CONNECTION_SECONDS = 75
# After the drain, for unloading the models. Then it logs every thread's stack, and exits.
EXIT_SECONDS = 14
OPEN_TO_ALL = """NO API KEY IS SET, and %s is open to the network.
Anyone who can reach it can use the models. Set server.api_keys."""


def bind(settings: ServerSettings) -> socket.socket:
    """A socket that has its address, and refuses connections until it is served."""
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


class Server(uvicorn.Server):
    """It listens while the models load and while they drain, so that /health answers throughout."""

    def __init__(self, gateway: Core, read: Callable[[], Sources] | None = None) -> None:
        """`read` gives the configuration as it is now, for a reload."""
        gateway.is_server = True
        self._reloader = Reloader(gateway, read)
        if not gateway.settings.server.ray:
            gateway.rescan = self._reloader.rescan
        self._reloads: set[asyncio.Task[None]] = set()
        self._is_reload_due, self._has_terminal = False, os.isatty(2)
        self.app = create_app(gateway, self._reloader)
        router = self.app.router
        router.lifespan_context = partial(self._lifespan, router.lifespan_context)
        config = uvicorn.Config(
            with_middleware(self.app, gateway),
            log_config=None,
            access_log=False,
            lifespan="on",
            http=self._connect,  # type: ignore[arg-type]
            timeout_keep_alive=IDLE_CONNECTION_SECONDS,
        )
        super().__init__(config)
        self._gateway = gateway
        self._failure: Exception | None = None

    def serve_on(self, listener: socket.socket) -> None:
        host, port = listener.getsockname()[:2]
        self._url = f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"
        settings = self._gateway.settings.server
        if not (settings.api_keys or settings.is_loopback):
            logger.warning("\n".join(["", "!" * 80, OPEN_TO_ALL, "!" * 80]), self._url)
        try:
            listener.listen()
        except OSError as error:  # Another server has just taken the port.
            raise StartupError(
                f"Cannot listen on {host}, port {port}: {error.strerror}."
            ) from error
        self.run([listener])
        if self._failure or not self.started:
            raise self._failure or StartupError("The server did not start: see the error above.")

    async def main_loop(self) -> None:
        leave_threads_for_short_texts()
        starting = asyncio.create_task(self._start())
        try:
            await super().main_loop()
        finally:
            starting.cancel()

    async def on_tick(self, counter: int) -> bool:
        if counter % 5 == 0:  # Twice a second.
            now = time.monotonic()
            for connection in list(self.server_state.connections):
                if isinstance(connection, Connection):
                    connection.close_if_overdue(now)
        if self._is_reload_due and self._gateway.state == "serving":
            self._is_reload_due = False
            self._reloads.add(task := asyncio.create_task(self._reload()))
            task.add_done_callback(self._reloads.discard)
        return await super().on_tick(counter)

    def handle_hangup(self, sig: int, frame: FrameType | None) -> None:
        if self._has_terminal and not os.isatty(2):  # Its window has been closed.
            self.handle_exit(signal.SIGTERM, frame)
        else:
            self._is_reload_due = True

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if not self.should_exit:
            # Once it is set, this timer needs neither the event loop nor the GIL.
            seconds = self._gateway.settings.server.drain_seconds + EXIT_SECONDS
            faulthandler.dump_traceback_later(seconds, exit=True, file=2)
        super().handle_exit(sig, frame)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        gateway = self._gateway
        deadline = time.monotonic() + gateway.settings.server.drain_seconds
        gateway.state = "draining"
        while time.monotonic() < deadline and not self.force_exit:
            if not any(model.load for model in gateway.models):
                break
            await asyncio.sleep(0.05)
        # uvicorn cancels what is left after this, and each request then sends its error.
        left = 0 if self.force_exit else deadline - time.monotonic()
        self.config.timeout_graceful_shutdown = max(left, 0)  # type: ignore[assignment]
        await super().shutdown(sockets)

    def _connect(self, **arguments: Any) -> Connection:
        return Connection(limits=self._gateway.settings.limits, **arguments)

    async def _reload(self) -> None:
        with suppress(StartupError):  # It is in the log.
            await self._reloader.reload()

    @asynccontextmanager
    async def _lifespan(self, inner: Lifespan[Any], app: object) -> AsyncIterator[Any]:
        """uvicorn would log a plugin's refusal to start as a traceback."""
        async with AsyncExitStack() as stack:
            state = None
            try:
                await stack.enter_async_context(self._gateway.recording_usage())
                state = await stack.enter_async_context(inner(app))
            except StartupError as error:
                self._failure, self.should_exit = error, True
            yield state

    async def _start(self) -> None:
        try:
            await self._gateway.start()
        except Exception as error:
            self._failure, self.should_exit = error, True
        else:
            if self._gateway.expansion.may_grow:
                names = ", ".join(self._gateway.registry.names(None))
                logger.info("On offer: %s", names or "nothing yet. `gateway pull` fetches a model.")
            logger.info("Serving at %s", self._url)
            if "/playground/main.js" in self._gateway.public_paths:
                logger.info("The playground is at %s", self._url.removesuffix("v1"))
            await self._gateway.keep_trying()
