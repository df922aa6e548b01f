"""`isolate: true`: a model in a child process, which is replaced if it crashes or hangs."""

import asyncio
import logging
import pickle
import time
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager, closing, contextmanager, suppress
from typing import Any, NoReturn

from gateway.core import Core
from gateway.errors import GatewayError, SettingError, StartupError
from gateway.models.loaded import Loaded
from gateway.models.model import HostedModel
from gateway.models.pool import unavailable
from gateway.prompt_cache.store import SAVING_SECONDS
from gateway.workers.client import ReplicaClient
from gateway.workers.pipe import BlockingChannel, Channel, Verb
from gateway.workers.process import ChildProcess
from gateway.workers.protocol import Failure, Job, Update, unless_failure
from gateway.workers.replica import settings_for_replica

logger = logging.getLogger("gateway")

HEARTBEAT_SECONDS = 0.5
HEALTH_SECONDS = 2
EXIT_SECONDS = 5
FIRST_BACKOFF_SECONDS = 0.5
LONGEST_BACKOFF_SECONDS = 16
# A process that has served for this long starts the back-off afresh.
STABLE_SECONDS = 10


def isolate_models(gateway: Core) -> None:
    for model in gateway.models:
        if model.settings.isolate:
            _require_picklable(gateway.given_plugins, model)
    otherwise = gateway.load_model
    gateway.load_model = lambda it: _load(gateway, it) if it.settings.isolate else otherwise(it)


def _require_picklable(plugins: Mapping[str, object], model: HostedModel) -> None:
    for name, plugin in plugins.items():
        try:
            pickle.dumps(plugin)
        except Exception as error:
            problem = f"the plugin '{name}' cannot be sent to another process. Give it as a `path`."
            raise SettingError(("models", model.name, "isolate"), problem) from error


@contextmanager
def _load(gateway: Core, model: HostedModel) -> Iterator[Loaded]:
    settings = model.settings
    with closing(IsolatedModel(gateway, model)) as isolated:
        yield Loaded(isolated.backend, settings, generator=isolated, executor=isolated)


class IsolatedModel(ReplicaClient):
    _channel: Channel

    def __init__(self, gateway: Core, model: HostedModel) -> None:
        self._gateway, self._model = gateway, model
        self._log_format = gateway.settings.server.log_format
        self._settings = settings_for_replica(gateway.settings, model.name)
        self._gauges: Mapping[str, int] = {}
        self._spawn()
        try:
            unless_failure(self.call_blocking(*self._start_call))
            super().__init__()
        except GatewayError as error:
            ending = self._process.stop(EXIT_SECONDS)
            cause = f"its process {ending}." if error.code == "model_crashed" else error
            raise StartupError(f"The model '{model.name}' cannot load: {cause}") from error
        except BaseException:
            self.close()
            raise

    async def call(self, method: str, *arguments: object) -> Any:
        return await self._channel.call(method, *arguments)

    def call_blocking(self, method: str, *arguments: object) -> Any:
        self._model.require_working()
        return self._blocking.call(method, *arguments)

    def run(self, job: Job) -> AsyncGenerator[Update, None]:
        return self._channel.ask(Verb.RUN, job)

    async def healthy(self) -> bool:
        with suppress(GatewayError, TimeoutError):
            async with asyncio.timeout(HEALTH_SECONDS):
                return await self.call("healthy") is True
        return False

    def gauges(self) -> Mapping[str, int]:
        return self._gauges

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        await self._connect()
        supervising = asyncio.create_task(self._supervise())
        self._gateway.after_reload.append(self._reconfigure)
        try:
            yield
        finally:
            self._gateway.after_reload.remove(self._reconfigure)
            supervising.cancel()
            self._model.lifecycle.outage = None
            await asyncio.wait([supervising])
            self._channel.close()

    def close(self) -> None:
        self._process.stop(EXIT_SECONDS + SAVING_SECONDS)

    @property
    def _start_call(self) -> tuple[Any, ...]:
        return "start", self._settings, self._model.name, self._gateway.given_plugins

    async def _reconfigure(self) -> None:
        settings, model = self._gateway.settings, self._model
        if model.name in settings.models and model.loaded.suits(model.settings):
            self._settings = settings_for_replica(settings, model.name)
            with suppress(GatewayError, TimeoutError):  # Then its next process starts with them.
                async with asyncio.timeout(HEALTH_SECONDS):
                    await self.call("reconfigure", self._settings)

    def _spawn(self) -> None:
        self._process = ChildProcess(self._log_format)
        self._blocking = BlockingChannel(self._process.sockets[0], self._crashed)
        logger.info("%s runs in the process %d", self._model.name, self._process.pid)

    async def _connect(self) -> None:
        self._channel = await Channel.open(self._process.sockets[1], self._crashed)

    def _crashed(self) -> GatewayError:
        message = f"The process of the model '{self._model.name}' has crashed or hung."
        return GatewayError(f"{message} See the server's log.", code="model_crashed", status=503)

    async def _supervise(self) -> NoReturn:
        model, backoff = self._model, 0.0
        while True:
            began = time.monotonic()
            cause = await self._monitor()
            backoff *= time.monotonic() - began < STABLE_SECONDS
            while True:
                backoff = min(2 * backoff or FIRST_BACKOFF_SECONDS, LONGEST_BACKOFF_SECONDS)
                message = f"The process of the model '{model.name}' has failed, and is restarting."
                model.lifecycle.outage = unavailable(message, backoff)
                self._gauges = {}
                self._channel.close()
                ending = await asyncio.to_thread(self._process.stop, 0 if cause else EXIT_SECONDS)
                what = f"The process of the model '{model.name}' {cause or ending}"
                logger.error("%s. It restarts in %g seconds.", what, backoff)
                await asyncio.sleep(backoff)
                try:
                    await self._restart()
                    break
                except GatewayError:
                    cause = None
                except (StartupError, OSError) as error:
                    cause = f"did not start: {str(error).rstrip('.')}"
            model.lifecycle.outage = None
            logger.info("%s is serving again", model.name)

    async def _monitor(self) -> str | None:
        """Returns when the process has ended, or with the reason to end it."""
        seconds = self._model.settings.watchdog_seconds
        while not self._channel.reading.done():
            try:
                async with asyncio.timeout(seconds):
                    answer = await self.call("gauges")
            except TimeoutError:
                await asyncio.to_thread(self._process.log_stacks)
                return f"has not answered for {seconds:g} seconds"
            except GatewayError:
                break
            if answer is None:
                return "has hung"
            self._gauges = {} if isinstance(answer, Failure) else answer
            await asyncio.wait([self._channel.reading], timeout=HEARTBEAT_SECONDS)
        return None

    async def _restart(self) -> None:
        self._spawn()
        await self._connect()
        unless_failure(await self.call(*self._start_call))
