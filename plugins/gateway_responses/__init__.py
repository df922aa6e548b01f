"""`/v1/responses`, without stored state. A request becomes a chat, so every feature works here."""

from typing import TYPE_CHECKING, Any

from gateway import Endpoint, Exchange, GatewayError, RequestError, hookimpl
from gateway_responses.request import ResponseRequest, as_chat, reword
from gateway_responses.response import ResponseWriter

if TYPE_CHECKING:
    from fastapi import FastAPI


@hookimpl
def gateway_endpoints() -> list[Endpoint[Any]]:
    return [Endpoint("/v1/responses", ResponseRequest, _respond)]


@hookimpl
def gateway_routes(app: "FastAPI") -> None:
    @app.api_route("/v1/responses/{id:path}", methods=["GET", "DELETE"], include_in_schema=False)
    async def stored() -> None:
        raise RequestError("This server stores no responses. Keep the reply itself.", status=404)


async def _respond(exchange: Exchange[ResponseRequest]) -> None:
    try:
        await _answer(exchange)
    except RequestError as error:
        raise reword(error) from None


async def _answer(exchange: Exchange[ResponseRequest]) -> None:
    async with exchange.generate(exchange.read_chat(as_chat(exchange.body))) as [reply]:
        writer = ResponseWriter(exchange.body, reply.generation, reply.model.name)
        if not exchange.body.stream:
            async for _ in writer.events(reply.events):
                pass
            await exchange.send(writer.response)
            return
        async with exchange.stream("typed") as send:
            try:
                async for event in writer.events(reply.events):
                    await send(event)
            except GatewayError as error:
                for event in writer.failure(reword(error)):
                    await send(event)
