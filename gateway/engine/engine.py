"""The engine as the layers above see it: a `Generator` that queues requests for its thread."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager
from dataclasses import replace
from functools import partial

from gateway.backend import Generator, Runner
from gateway.context import current_request
from gateway.decoding.search import Decoding
from gateway.engine.inputs.processor import InputProcessor
from gateway.engine.kv_cache.rollback import choose_rollback
from gateway.engine.prompt.media import MediaEncoder
from gateway.engine.request.drafts import predict
from gateway.engine.request.request import Request
from gateway.engine.worker import OutputQueue, Worker
from gateway.errors import GatewayError
from gateway.events import Event, Progress, Usage
from gateway.generation import Chat, Generation
from gateway.prompt_cache.store import SnapshotStore
from gateway.settings.schema import ModelSettings
from gateway.text.positions import message_at
from gateway.text.tokenizer import Tokenizer


class Engine(Generator):
    """It has the runner to itself until it is closed, and leaves it open."""

    tokenizer: Tokenizer

    def __init__(
        self, runner: Runner, settings: ModelSettings, store: SnapshotStore | None = None
    ) -> None:
        self.tokenizer = runner.tokenizer
        self.architecture = {**runner.architecture, "max_length": runner.capacity.context_length}
        self.sampling_defaults = runner.sampling_defaults
        rollback = choose_rollback(runner)
        self.checks_drafts = rollback.allows_drafts
        if runner.capacity.has_draft_head and not settings.deterministic:
            self.draft_head = partial(predict, runner)
        self._media = MediaEncoder(runner.vision, runner.hearing)
        self.adapters, self.sees_images = runner.adapters, runner.vision is not None
        self.hears, self.generates = runner.hearing is not None, runner.hearing is None
        self._inputs = InputProcessor(
            runner.tokenizer, runner.capacity, settings, rollback, self._media
        )
        self._worker = Worker(runner, rollback, settings, store)

    @asynccontextmanager
    async def generate(
        self, generation: Generation, decoding: Decoding
    ) -> AsyncIterator[AsyncIterator[Event]]:
        request = await self._inputs.make_request(generation, decoding)
        queue = self._worker.submit(request)
        try:
            async with aclosing(self._events(queue, request)) as events:
                yield events
        finally:
            self._worker.abort(request)

    def gauges(self) -> dict[str, int]:
        return self._worker.gauges()

    def close(self) -> None:
        self._worker.close()
        self._media.close()

    async def _events(self, queue: OutputQueue, request: Request) -> AsyncGenerator[Event, None]:
        context, prompt = current_request(), object()
        while True:
            for output in await queue.take():
                if isinstance(output, GatewayError):
                    raise output
                if isinstance(output, Usage):
                    yield await self._locating(output, request)
                    return
                if isinstance(output, Progress):
                    await context.note_progress(prompt, output)
                else:
                    yield output

    async def _locating(self, usage: Usage, request: Request) -> Usage:
        chat, at = request.generation.prompt, usage.diverged_at_token
        if at is None or not isinstance(chat, Chat):
            return usage
        ids = request.prefill.prompt.keys.tolist()
        message = await asyncio.to_thread(message_at, at, ids, chat, self.tokenizer)
        return replace(usage, diverged_in_message=message)
