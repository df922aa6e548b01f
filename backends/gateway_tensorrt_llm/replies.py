"""Follows one request of ours through the library, as deltas and a count of cached tokens."""

from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import aclosing
from dataclasses import replace
from typing import Any, TypeAlias

from gateway import Branch, CacheScope, Delta, GatewayError, InlineChoice, TopLogits, Usage
from gateway_common.device_logits import sample_draws
from gateway_tensorrt_llm.abilities import Abilities
from gateway_tensorrt_llm.library import Library
from gateway_tensorrt_llm.processor import processor_for

Stream: TypeAlias = AsyncGenerator[Delta | Usage, None]

ENDED_EARLY = "TensorRT-LLM ended a reply early. Its cache may be too small."


async def drawn_by_us(
    library: Library, abilities: Abilities, choice: InlineChoice, scope: CacheScope
) -> Stream:
    while not choice.is_finished:
        prompt, draw = await choice.begin(sample_draws)
        params, tokens = abilities.inline_params(choice.branch), []
        with processor_for(draw, len(abilities.tokenizer.pieces)) as processor:
            params["logits_processor"] = processor
            async with aclosing(
                library.run(prompt, params, streaming=True, scope=scope)
            ) as updates:
                async for update in updates:
                    if not (tokens := update.outputs[0].token_ids):
                        continue
                    for delta in await choice.accept(len(prompt) + len(tokens), tokens[-1]):
                        yield delta
                    if not choice.is_current:
                        break
        if not tokens:
            raise GatewayError(ENDED_EARLY)
        yield Usage(cached_tokens=int(update.cached_tokens))


async def drawn_by_the_library(
    library: Library,
    branch: Branch,
    index: int,
    params_for: Callable[[Branch], Mapping[str, Any]],
    scope: CacheScope,
) -> Stream:
    while not branch.finish_reason:
        prompt, params = branch.ids.tolist(), params_for(branch)
        async with aclosing(library.run(prompt, params, streaming=True, scope=scope)) as updates:
            async for update in updates:
                is_last = update.finished  # It changes while the client reads.
                for delta in _catch_up(branch, len(prompt), update.outputs[0], params["end_id"]):
                    yield replace(delta, index=index)
                if is_last or branch.finish_reason:
                    break
        if not branch.finish_reason and len(branch.ids) < len(prompt) + params["max_tokens"]:
            raise GatewayError(ENDED_EARLY)
        yield Usage(cached_tokens=int(update.cached_tokens))


async def beams(
    library: Library, root: Branch, params: Mapping[str, Any], scope: CacheScope
) -> Stream:
    """Each response of a beam search replaces the last, so only the final one is of use."""
    final = await library.finish(root.ids.tolist(), params, scope=scope)
    for index, output in enumerate(final.outputs):
        deltas = _catch_up(branch := root.fork(), len(root.ids), output, params["end_id"])
        if not branch.finish_reason:
            raise GatewayError(ENDED_EARLY)
        for delta in deltas:
            yield replace(delta, index=index)
    yield Usage(cached_tokens=int(final.cached_tokens))


def _catch_up(branch: Branch, start: int, output: Any, end_id: int) -> list[Delta]:
    """Appends the tokens that are new. The library's own diffs can repeat."""
    known, sent = len(branch.ids) - start, len(branch.deltas)
    tokens = output.token_ids[known:]
    if output.finish_reason == "stop":
        tokens.append(end_id)  # One sampler leaves it out. After any other end, it is not read.
    for position, token in enumerate(tokens, known):
        if branch.finish_reason:
            break
        row = None
        if position < len(output.logprobs):
            scores = {id: each.logprob for id, each in output.logprobs[position].items()}
            row = TopLogits(scores, min(scores.values()))
        branch.append(token, row)
    return branch.deltas[sent:]
