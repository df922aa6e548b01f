"""The endpoint behind OpenAI's two dialects: start the generations, and write their chunks."""

from contextlib import aclosing

from gateway.api.body import BodyT
from gateway.api.exchange import Endpoint, Exchange
from gateway.api.openai.chunks import Chunks
from gateway.api.openai.dialect import Dialect
from gateway.request.limits import require_within
from gateway.settings.schema import Limits


def endpoint_for(dialect: Dialect[BodyT], limits: Limits) -> Endpoint[BodyT]:
    async def respond(exchange: Exchange[BodyT]) -> None:
        body = exchange.body
        if (count := dialect.count(body)) > 1:
            require_within(limits, "batch_size", count * (body.best_of or body.n), "prompt")
        async with exchange.generate(*dialect.generations(body, exchange.fields)) as replies:
            chunks = Chunks(dialect, replies)
            if not body.stream:
                await exchange.send(await chunks.collect())
                return
            include_usage = bool(body.stream_options and body.stream_options.include_usage)
            async with (
                exchange.stream() as send,
                aclosing(chunks.stream(include_usage=include_usage)) as stream,
            ):
                async for chunk in stream:
                    await send(chunk)

    return Endpoint(dialect.path, dialect.body, respond, dialect.name)
