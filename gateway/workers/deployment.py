"""A model's replicas, as a generator."""

import logging
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import aclosing, asynccontextmanager, contextmanager
from typing import Any
from urllib.parse import quote

from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException

from gateway.errors import GatewayError, StartupError
from gateway.events import Event
from gateway.generation import Generation
from gateway.request.attempt import Delegate, Way
from gateway.settings.schema import Settings
from gateway.text.tokenizer import Tokenizer
from gateway.workers.replica import Description, Failure, News, Replica

logger = logging.getLogger("gateway")

TRIES = 3


class Deployment(Delegate):
    def __init__(self, handle: Any, app: str, description: Description) -> None:
        self._run = handle.options(stream=True).run
        self._app = app
        vars(self).update(description.generator)
        if description.tokenizer:

            def encode(text: str, /, *, control: bool) -> list[int]:
                return list(handle.encode.remote(text, control).result())

            self.tokenizer = Tokenizer(encode, **description.tokenizer)

    @asynccontextmanager
    async def delegate(
        self, generation: Generation
    ) -> AsyncIterator[tuple[Way, AsyncIterator[Event]]]:
        async with aclosing(self._news(generation)) as news:
            way = await anext(news)
            assert isinstance(way, str)
            async with aclosing(each async for each in news if not isinstance(each, str)) as events:
                yield way, events

    async def _news(self, generation: Generation) -> AsyncGenerator[Way | Event, None]:
        """If a replica dies before its first event, another starts again."""
        has_begun = False
        for _ in range(TRIES):
            response = self._run.remote(generation)
            try:
                async for batch in response:
                    for news in list[News](batch):
                        if isinstance(news, Failure):
                            raise GatewayError(news.message, **news.details)
                        has_begun |= not isinstance(news, str)
                        yield news
                return
            except (RayError, RayServeException) as error:
                logger.warning("A replica of %s failed: %s", self._app, type(error).__name__)
                if has_begun:
                    break
            finally:
                response.cancel()
        raise GatewayError("The model's replica failed.", code="replica_failed", status=503)


@contextmanager
def deployed(settings: Settings, name: str) -> Iterator[tuple[str, Deployment]]:
    model = settings.models[name]
    replicas, app = model.replicas, f"gateway-{settings.server.port}-{quote(name, safe='')}"
    logger.info("Deploying %s on Ray, with %d to %d replicas", name, replicas.min, replicas.max)
    deployment = serve.deployment(
        Replica,
        ray_actor_options={"num_cpus": replicas.cpus, "num_gpus": replicas.gpus},
        autoscaling_config={
            "min_replicas": replicas.min,
            "max_replicas": replicas.max,
            "target_ongoing_requests": replicas.target_requests,
        },
        max_ongoing_requests=model.max_requests,
        max_constructor_retry_count=2,
        # A replica that is no longer needed finishes what it has.
        graceful_shutdown_timeout_s=settings.limits.request_seconds,
        graceful_shutdown_wait_loop_s=0.2,
        logging_config={"enable_access_log": False},
    )
    try:
        try:
            handle = serve.run(
                deployment.bind(_for_replica(settings, name), name), name=app, route_prefix=None
            )
            description: Description = handle.describe.remote().result()
        except (RuntimeError, RayError, RayServeException) as error:
            raise StartupError(f"The model '{name}' cannot load on Ray: {error}") from error
        yield description.backend, Deployment(handle, app, description)
    finally:
        serve.delete(app)


def _for_replica(settings: Settings, name: str) -> Settings:
    """It needs no keys, and Ray decides when it goes."""
    model = settings.models[name].model_copy(update={"idle_seconds": None})
    server = settings.server.model_copy(update={"api_keys": []})
    return settings.model_copy(
        update={"server": server, "models": {**settings.models, name: model}}
    )
