"""Answers chat and completions. A whole reply is the stream's chunks, joined, so they agree."""

import asyncio
import time
from collections import defaultdict
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from functools import partial

from gateway.api.openai.chat import ChatRequest
from gateway.api.openai.completions import CompletionRequest
from gateway.api.openai.request import GenerationRequest, Json, StreamOptions
from gateway.api.openai.usage import UsageCounter
from gateway.context import current_request
from gateway.core import Core
from gateway.events import Delta, Progress, Prompt, merge
from gateway.exchange import Endpoint, Exchange
from gateway.request.limits import require_within
from gateway.server import Reply
from gateway.utils.concurrency import interleave

TOKENS_BETWEEN_BREAKS = 256


def endpoints(gateway: Core) -> list[Endpoint[GenerationRequest]]:
    bodies = (ChatRequest, CompletionRequest)
    return [
        Endpoint(
            body.path,
            body,
            partial(_respond, gateway),
            body.dialect,
            content=body.content,
            is_batchable=True,
        )
        for body in bodies
    ]


async def _respond(gateway: Core, exchange: Exchange[GenerationRequest]) -> None:
    body, usage, once = exchange.body, UsageCounter(), Json()
    if (count := body.prompt_count()) > 1:
        require_within(
            gateway.settings.limits, "batch_size", count * (body.best_of or body.n), "prompt"
        )
    generations = body.generations(exchange.fields)
    async with (
        exchange.generate(*generations) as replies,
        aclosing(_choices(body, replies, usage, once)) as choices,
    ):
        head: Json = {
            "id": f"{body.id_prefix}-{replies[0].generation.request_id}",
            "object": body.chunk_object if body.stream else body.reply_object,
            "created": int(time.time()),
            "model": replies[0].model_name,
            "system_fingerprint": None,
        }
        if not body.stream:
            joined: dict[int, Json] = defaultdict(dict)
            async for choice in choices:
                merge(joined[choice["index"]], choice)
            whole = [body.whole_choice(joined[index]) for index in sorted(joined)]
            head |= body.whole_reply_fields
            if replies[0].generation.is_flex:
                head["service_tier"] = "flex"
            await exchange.send({**head, "choices": whole, "usage": usage.total(), **once})
            return
        options = body.stream_options or StreamOptions()
        tail: Json = {"usage": None} if options.include_usage else {}
        async with exchange.stream() as send:

            async def report(progress: Progress) -> None:
                choice = {**_blank(0), **body.choice_content(Delta())}
                await send({**head, "choices": [choice], "prompt_progress": progress})

            if body.return_progress:
                current_request().on_progress = report
            async for choice in choices:
                if options.continuous_usage_stats:
                    tail = {"usage": usage.so_far()}
                await send({**head, "choices": [choice], **tail, **once})
                once.clear()
            if tail:
                await send({**head, "choices": [], "usage": usage.total()})


async def _choices(
    body: GenerationRequest, replies: Sequence[Reply], usage: UsageCounter, once: Json
) -> AsyncGenerator[Json, None]:
    """The choice of each chunk. What belongs beside the choices is added to `once`."""
    opened = unbroken = 0
    async with aclosing(interleave([reply.events for reply in replies])) as events:
        async for position, event in events:
            usage.add(position, event)
            if not isinstance(event, Delta):
                once |= event.extra if isinstance(event, Prompt) else {}
                continue
            index = position * replies[position].generation.sampling.n + event.index
            blank = _blank(index)
            # In order, since the SDK's stream helper keeps choices by their arrival.
            while opened <= index:
                if opening := body.choice_opening():
                    yield {**blank, "index": opened, **opening}
                opened += 1
            for delta in _with_a_bare_ending(event) if event.finish_reason else (event,):
                choice = blank | body.choice_content(delta)
                if extra := delta.openai_extra:
                    merge(choice, extra)
                choice["finish_reason"] = delta.finish_reason
                if delta.text or extra or delta.finish_reason:
                    yield choice
            # Events that are ready never wait, so a backlog would keep the loop to itself.
            unbroken += 1 + len(event.tokens)
            if unbroken > TOKENS_BETWEEN_BREAKS:
                unbroken = 0
                await asyncio.sleep(0)


def _blank(index: int) -> Json:
    return {"index": index, "logprobs": None, "finish_reason": None}


def _with_a_bare_ending(last: Delta) -> Sequence[Delta]:
    """Some clients skip the chunk with the finish reason, since OpenAI's has no text."""
    extra = last.openai_extra
    if not last.text and "delta" not in extra:
        return [last]
    # A list has entries for the tokens. The rest, such as a beam's score, is about the choice.
    said = {
        key: value
        for key, value in extra.items()
        if key in ("delta", "logprobs") or isinstance(value, list)
    }
    rest = {key: value for key, value in extra.items() if key not in said}
    if isinstance(columns := said.get("logprobs"), Mapping):  # Clients read it from every chunk.
        rest["logprobs"] = {
            key: [] if isinstance(it, list) else None for key, it in columns.items()
        }
    return [Delta(text=last.text, extra=said), Delta(finish_reason=last.finish_reason, extra=rest)]
