"""What every backend must do with whole generations. A check's docstring is its name."""

import asyncio
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from gateway.backend import Generator, Runner
from gateway.decoding.arrays import Floats
from gateway.decoding.search import Decoding
from gateway.errors import RequestError
from gateway.events import Delta, Prompt, Token, Usage, Vectors
from gateway.generation import Generation, Sampling, Texts
from gateway.testing.judging import TEXT, Judge, NotApplicableError, require

WORDS = TEXT.split()
NEW_TOKENS = 6


@dataclass
class Reply:
    prompt: list[Token] = field(default_factory=list)
    choices: dict[int, list[Delta]] = field(default_factory=dict)
    usage: Usage | None = None

    def tokens(self, index: int = 0) -> list[Token]:
        return [token for delta in self.choices[index] for token in delta.tokens]

    def text(self) -> str:
        return "".join(delta.text for delta in self.choices[0])


@dataclass
class Client:
    generator: Generator
    judge: Judge

    async def ask(
        self, prompt: Any, *, scored: bool = False, adapter: str | None = None, **fields: Any
    ) -> Reply:
        """Greedy unless said. A refusal breaks no contract, so it ends the check."""
        usual = {"temperature": 0, "max_tokens": NEW_TOKENS, "ignore_eos": True}
        sampling = Sampling.model_validate(usual | fields)
        generation = Generation(prompt, sampling=sampling, logprobs=2, report_prompt=scored)
        if adapter:
            generation = replace(generation, adapter=adapter, cache_scope=f"/{adapter}")
        reply = Reply()
        try:
            async with self.generator.generate(generation, Decoding()) as events:
                async for event in events:
                    require(reply.usage is None, "an event came after the usage")
                    if isinstance(event, Prompt):
                        reply.prompt += event.tokens
                    elif isinstance(event, Delta):
                        reply.choices.setdefault(event.index, []).append(event)
                    elif isinstance(event, Usage):
                        reply.usage = event
        except RequestError as error:
            raise NotApplicableError(f"it refuses: {error}") from error
        _require_well_formed(reply, sampling)
        return reply

    async def embed(self, *texts: str) -> Floats:
        """Vectors of length 1."""
        if not self.generator.embeds:
            raise NotApplicableError("it has no embeddings")
        generation = Generation(Texts(texts), dialect="embeddings")
        async with self.generator.generate(generation, Decoding()) as events:
            found = [event.rows async for event in events if isinstance(event, Vectors)]
        require(list(map(len, found)) == [len(texts)], "there is not one vector for each text")
        return np.asarray(found[0] / np.linalg.norm(found[0], axis=1, keepdims=True))

    def same(self, found: list[Token], expected: list[Token], what: str) -> None:
        """Two greedy runs. They may part at a near-tie, and nowhere else."""
        require(len(found) == len(expected), f"{what}: {len(found)} tokens, not {len(expected)}")
        for mine, theirs in zip(found, expected, strict=True):
            self.judge.same(_scores([mine, *mine.top]), _scores([theirs, *theirs.top]), what)
            if mine.id != theirs.id:
                self.judge.same(_scores(theirs.top[:1]), _scores(theirs.top[1:]), what)
                return


def _scores(tokens: list[Token] | tuple[Token, ...]) -> list[float]:
    scores = [token.logprob for token in tokens if token.logprob is not None]
    require(len(scores) == len(tokens) > 0, "logprobs are missing")
    return scores


def _require_well_formed(reply: Reply, sampling: Sampling) -> None:
    require(sorted(reply.choices) == list(range(sampling.n)), f"choices {sorted(reply.choices)}")
    for *earlier, last in reply.choices.values():
        ends_once = last.finish_reason and not any(delta.finish_reason for delta in earlier)
        require(ends_once, "a choice has no finish reason, or has one before its end")
    count = sum(len(reply.tokens(index)) for index in reply.choices)
    require(reply.usage and reply.usage.completion_tokens == count, f"no usage of {count} tokens")


def _phrase(start: int, words: int) -> str:
    return " ".join(WORDS[start : start + words])


