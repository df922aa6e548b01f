"""TensorRT-LLM as a generator. It works on ids; text, stop strings and `n` are done here."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from dataclasses import replace
from typing import Any
from uuid import uuid4

from gateway import (
    Branch,
    Decoding,
    Delta,
    Event,
    GatewayError,
    Generation,
    Generator,
    Logits,
    ModelSettings,
    Prompt,
    Stepper,
    Token,
    Tokenizer,
    TopLogits,
    Usage,
    interleave,
)
from gateway_tensorrt_llm.abilities import Abilities
from gateway_tensorrt_llm.library import Library

PROBE_SECONDS = 10.0


class TensorRT(Generator):
    tokenizer: Tokenizer

    def __init__(
        self, library: Library, abilities: Abilities, settings: ModelSettings, context_length: int
    ) -> None:
        self.tokenizer = abilities.tokenizer
        self._library = library
        self._abilities = abilities
        self._stepper = Stepper(self.tokenizer, settings, context_length, self._read)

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
        return not self._abilities.is_native(generation, decoding)

    @asynccontextmanager
    async def generate(
        self, generation: Generation, decoding: Decoding
    ) -> AsyncIterator[AsyncIterator[Event]]:
        if self.steps(generation, decoding):
            async with self._stepper.generate(generation, decoding) as events:
                yield events
            return
        root = await self._stepper.begin(generation)
        if decoding.search:
            requests = [self._abilities.beam_params(generation.sampling, decoding, root)]
        else:
            choices = range(generation.sampling.n)
            requests = [
                self._abilities.sampling_params(generation, decoding, root, n) for n in choices
            ]
        async with aclosing(self._events(generation, root, requests)) as events:
            yield events

    def close(self) -> None:
        self._stepper.close()
        self._library.close()

    async def _read(self, tokens: list[int], count: int, scope: str) -> list[Logits]:
        wanted = "return_generation_logits" if count == 1 else "return_context_logits"
        params = self._abilities.one_token() | {wanted: True}
        # Blocks that come from its cache have no logits.
        output = await self._library.finish(
            tokens, params, salt=scope if count == 1 else uuid4().hex
        )
        rows = output.outputs[0].generation_logits[:1] if count == 1 else output.context_logits
        if len(rows) < count:
            raise GatewayError(f"TensorRT-LLM returned {len(rows)} rows of logits, not {count}.")
        rows = rows[-count:, : len(self.tokenizer.pieces)]
        return [Logits(row) for row in await asyncio.to_thread(lambda: rows.float().cpu().numpy())]

    async def _events(
        self, generation: Generation, root: Branch, requests: Sequence[Mapping[str, Any]]
    ) -> AsyncGenerator[Event, None]:
        if generation.report_prompt:
            pieces, control = self.tokenizer.pieces, self.tokenizer.control_tokens
            ids = root.ids.tolist()
            yield Prompt(tuple(Token(id, pieces[id], visible=id not in control) for id in ids))
        generated, cached = 0, []
        async with AsyncExitStack() as stack:
            streams = [
                await stack.enter_async_context(
                    aclosing(self._follow(root, generation.cache_scope, *each))
                )
                for each in enumerate(requests)
            ]
            async for _, event in await stack.enter_async_context(aclosing(interleave(streams))):
                if isinstance(event, Usage):
                    cached.append(event.cached_tokens)
                else:
                    generated += len(event.tokens)
                    yield event
        yield Usage(root.prompt_length, generated, min(cached))

    async def _follow(
        self, root: Branch, scope: str, first: int, params: Mapping[str, Any]
    ) -> AsyncGenerator[Delta | Usage, None]:
        """Runs one request of the library's. Its usage has only the cached tokens."""
        branches = [root.fork() for _ in range(params.get("n", 1))]
        # Each reply of a beam search replaces the last, so only the final one is of use.
        streaming = not params.get("use_beam_search")
        updates = self._library.run(root.ids.tolist(), params, streaming=streaming, salt=scope)
        async with aclosing(updates):
            async for update in updates:
                for index, (branch, output) in enumerate(
                    zip(branches, update.outputs, strict=True), first
                ):
                    for delta in _catch_up(branch, output, params["end_id"]):
                        yield replace(delta, index=index)
                if all(branch.finish_reason for branch in branches):
                    yield Usage(cached_tokens=int(update.cached_tokens))
                    return
        raise GatewayError("TensorRT-LLM ended a reply early. Its cache may be too small.")


def _catch_up(branch: Branch, output: Any, end_id: int) -> list[Delta]:
    """Appends the tokens that are new. The library's own diffs can repeat."""
    tokens, sent = list(output.token_ids), len(branch.deltas)
    if output.finish_reason == "stop":
        tokens.append(end_id)  # One sampler leaves it out. After any other end, it is not read.
    for position in range(len(branch.output), len(tokens)):
        if branch.finish_reason:
            break
        row = None
        if position < len(output.logprobs):
            scores = {token: each.logprob for token, each in output.logprobs[position].items()}
            row = TopLogits(scores, min(scores.values()))
        branch.append(tokens[position], row)
    return branch.deltas[sent:]
