"""The engine as the layers above see it: a `Generator` that checks requests and queues them."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Iterable
from contextlib import aclosing, asynccontextmanager
from dataclasses import replace

from gateway.backend import Generator, Runner
from gateway.decoding.branch import Branch
from gateway.decoding.processors import processors_for
from gateway.decoding.sampling import SamplingSearch
from gateway.decoding.search import Decoding, Search
from gateway.engine.job import Job
from gateway.engine.worker import Mailbox, Worker
from gateway.errors import GatewayError, RequestError
from gateway.events import Event, Usage
from gateway.generation import Chat, Generation, Sampling
from gateway.settings.schema import ModelSettings
from gateway.text.prompt import PromptEncoder
from gateway.text.tokenizer import Tokenizer


class Engine(Generator):
    tokenizer: Tokenizer

    def __init__(self, runner: Runner, settings: ModelSettings) -> None:
        self.tokenizer = runner.tokenizer
        self._runner = runner
        self._capacity = runner.capacity
        self._encoder = PromptEncoder(runner.tokenizer, settings.chat_template)
        self._worker = Worker(
            runner, max_requests=settings.max_requests, deterministic=settings.deterministic
        )

    @asynccontextmanager
    async def generate(
        self, generation: Generation, decoding: Decoding
    ) -> AsyncIterator[AsyncIterator[Event]]:
        prompt = await asyncio.to_thread(self._encoder.encode, generation.prompt)
        job = self._make_job(prompt, generation, decoding)
        mailbox = self._worker.submit(job)
        try:
            async with aclosing(_read(mailbox)) as events:
                yield events
        finally:
            self._worker.withdraw(job)

    def close(self) -> None:
        self._worker.close()
        self._runner.close()

    def _make_job(self, prompt: list[int], generation: Generation, decoding: Decoding) -> Job:
        sampling = generation.sampling
        is_chat = isinstance(generation.prompt, Chat)
        if is_chat and self._encoder.chat_stops:
            stop = [*sampling.stop, *self._encoder.chat_stops]
            generation = replace(generation, sampling=sampling.model_copy(update={"stop": stop}))
        param = "messages" if is_chat else "prompt"
        max_tokens = self._token_limit(len(prompt), sampling, param)
        self._check_ids(prompt, param)
        self._check_ids(sampling.logit_bias, "logit_bias")
        self._check_ids(sampling.stop_token_ids, "stop_token_ids")
        ending = self.tokenizer.ending(sampling)
        if sampling.min_tokens and len(ending) == len(self.tokenizer.pieces):
            raise RequestError("min_tokens cannot be met: every token stops.", param="min_tokens")

        own = processors_for(sampling, ending)
        root = Branch(prompt, generation, self.tokenizer, [*own, *decoding.processors], max_tokens)
        search = self._search(decoding, sampling, len(prompt)) if max_tokens else None
        return Job(generation, root, search, self.tokenizer)

    def _token_limit(self, prompt_length: int, sampling: Sampling, param: str) -> int:
        if not prompt_length:
            raise RequestError(f"{param}: the prompt has no tokens.", param=param)
        context = self._capacity.context_length
        room = context - prompt_length
        if room < (sampling.max_tokens != 0):
            raise RequestError(
                f"The prompt has {prompt_length} tokens, which leaves no room for a reply in this "
                f"model's context of {context} tokens.",
                param=param,
                code="context_length_exceeded",
            )
        return room if sampling.max_tokens is None else min(sampling.max_tokens, room)

    def _check_ids(self, ids: Iterable[int], param: str) -> None:
        if problem := self.tokenizer.unknown_id(ids):
            raise RequestError(f"{param}: {problem}", param=param)

    def _search(self, decoding: Decoding, sampling: Sampling, prompt_length: int) -> Search:
        sequences = self._capacity.sequences
        # Samples can take turns, so they leave some sequences for other requests.
        search = decoding.search or SamplingSearch(
            sampling,
            max_width=sequences - sequences // 4,
            room=self._capacity.tokens - prompt_length,
        )
        if search.width > sequences:
            raise RequestError(
                f"The search has a width of {search.width}, and this model runs at most "
                f"{sequences} sequences at once.",
                param="best_of" if sampling.best_of else "n",
            )
        return search


async def _read(mailbox: Mailbox) -> AsyncGenerator[Event, None]:
    while True:
        event = await mailbox.get()
        if isinstance(event, GatewayError):
            raise event
        yield event
        if isinstance(event, Usage):
            return
