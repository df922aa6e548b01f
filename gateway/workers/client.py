"""A replica as the front's generator, whatever carries the messages."""

from abc import abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager
from dataclasses import asdict, replace
from typing import Any

from gateway.backend import Generator
from gateway.context import current_request, omit
from gateway.decoding.search import Decoding
from gateway.errors import UnsupportedError
from gateway.events import Event, Progress
from gateway.generation import Generation
from gateway.models.loaded import Started
from gateway.text.tokenizer import Tokenizer
from gateway.workers.protocol import Accepted, Description, Job, Update, unless_failure


class ReplicaClient(Generator):
    """It is the model's `Executor` too, since the plugins act in the replica."""

    def __init__(self) -> None:
        description: Description = unless_failure(self.call_blocking("describe"))
        self.backend = description.backend
        self.architecture = description.architecture
        vars(self).update(asdict(description.capabilities))
        if description.tokenizer:
            self.tokenizer = Tokenizer(self._encode, **description.tokenizer)

    @abstractmethod
    async def call(self, method: str, *arguments: object) -> Any:
        """The answer of `Replica.call`."""

    @abstractmethod
    def call_blocking(self, method: str, *arguments: object) -> Any:
        """The same, on any thread, and without the event loop."""

    @abstractmethod
    def run(self, job: Job) -> AsyncGenerator[Update, None]:
        """What `Replica.run` yields. Closing it cancels the job."""

    async def prepare(self, generation: Generation) -> Generation:
        prepared: Generation = unless_failure(await self.call("prepare", Job.of(generation)))
        return prepared

    @asynccontextmanager
    async def start(self, generation: Generation) -> AsyncIterator[Started]:
        async with aclosing(self.run(Job.of(generation))) as updates:
            started: Accepted = unless_failure(await anext(updates))
            omit(*started.omitted)
            sampling = generation.sampling.model_copy(update=started.sampling)
            async with aclosing(_events(updates)) as events:
                yield Started(replace(generation, sampling=sampling), started.way, events)

    @asynccontextmanager
    async def generate(
        self, generation: Generation, decoding: Decoding
    ) -> AsyncIterator[AsyncIterator[Event]]:
        if decoding.processors or decoding.search:
            raise UnsupportedError(decoding.param, "only its own process can choose its tokens")
        async with self.start(generation) as started:
            yield started.events

    def close(self) -> None:
        pass

    def _encode(self, text: str, /, *, control: bool) -> list[int]:
        return list(unless_failure(self.call_blocking("encode", text, control)))


async def _events(updates: AsyncIterator[Update]) -> AsyncGenerator[Event, None]:
    context, prompt = current_request(), object()
    async for update in updates:
        if isinstance(update, Progress):
            await context.note_progress(prompt, update)
        else:
            yield unless_failure(update)
