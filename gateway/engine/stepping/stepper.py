"""Runs searches and logits processors on an engine that takes only whole requests."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine, Sequence
from contextlib import aclosing, asynccontextmanager, suppress
from typing import Any, TypeAlias, cast

from gateway.backend import Capacity, Generator
from gateway.decoding.branch import Branch
from gateway.decoding.default_search import Choices
from gateway.decoding.draws import sample_on_host
from gateway.decoding.logits import Logits
from gateway.decoding.search import Decoding
from gateway.engine.inputs.processor import InputProcessor
from gateway.engine.request.request import Request
from gateway.engine.request.step import advance
from gateway.engine.stepping.inline import InlineChoice
from gateway.engine.stepping.model_thread import ModelThread
from gateway.errors import GatewayError
from gateway.events import Event, Progress
from gateway.generation import Generation
from gateway.settings.schema import ModelSettings
from gateway.text.tokenizer import Tokenizer
from gateway.utils.concurrency import run_all

Reader: TypeAlias = Callable[[list[int], int, str], Coroutine[Any, Any, Sequence[Logits]]]
MOST_BRANCHES = 256


class Stepper(Generator):
    """Asks for one token at a time, and relies on the engine's own prefix cache for speed.

    `read(tokens, count, cache_scope)` returns the logits that follow the last `count` tokens.
    """

    tokenizer: Tokenizer

    def __init__(
        self, tokenizer: Tokenizer, settings: ModelSettings, context_length: int, read: Reader
    ) -> None:
        self.tokenizer = tokenizer
        # One row at a time, since engines give more only for a prompt that they read in full.
        capacity = Capacity(
            context_length,
            tokens=context_length * MOST_BRANCHES,
            sequences=MOST_BRANCHES,
            batch_tokens=context_length,
            batch_logits=1,
        )
        self._inputs = InputProcessor(tokenizer, capacity, settings)
        self._read = read
        # Plugins' code has one thread for each model, as in the engine.
        self._thread = ModelThread(settings)

    async def begin(self, generation: Generation) -> Branch:
        """The checked prompt, for a request that the engine runs by itself.

        Append the engine's tokens to a fork of it, to get their text, stops and limits.
        """
        return (await self._inputs.make_driver(generation, Decoding())).root

    async def inline(self, generation: Generation, decoding: Decoding) -> list[InlineChoice]:
        """For an engine that can call back with each row. `decoding` has no search or companion."""
        root = (await self._inputs.make_driver(generation, decoding)).root
        choices = await asyncio.wrap_future(self._thread.submit(Choices, generation, root))
        return [InlineChoice(choices, each, self._thread) for each in choices.all]

    def steps(self, generation: Generation, decoding: Decoding) -> bool:
        return True

    @asynccontextmanager
    async def generate(
        self, generation: Generation, decoding: Decoding, read: Reader | None = None
    ) -> AsyncIterator[AsyncIterator[Event]]:
        """`read` replaces the stepper's own, for this generation."""
        request = await self._inputs.make_request(generation, decoding)
        try:
            async with aclosing(self._run(request, read or self._read)) as events:
                # Most refusals come with the first row, and are then in time to be an HTTP error.
                await anext(events)
                yield cast("AsyncIterator[Event]", events)
        finally:
            with suppress(GatewayError):  # The model has been unloaded.
                self._thread.submit(request.close)

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    async def _run(self, request: Request, read: Reader) -> AsyncGenerator[Event | None, None]:
        """None after the first step, and then the events."""
        scope = request.generation.cache_scope

        def finish_step(answers: Sequence[Sequence[Logits]]) -> None:
            for sequence, rows in zip(unfed, answers, strict=True):
                request.receive(sequence, sequence.length, rows)
            advance([request], sample_on_host)

        run, is_first = asyncio.get_running_loop().run_in_executor, True
        while request.state != "finished":
            while not request.is_done_waiting():
                await asyncio.wrap_future(request.waits[0].future)
            unfed = [each for each in request.sequences if not each.done]
            answers = await run_all(
                read(each.tokens.array.tolist(), each.length - each.next_row, scope)
                for each in unfed
            )
            await run(self._thread, finish_step, answers)
            events = request.outbox.copy()
            request.outbox.clear()
            if events and isinstance(events[-1], GatewayError):
                raise events[-1]
            if is_first and unfed:
                is_first = False
                yield None
            for event in events:
                if not isinstance(event, GatewayError | Progress):
                    yield event
