"""`/api/pull`: downloads a model from the hub, with its progress."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from contextvars import copy_context
from hashlib import sha256

from gateway import Exchange, Gateway
from gateway_ollama.catalogue import PullRequest
from gateway_ollama.requests import Json

PROGRESS_SECONDS = 0.1


async def pull(gateway: Gateway, exchange: Exchange[PullRequest], name: str) -> None:
    """Programs pull their model as they start, whether or not it is there."""
    async with aclosing(_steps(gateway, name)) as steps:
        if not exchange.body.stream:
            return await exchange.send([step async for step in steps][-1])
        first = await anext(steps)  # A quick refusal gets its own status.
        async with exchange.stream("ndjson") as send:
            await send(first)
            async for step in steps:
                await send(step)


async def _steps(gateway: Gateway, name: str) -> AsyncGenerator[Json, None]:
    from gateway_common.hub import ON_PROGRESS  # Its HTTP client is slow to import.

    step: Json = {"status": "pulling manifest"}

    def note(completed: int, total: int) -> None:
        nonlocal step
        if pulling.done():
            raise InterruptedError("Its client has left.")
        # Clients draw a bar for each digest.
        digest = sha256(f"{name} {total}".encode()).hexdigest()
        sizes = {"total": total, "completed": completed}
        step = {"status": f"pulling {digest[:12]}", "digest": f"sha256:{digest}", **sizes}

    context = copy_context()
    context.run(ON_PROGRESS.set, note)
    pulling, sent = asyncio.create_task(gateway.pull(name), context=context), None
    try:
        done: set[asyncio.Task[None]] = set()
        while not done:
            done, _ = await asyncio.wait([pulling], timeout=PROGRESS_SECONDS)
            if done:
                pulling.result()
            # A model that is here already has no steps.
            if step != sent and not (done and "total" not in step):
                sent = step
                yield step
    finally:
        pulling.cancel()
    yield {"status": "success"}
