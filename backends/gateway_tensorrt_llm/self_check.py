"""Tries at start-up what the backend assumes of the library, which changes between releases."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from uuid import uuid4

from gateway import (
    CacheScope,
    Decoding,
    Delta,
    GatewayError,
    Generation,
    Generator,
    Logits,
    Sampling,
)
from gateway_tensorrt_llm.abilities import Abilities
from gateway_tensorrt_llm.library import Library

PROMPT = (1, 2, 3)
# So hot that the library would never draw the same by itself.
SAMPLING = Sampling(seed=0, temperature=2, max_tokens=4, ignore_eos=True, n=2)
REUSED_TOKENS = 257


async def check_inline(
    generator: Generator, read: Callable[[list[int], int, str], Awaitable[list[Logits]]]
) -> str | None:
    """What is wrong, unless our processor gets the right rows and its tokens are taken."""
    generation = Generation(prompt=PROMPT, sampling=SAMPLING, logprobs=0)
    try:
        async with generator.generate(generation, Decoding()) as events:
            deltas = [it async for it in events if isinstance(it, Delta) and it.index]
        *earlier, last = (token for delta in deltas for token in delta.tokens)
        [row] = await read([*PROMPT, *(token.id for token in earlier)], 1, "")
    except Exception as error:
        return repr(error)
    is_right = abs(row.logprob(last.id) - (last.logprob or 0)) <= generator.tolerance
    return None if is_right else "a logits processor was given the wrong logits"


async def reuses_blocks(library: Library, abilities: Abilities, context_length: int) -> bool:
    """The library turns that off by itself for some models."""
    tokens, scope = [1] * min(REUSED_TOKENS, context_length), CacheScope(uuid4().hex)
    with suppress(GatewayError):  # It is in the log.
        await library.finish(tokens, abilities.one_token(), scope=scope)
        return bool(
            (await library.finish(tokens, abilities.one_token(), scope=scope)).cached_tokens
        )
    return False
