"""The engine as the layers above see it: a `Generator` that queues requests for its thread."""

from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager

from gateway.backend import Generator, Runner
from gateway.decoding.search import Decoding
from gateway.engine.inputs import InputProcessor
from gateway.engine.worker import Worker
from gateway.events import Event
from gateway.generation import Generation
from gateway.settings.schema import ModelSettings
from gateway.text.tokenizer import Tokenizer


class Engine(Generator):
    """It has the runner to itself until it is closed, and leaves it open."""

    tokenizer: Tokenizer

    def __init__(self, runner: Runner, settings: ModelSettings) -> None:
        self.tokenizer = runner.tokenizer
        self.architecture = {**runner.architecture, "max_length": runner.capacity.context_length}
        self._inputs = InputProcessor(runner.tokenizer, runner.capacity, settings)
        self._worker = Worker(runner, deterministic=settings.deterministic)

    @asynccontextmanager
    async def generate(
        self, generation: Generation, decoding: Decoding
    ) -> AsyncIterator[AsyncIterator[Event]]:
        request = await self._inputs.make_request(generation, decoding)
        queue = self._worker.submit(request)
        try:
            async with aclosing(queue.events()) as events:
                yield events
        finally:
            self._worker.abort(request)

    def gauges(self) -> dict[str, int]:
        return self._worker.gauges()

    def close(self) -> None:
        self._worker.close()
