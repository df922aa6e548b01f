"""A model's replicas on Ray Serve, and the front's end of them."""

import asyncio
import logging
import re
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import aclosing, contextmanager
from typing import Any
from urllib.parse import quote
from uuid import uuid4

from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.util import placement_group, placement_group_table

from gateway.errors import GatewayError, StartupError
from gateway.models.loaded import Loaded
from gateway.settings.schema import Settings
from gateway.workers.client import ReplicaClient
from gateway.workers.protocol import Accepted, Job, Update
from gateway.workers.ray_router import ConversationRouter
from gateway.workers.replica import Replica, settings_for_replica

logger = logging.getLogger("gateway")

TRIES = 3
FRONT = re.compile(r"gateway-[0-9a-f]{32}")
RAY_ERRORS = (RayError, RayServeException)


class RayReplica:
    """A `Replica`, under the names that Ray Serve calls."""

    async def __init__(self, settings: Settings, name: str) -> None:  # type: ignore[misc]
        logging.getLogger("gateway").setLevel(logging.INFO)
        self._replica = Replica()
        await self._replica.start(settings, name, {})

    async def call(self, method: str, *arguments: object) -> object:
        return await self._replica.call(method, *arguments)

    async def run(self, job: Job) -> AsyncIterator[list[Update]]:
        async with aclosing(self._replica.run(job)) as batches:
            async for update in batches:
                yield update

    async def check_health(self) -> None:
        if not await self._replica.healthy():
            raise RuntimeError("The engine does not answer.")

    async def __del__(self) -> None:
        await self._replica.close()


class Deployment(ReplicaClient):
    def __init__(self, handle: Any, app: str, *, scales_to_zero: bool) -> None:
        self._call, self._run = handle.call, handle.options(stream=True).run
        self._app = app
        self._scales_to_zero = scales_to_zero
        super().__init__()

    async def call(self, method: str, *arguments: object) -> Any:
        try:
            return await self._call.remote(method, *arguments)
        except RAY_ERRORS as error:
            raise self._failure(error) from error

    def call_blocking(self, method: str, *arguments: object) -> Any:
        return self._call.remote(method, *arguments).result()

    async def run(self, job: Job) -> AsyncGenerator[Update, None]:
        """If a replica dies before the client has been sent anything, another starts again."""
        has_started = has_streamed = False
        for tries_left in reversed(range(TRIES)):
            response, held = self._run.remote(job), list[Update]()
            try:
                async for batch in response:
                    for update in list[Update](batch):
                        if isinstance(update, Accepted):
                            if not has_started:
                                has_started = True
                                yield update
                        elif job.generation.stream:
                            has_streamed = True
                            yield update
                        else:
                            held.append(update)
                break
            except RAY_ERRORS as error:
                failure = self._failure(error)
                if has_streamed or not tries_left:
                    raise failure from error
            finally:
                response.cancel()
        for update in held:
            yield update

    async def healthy(self) -> bool:
        """Asks Ray, since a call would start a replica that is not needed, or wait for one."""
        if not (app := (await asyncio.to_thread(serve.status)).applications.get(self._app)):
            return False
        states = (state for each in app.deployments.values() for state in each.replica_states)
        return any(state == "RUNNING" for state in states) or (
            self._scales_to_zero and app.status == "RUNNING"
        )

    def _failure(self, error: Exception) -> GatewayError:
        logger.warning("A replica of %s failed: %s", self._app, type(error).__name__)
        return GatewayError("The model's replica failed.", code="replica_failed", status=503)


def register_front() -> str:
    """Returns this front's name, and deletes the deployments of those that were killed."""
    # A deployment outlives the process that made it, and a placement group does not.
    placement_group([{"memory": 1}], name=(front := f"gateway-{uuid4().hex}"))
    apps = list(serve.status().applications)  # First, or a new front's might seem to have no owner.
    alive = {it["name"] for it in placement_group_table().values() if it["state"] != "REMOVED"}
    for app in apps:
        if (owner := FRONT.match(app)) and owner[0] not in alive:
            logger.info("Deleting %s, whose front has gone", app)
            serve.delete(app)
    return front


@contextmanager
def deployed(settings: Settings, name: str, front: str) -> Iterator[Loaded]:
    model = settings.models[name]
    replicas, app = model.replicas, f"{front}-{quote(name, safe='')}"
    logger.info("Deploying %s on Ray, with %d to %d replicas", name, replicas.min, replicas.max)
    deployment = serve.deployment(
        RayReplica,
        ray_actor_options={"num_cpus": replicas.cpus, "num_gpus": replicas.gpus},
        autoscaling_config={
            "min_replicas": replicas.min,
            "max_replicas": replicas.max,
            "target_ongoing_requests": replicas.target_requests,
        },
        # The front admits requests, and each key may have a share beyond a full queue.
        max_ongoing_requests=model.max_requests * max(len(settings.server.api_keys), 1),
        request_router_config={"request_router_class": ConversationRouter},
        health_check_period_s=1,
        max_constructor_retry_count=2,
        # A replica that is no longer needed finishes what it has.
        graceful_shutdown_timeout_s=settings.limits.request_seconds,
        graceful_shutdown_wait_loop_s=0.2,
        logging_config={"enable_access_log": False},
    )
    try:
        try:
            handle = serve.run(
                deployment.bind(settings_for_replica(settings, name), name),
                name=app,
                route_prefix=None,
            )
            client = Deployment(handle, app, scales_to_zero=not replicas.min)
        except (RuntimeError, *RAY_ERRORS) as error:
            raise StartupError(f"The model '{name}' cannot load on Ray: {error}") from error
        yield Loaded(client.backend, model, generator=client, executor=client)
    finally:
        serve.delete(app)
