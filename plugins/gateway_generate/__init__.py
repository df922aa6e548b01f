"""`/generate`, `/chat` and `/abort_request`, for programs that do not speak OpenAI."""

from collections.abc import Callable
from contextlib import AsyncExitStack
from typing import Any

from gateway import Delta, Endpoint, Exchange, hookimpl
from gateway_generate.aborts import Aborts
from gateway_generate.bodies import AbortBody, ChatBody, GenerateBody
from gateway_generate.layouts import ChatLayout, text_layout, token_layout

Layout = Callable[[Delta], dict[str, Any]]


class Generate:
    def __init__(self) -> None:
        self._aborts = Aborts()

    @hookimpl
    def gateway_endpoints(self) -> list[Endpoint[Any]]:
        return [
            Endpoint(
                "/generate",
                GenerateBody,
                self._generate,
                "completions",
                content="tensors",
                is_batchable=True,
            ),
            Endpoint("/chat", ChatBody, self._chat, "chat", is_batchable=True),
            Endpoint("/abort_request", AbortBody, self._abort),
        ]

    async def _generate(self, exchange: Exchange[GenerateBody]) -> None:
        await self._respond(exchange, token_layout if exchange.body.prompt is None else text_layout)

    async def _chat(self, exchange: Exchange[ChatBody]) -> None:
        await self._respond(exchange, ChatLayout())

    async def _abort(self, exchange: Exchange[AbortBody]) -> None:
        await exchange.send(
            {"aborted": self._aborts.abort((exchange.key_digest, exchange.body.trace_id))}
        )

    async def _respond(
        self, exchange: Exchange[GenerateBody] | Exchange[ChatBody], layout: Layout
    ) -> None:
        body, sent = exchange.body, list[Delta]()
        generation, count = body.generation(exchange.fields), body.n
        async with AsyncExitStack() as stack:
            send = None
            async with self._aborts.scope(
                (exchange.key_digest, body.trace_id), exchange.arrived_at
            ):
                # It is left outside the scope, where no abort can interrupt its observers.
                [reply] = await stack.enter_async_context(exchange.generate(generation))
                count = reply.generation.sampling.n
                if body.stream:
                    send = await stack.enter_async_context(exchange.stream("nul"))
                async for event in reply.events:
                    if isinstance(event, Delta):
                        if send:
                            await send(layout(event))
                        sent.append(event)
                count = 0  # It was not aborted, and a search may find fewer than `n`.
            ended = {delta.index for delta in sent if delta.finish_reason}
            cut = [Delta(n, finish_reason="abort") for n in range(count) if n not in ended]
            if body.stream:
                send = send or await stack.enter_async_context(exchange.stream("nul"))
                for delta in cut:
                    await send(layout(delta))
            else:
                first, *others = map(layout, Delta.join(sent + cut))
                await exchange.send(first | ({"choices": [first, *others]} if others else {}))
