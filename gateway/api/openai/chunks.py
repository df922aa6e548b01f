"""Writes events as chunks. A whole reply is those same chunks, joined, so the two cannot differ."""

import asyncio
import time
from collections import defaultdict
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing
from typing import Any

from gateway.api.openai.dialect import Dialect, Json
from gateway.events import Delta, Event, Usage, merge
from gateway.request.attempt import Reply

TOKENS_BETWEEN_BREAKS = 256


class Chunks:
    def __init__(self, dialect: Dialect[Any], replies: Sequence[Reply]) -> None:
        self._dialect = dialect
        self._replies = replies
        self._usages: list[Usage] = []
        self._head = {
            "id": f"{dialect.id_prefix}-{replies[0].generation.request_id}",
            "object": dialect.chunk_object,
            "created": int(time.time()),
            "model": replies[0].model.name,
        }

    async def stream(self, *, include_usage: bool) -> AsyncGenerator[Json, None]:
        tail = {"usage": None} if include_usage else {}
        async with aclosing(self._choices()) as choices:
            async for choice in choices:
                yield {**self._head, "choices": [choice], **tail}
        if include_usage:
            yield {**self._head, "choices": [], "usage": self._usage()}

    async def collect(self) -> Json:
        joined: dict[int, Json] = defaultdict(dict)
        async with aclosing(self._choices()) as choices:
            async for choice in choices:
                merge(joined[choice["index"]], choice)
        return {
            **self._head,
            "object": self._dialect.reply_object,
            "choices": [self._dialect.whole(joined[index]) for index in sorted(joined)],
            "usage": self._usage(),
        }

    async def _choices(self) -> AsyncGenerator[Json, None]:
        opened = unbroken = 0
        async with aclosing(_interleave([reply.events for reply in self._replies])) as events:
            async for position, event in events:
                if isinstance(event, Usage):
                    self._usages.append(event)
                if not isinstance(event, Delta):
                    continue
                index = position * self._replies[position].generation.sampling.n + event.index
                blank = {"index": index, "logprobs": None, "finish_reason": None}
                # In order, since the SDK's stream helper keeps choices by their arrival.
                while opened <= index and (opening := self._dialect.opening()):
                    yield {**blank, "index": opened, **opening}
                    opened += 1
                choice = {**blank, **self._dialect.content(event)}
                merge(choice, {**event.extra, "finish_reason": event.finish_reason})
                if event.text or event.extra or event.finish_reason:
                    yield choice
                # Events that are ready never wait, so a backlog would keep the loop to itself.
                unbroken += 1 + len(event.tokens)
                if unbroken > TOKENS_BETWEEN_BREAKS:
                    unbroken = 0
                    await asyncio.sleep(0)

    def _usage(self) -> Json:
        prompt = sum(usage.prompt_tokens for usage in self._usages)
        completion = sum(usage.completion_tokens for usage in self._usages)
        cached = sum(usage.cached_tokens for usage in self._usages)
        reasoning = sum(usage.reasoning_tokens for usage in self._usages)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": cached},
            "completion_tokens_details": {"reasoning_tokens": reasoning},
        }


async def _interleave(
    streams: Sequence[AsyncIterator[Event]],
) -> AsyncGenerator[tuple[int, Event], None]:
    """The events of all the streams as they come, each with its stream's position."""
    if len(streams) == 1:
        async for event in streams[0]:
            yield 0, event
        return

    queue: asyncio.Queue[tuple[int, Event] | asyncio.Task[None]] = asyncio.Queue()

    async def pump(position: int) -> None:
        async for event in streams[position]:
            queue.put_nowait((position, event))
            await asyncio.sleep(0)

    pumps = [asyncio.create_task(pump(position)) for position in range(len(streams))]
    try:
        for task in pumps:
            task.add_done_callback(queue.put_nowait)
        for _ in pumps:
            while isinstance(item := await queue.get(), tuple):
                yield item
            item.result()
    finally:
        for task in pumps:
            task.cancel()
        await asyncio.gather(*pumps, return_exceptions=True)
