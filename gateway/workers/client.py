"""A replica as the front's generator, whatever carries the messages."""

from abc import abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager
from dataclasses import replace
from typing import Any

from pydantic import SecretStr

from gateway.context import current_request, omit
from gateway.events import Event, Progress
from gateway.generation import Generation
from gateway.request.plan import Delegate, Running
from gateway.text.tokenizer import Tokenizer
from gateway.workers.protocol import Description, Job, Started, Update, unless_failure


class ReplicaClient(Delegate):
    def __init__(self) -> None:
        description: Description = unless_failure(self.call_blocking("describe"))
        self.backend = description.backend
        vars(self).update(description.generator)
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
        prepared: Generation = unless_failure(await self.call("prepare", generation))
        return prepared

    @asynccontextmanager
    async def start(self, generation: Generation) -> AsyncIterator[Running]:
        if key := current_request().key:
            key = key.model_copy(update={"key": SecretStr(key.name)})
        async with aclosing(self.run(Job(generation, key))) as updates:
            started: Started = unless_failure(await anext(updates))
            omit(*started.omitted)
            sampling = generation.sampling.model_copy(update=started.sampling)
            async with aclosing(_events(updates)) as events:
                yield Running(replace(generation, sampling=sampling), started.way, events)

    def _encode(self, text: str, /, *, control: bool) -> list[int]:
        return list(unless_failure(self.call_blocking("encode", text, control)))


async def _events(updates: AsyncIterator[Update]) -> AsyncGenerator[Event, None]:
    context, prompt = current_request(), object()
    async for update in updates:
        if isinstance(update, Progress):
            await context.note_progress(prompt, update)
        else:
            yield unless_failure(update)
