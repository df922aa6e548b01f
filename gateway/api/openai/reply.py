"""Answers chat and completions. A whole reply is the stream's chunks, joined, so they agree."""

import asyncio
import time
from collections import defaultdict
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from functools import partial

from gateway.api.exchange import Endpoint, Exchange
from gateway.api.openai.chat import ChatRequest
from gateway.api.openai.completions import CompletionRequest
from gateway.api.openai.request import GenerationRequest, Json
from gateway.events import Delta, Usage, merge
from gateway.request.attempt import Reply
from gateway.request.limits import require_within
from gateway.settings.schema import Limits
from gateway.utils.concurrency import interleave

TOKENS_BETWEEN_BREAKS = 256


def endpoints(limits: Limits) -> list[Endpoint[GenerationRequest]]:
    bodies = (ChatRequest, CompletionRequest)
    return [Endpoint(body.path, body, partial(_respond, limits), body.dialect) for body in bodies]


async def _respond(limits: Limits, exchange: Exchange[GenerationRequest]) -> None:
    body, usages = exchange.body, list[Usage]()
    if (count := body.prompt_count()) > 1:
        require_within(limits, "batch_size", count * (body.best_of or body.n), "prompt")
    async with (
        exchange.generate(*body.generations(exchange.fields)) as replies,
        aclosing(_choices(body, replies, usages)) as choices,
    ):
        head = {
            "id": f"{body.id_prefix}-{replies[0].generation.request_id}",
            "object": body.chunk_object if body.stream else body.reply_object,
            "created": int(time.time()),
            "model": replies[0].model.name,
        }
        if body.stream:
            include_usage = body.stream_options and body.stream_options.include_usage
            tail = {"usage": None} if include_usage else {}
            async with exchange.stream() as send:
                async for choice in choices:
                    await send({**head, "choices": [choice], **tail})
                if include_usage:
                    await send({**head, "choices": [], "usage": _total(usages)})
        else:
            joined: dict[int, Json] = defaultdict(dict)
            async for choice in choices:
                merge(joined[choice["index"]], choice)
            whole = [body.whole_choice(joined[index]) for index in sorted(joined)]
            await exchange.send({**head, "choices": whole, "usage": _total(usages)})


async def _choices(
    body: GenerationRequest, replies: Sequence[Reply], usages: list[Usage]
) -> AsyncGenerator[Json, None]:
    """The choice of each chunk. Each prompt's usage is added to `usages`."""
    opened = unbroken = 0
    async with aclosing(interleave([reply.events for reply in replies])) as events:
        async for position, event in events:
            if not isinstance(event, Delta):
                usages += [event] if isinstance(event, Usage) else []
                continue
            index = position * replies[position].generation.sampling.n + event.index
            blank = {"index": index, "logprobs": None, "finish_reason": None}
            # In order, since the SDK's stream helper keeps choices by their arrival.
            while opened <= index:
                if opening := body.choice_opening():
                    yield {**blank, "index": opened, **opening}
                opened += 1
            choice = blank | body.choice_content(event)
            if event.extra:
                merge(choice, event.extra)
            choice["finish_reason"] = event.finish_reason
            if event.text or event.extra or event.finish_reason:
                yield choice
            # Events that are ready never wait, so a backlog would keep the loop to itself.
            unbroken += 1 + len(event.tokens)
            if unbroken > TOKENS_BETWEEN_BREAKS:
                unbroken = 0
                await asyncio.sleep(0)


def _total(usages: Sequence[Usage]) -> Json:
    prompt = sum(usage.prompt_tokens for usage in usages)
    accepted = sum(usage.accepted_prediction_tokens for usage in usages)
    rejected = sum(usage.rejected_prediction_tokens for usage in usages)
    predicted = {"accepted_prediction_tokens": accepted, "rejected_prediction_tokens": rejected}
    completion = sum(usage.completion_tokens for usage in usages) + rejected  # As OpenAI counts.
    cached = sum(usage.cached_tokens for usage in usages)
    reasoning = sum(usage.reasoning_tokens for usage in usages)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": cached},
        "completion_tokens_details": {"reasoning_tokens": reasoning}
        | (predicted if accepted or rejected else {}),
    }
