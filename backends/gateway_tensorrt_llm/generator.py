"""TensorRT-LLM as a generator. It works on ids; text, stop strings and `n` are done here."""

import asyncio
import logging
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, aclosing, asynccontextmanager
from dataclasses import replace
from functools import partial
from uuid import uuid4

from gateway import (
    Branch,
    CacheScope,
    Decoding,
    Event,
    GatewayError,
    Generation,
    Generator,
    Logits,
    ModelSettings,
    Prompt,
    RequestError,
    Sampling,
    Stepper,
    Token,
    Tokenizer,
    Usage,
    interleave,
)
from gateway_tensorrt_llm import replies
from gateway_tensorrt_llm.abilities import Abilities
from gateway_tensorrt_llm.library import Library
from gateway_tensorrt_llm.options import Options
from gateway_tensorrt_llm.self_check import check_inline, reuses_blocks

logger = logging.getLogger("gateway.tensorrt_llm")

PROBE_SECONDS = 10.0


class TensorRT(Generator):
    tokenizer: Tokenizer

    def __init__(
        self,
        library: Library,
        abilities: Abilities,
        settings: ModelSettings,
        options: Options,
        context_length: int,
    ) -> None:
        self.tokenizer = abilities.tokenizer
        self._library = library
        self._abilities = abilities
        self._options = options
        self._context_length = context_length
        self._stepper = Stepper(self.tokenizer, settings, context_length, self._read)

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        """The checks run here because the library serves only one event loop."""
        if self._abilities.runs_inline and (fault := await check_inline(self, self._read)):
            logger.warning(
                "Plugins cannot run inside TensorRT-LLM, and are stepped: %s. "
                "`overlap_scheduler: true` will be faster.",
                fault,
            )
            self._abilities = replace(self._abilities, runs_inline=False)
        if not await reuses_blocks(self._library, self._abilities, self._context_length):
            logger.warning(
                "TensorRT-LLM reuses no cached blocks, so a stepped token prefills its whole text."
            )
        yield

    async def healthy(self) -> bool:
        """Only a generation tells: the library's own check passes after its worker has died."""
        before = self._library.responses
        try:
            async with asyncio.timeout(PROBE_SECONDS):
                await self._library.finish([0], self._abilities.one_token())
        except TimeoutError:
            return self._library.responses > before  # Then it is only busy.
        except GatewayError:
            return False
        return True

    def steps(self, generation: Generation, decoding: Decoding) -> bool:
        return self._abilities.way(generation, decoding) == "stepped"

    @asynccontextmanager
    async def generate(
        self, generation: Generation, decoding: Decoding
    ) -> AsyncIterator[AsyncIterator[Event]]:
        if self.steps(generation, decoding):
            async with self._step(generation, decoding) as events:
                yield events
            return
        root, streams = await self._begin(generation, decoding)
        prompt = await self._prompt(generation, root) if generation.report_prompt else None
        async with aclosing(_merged(root, prompt, streams)) as events:
            yield events

    def close(self) -> None:
        self._stepper.close()
        self._library.close()

    async def _begin(
        self, generation: Generation, decoding: Decoding
    ) -> tuple[Branch, list[replies.Stream]]:
        library, abilities, scope = self._library, self._abilities, CacheScope.of(generation)
        if abilities.way(generation, decoding) == "inline":
            choices = await self._stepper.inline(generation, decoding)
            streams = [replies.drawn_by_us(library, abilities, each, scope) for each in choices]
            return choices[0].branch, streams
        root = await self._stepper.begin(generation)
        if decoding.search:
            params = abilities.beam_params(generation.sampling, decoding, root)
            return root, [replies.beams(library, root, params, scope)]
        params_for = partial(abilities.sampling_params, generation, decoding)
        return root, [
            replies.drawn_by_the_library(library, root.fork(), n, partial(params_for, n), scope)
            for n in range(generation.sampling.n)
        ]

    async def _prompt(self, generation: Generation, root: Branch) -> Event:
        ids, pieces, control = (
            root.ids.tolist(),
            self.tokenizer.pieces,
            self.tokenizer.control_tokens,
        )
        if generation.logprobs is None:
            return Prompt(tuple(Token(id, pieces[id], visible=id not in control) for id in ids))
        scoring = replace(generation, prompt=tuple(ids), sampling=Sampling(max_tokens=0))
        async with self._step(scoring, Decoding()) as events:
            return await anext(events)

    def _step(
        self, generation: Generation, decoding: Decoding
    ) -> AbstractAsyncContextManager[AsyncIterator[Event]]:
        read = partial(self._read, adapter=generation.adapter)
        return self._stepper.generate(generation, decoding, read)

    async def _read(
        self, tokens: list[int], count: int, salt: str, adapter: str | None = None
    ) -> list[Logits]:
        params = self._abilities.one_token()
        if count == 1:
            params["return_generation_logits"] = True
            output = await self._library.finish(tokens, params, scope=CacheScope(salt, adapter))
            rows = output.outputs[0].generation_logits[:1]
        elif len(tokens) > (most := self._options.max_scored_tokens):
            message = f"prompt: it has {len(tokens)} tokens, and this model scores at most {most}."
            raise RequestError(message, param="prompt")
        else:  # Blocks that come from its cache have no logits.
            params["return_context_logits"] = True
            unshared = CacheScope(uuid4().hex, adapter)
            rows = (await self._library.score(tokens, params, scope=unshared)).context_logits
        if len(rows) < count:
            raise GatewayError(f"TensorRT-LLM returned {len(rows)} rows of logits, not {count}.")
        rows = rows[-count:, : len(self.tokenizer.pieces)]
        return [Logits(row) for row in await asyncio.to_thread(lambda: rows.cpu().float().numpy())]


async def _merged(
    root: Branch, prompt: Event | None, streams: list[replies.Stream]
) -> AsyncGenerator[Event, None]:
    if prompt:
        yield prompt
    generated, cached = 0, []
    async with AsyncExitStack() as stack:
        for stream in streams:
            await stack.enter_async_context(aclosing(stream))
        async for _, event in await stack.enter_async_context(aclosing(interleave(streams))):
            if isinstance(event, Usage):
                cached.append(event.cached_tokens)
            else:
                generated += len(event.tokens)
                yield event
    yield Usage(root.prompt_length, generated, min(cached))