async def cached_equals_cold(client: Client) -> None:
    """cached equals cold"""
    cold = await client.ask(_phrase(1, 6))
    client.same((await client.ask(_phrase(1, 6))).tokens(), cold.tokens(), "a repeat")
    longer = await client.ask(_phrase(1, 9))
    # A prompt that is scored is read in full.
    reread = await client.ask(_phrase(1, 9), scored=True)
    client.same(longer.tokens(), reread.tokens(), "a longer prompt")
    client.same((await client.ask(_phrase(1, 6))).tokens(), cold.tokens(), "a shorter prompt")


async def together_equals_alone(client: Client) -> None:
    """requests together equal requests alone"""
    prompts = [_phrase(14, 2), _phrase(20, 9), _phrase(31, 5)]
    together = await asyncio.gather(*map(client.ask, prompts))
    for prompt, reply in zip(prompts, together, strict=True):
        client.same(reply.tokens(), (await client.ask(prompt)).tokens(), "in a batch")


async def choices_have_their_own_logprobs(client: Client) -> None:
    """each choice has the logprobs of its own tokens"""
    reply = await client.ask(_phrase(40, 5), scored=True, n=2, temperature=1.5, seed=1)
    for index in reply.choices:
        tokens = [*reply.prompt, *reply.tokens(index)]
        scored = await client.ask(tuple(token.id for token in tokens), scored=True, max_tokens=0)
        client.judge.same(_scores(tokens[1:]), _scores(scored.prompt[1:]), f"choice {index}")


async def limits_and_stops_hold(client: Client) -> None:
    """max_tokens and stop strings end a reply"""
    # A model with random weights may write no whole character at first.
    for seed in range(10):
        free = await client.ask(_phrase(48, 5), temperature=2, seed=seed)
        require(len(free.tokens()) == NEW_TOKENS, f"{len(free.tokens())} tokens, not {NEW_TOKENS}")
        require(free.choices[0][-1].finish_reason == "length", "the limit's reason is not 'length'")
        if letter := free.text().replace("\ufffd", "")[:1]:
            break
    else:
        raise NotApplicableError("the model wrote no text to stop at")
    stopped = await client.ask(_phrase(48, 5), temperature=2, seed=seed, stop=[letter])
    require(letter not in stopped.text(), f"{stopped.text()!r} goes past the stop {letter!r}")


async def cancelling_frees_everything(client: Client) -> None:
    """cancelling frees everything"""

    async def abandon(start: int) -> None:
        generation = Generation(_phrase(start, 3), sampling=Sampling(n=2, ignore_eos=True))
        async with client.generator.generate(generation, Decoding()) as events:
            for _ in range(start % 4):
                await anext(events)

    before = await client.ask(_phrase(55, 4))
    await asyncio.gather(*map(abandon, range(8)))
    client.same((await client.ask(_phrase(55, 4))).tokens(), before.tokens(), "afterwards")


async def batched_vectors_equal_single_ones(client: Client) -> None:
    """texts embed together as they do alone"""
    texts = [_phrase(0, 3), _phrase(5, 20), _phrase(30, 9)]
    together = await client.embed(*texts)
    for text, vector in zip(texts, together, strict=True):
        [alone] = await client.embed(text)
        gap = float(np.linalg.norm(vector - alone))
        require(gap <= client.judge.tolerance / 10, f"a vector moves by {gap:.2g} in a batch")
    require(not np.allclose(together[0], together[1]), "two texts have the same vector")


async def adapters_share_no_prefix(client: Client) -> None:
    """an adapter changes a reply, and shares no prefix"""
    name = min(client.generator.adapters)
    prompt = f"Adapted: {_phrase(0, 12)}"
    base, adapted = await client.ask(prompt), await client.ask(prompt, adapter=name)
    require(adapted.usage and not adapted.usage.cached_tokens, "it read the base's prefix")
    require(_scores(adapted.tokens(0)) != _scores(base.tokens(0)), f"{name} changes nothing")
    client.same((await client.ask(prompt)).tokens(0), base.tokens(0), "after an adapter")


CHECKS = [
    cached_equals_cold,
    together_equals_alone,
    choices_have_their_own_logprobs,
    limits_and_stops_hold,
    cancelling_frees_everything,
]


def checks_for(loaded: Runner | Generator) -> list[Callable[[Client], Coroutine[None, None, None]]]:
    if isinstance(loaded, Generator) and not loaded.generates:
        return [batched_vectors_equal_single_ones]
    return [*CHECKS, adapters_share_no_prefix] if loaded.adapters else [*CHECKS]
