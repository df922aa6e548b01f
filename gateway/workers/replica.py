"""One model in a process of its own. The plugins act here, so no logits leave it."""

import asyncio
import sys
from collections.abc import AsyncGenerator, Mapping
from contextlib import AsyncExitStack, suppress
from dataclasses import fields, replace
from weakref import WeakValueDictionary

from gateway.context import CURRENT_REQUEST, KeyWithoutSecret, within
from gateway.core import Core
from gateway.errors import StartupError
from gateway.events import Progress
from gateway.generation import Generation
from gateway.models.pool import unavailable
from gateway.request.attempt import Attempt
from gateway.settings.schema import Settings
from gateway.text.tokenizer import Tokenizer
from gateway.utils.flow import FlowQueue
from gateway.workers.protocol import Accepted, Description, Failure, Job, Update

# A message costs about a millisecond, so a reply's are at least this far apart. Its first token and
# its end do not wait.
STREAM_SECONDS = 0.05
WHOLE_SECONDS = 0.5
LISTS = {"logit_bias", "stop", "stop_token_ids"}


def settings_for_replica(settings: Settings, name: str) -> Settings:
    """The front checks the keys, counts the requests, and decides when the model goes."""
    own = {"lazy": False, "idle_seconds": None, "max_requests": sys.maxsize}
    model = settings.models[name].model_copy(update=own)
    keys = list(map(KeyWithoutSecret.of, settings.server.api_keys))
    server = settings.server.model_copy(update={"api_keys": keys})
    return settings.model_copy(
        update={"server": server, "models": {**settings.models, name: model}}
    )


class Replica:
    def __init__(self) -> None:
        self._serving = AsyncExitStack()
        self._latest = WeakValueDictionary[str, Generation]()

    async def call(self, method: str, *arguments: object) -> object:
        """The result of any method below but `run`, or a `Failure`."""
        try:
            return await getattr(self, method)(*arguments)
        except Exception as error:
            return Failure.of(error)

    async def start(self, settings: Settings, name: str, plugins: Mapping[str, object]) -> None:
        self._gateway = Core(settings, plugins, is_replica=True)
        self._model = self._gateway.registry.find(name, None)
        await self._serving.enter_async_context(self._gateway.serving())
        try:
            await self._gateway.start(self._model)
        except StartupError:
            raise
        except Exception as error:
            raise StartupError(f"The model '{name}' cannot load: {error!r}") from error

    async def reconfigure(self, settings: Settings) -> None:
        self._gateway.reconfigure(settings)

    async def close(self) -> None:
        await self._serving.aclose()

    async def describe(self) -> Description:
        generator, tokenizer = self._model.generator, self._model.tokenizer
        names = [each.name for each in fields(Tokenizer) if each.name != "encode"]
        return Description(
            self._model.backend,
            self._model.capabilities,
            generator.architecture,
            {name: getattr(tokenizer, name) for name in names} if tokenizer else None,
        )

    async def encode(self, text: str, control: bool) -> list[int]:
        encode = self._model.require_tokenizer(None).encode
        return await asyncio.to_thread(encode, text, control=control)

    async def gauges(self) -> dict[str, int] | None:
        """None once the model has hung, so that the replica is replaced."""
        return dict(self._model.generator.gauges()) if self._model.state == "loaded" else None

    async def healthy(self) -> bool:
        return self._model.state == "loaded" and await self._model.generator.healthy()

    async def prepare(self, job: Job) -> Generation:
        with within(job.context()):
            async with self._attempt(job.generation).prepare() as prepared:
                return prepared

    async def run(self, job: Job) -> AsyncGenerator[list[Update], None]:
        """Generation pauses while the caller does not ask for more."""
        has_room = asyncio.Event()
        has_room.set()
        queue = FlowQueue[Update](lambda is_full: has_room.clear() if is_full else has_room.set())
        work = asyncio.create_task(self._generate(job, queue, has_room))
        work.add_done_callback(lambda _: queue.close())
        try:
            while updates := await queue.take():
                yield updates
                if not isinstance(updates[-1], Accepted | Progress):
                    await queue.fill(STREAM_SECONDS if job.generation.stream else WHOLE_SECONDS)
        finally:
            work.cancel()

    async def _generate(self, job: Job, queue: FlowQueue[Update], has_room: asyncio.Event) -> None:
        job.generation = generation = self._sharing_fields(job.generation)

        async def pass_on(progress: Progress) -> None:
            queue.put([progress])

        context = replace(job.context(), on_progress=pass_on)
        CURRENT_REQUEST.set(context)
        try:
            async with self._attempt(generation).run(observed=False) as reply:
                sampling = reply.generation.sampling.model_dump(exclude=LISTS)
                queue.put([Accepted(reply.way, sampling, tuple(context.omitted))])
                async for event in reply.events:
                    queue.put([event])
                    await has_room.wait()
        except Exception as error:
            queue.put([Failure.of(error)])

    def _attempt(self, generation: Generation) -> Attempt:
        if self._model.state != "loaded":
            raise unavailable(f"The model '{self._model.name}' has hung. See the server's log.")
        return self._gateway.attempt(generation, self._model)

    def _sharing_fields(self, generation: Generation) -> Generation:
        """Each prompt of a batch arrives with its own copy of the fields, which may be large."""
        if other := self._latest.get(generation.request_id):
            with suppress(ValueError):  # A plugin's field holds an array.
                if (other.sampling, other.fields) == (generation.sampling, generation.fields):
                    generation = replace(generation, sampling=other.sampling, fields=other.fields)
        self._latest[generation.request_id] = generation
        return generation
