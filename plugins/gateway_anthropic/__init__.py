"""Anthropic's `/v1/messages`. A request becomes a chat, so every feature works here."""

from functools import partial
from typing import Any

from gateway import ContextError, Endpoint, Exchange, GatewayError, Generation, hookimpl
from gateway_anthropic.reply import MessageWriter
from gateway_anthropic.request import CountRequest, MessagesRequest

ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}


@hookimpl
def gateway_endpoints() -> list[Endpoint[Any]]:
    route = partial(Endpoint, error_body=_error_body, is_lenient=True)
    return [
        route("/v1/messages", MessagesRequest, _respond, is_batchable=True),
        route("/v1/messages/count_tokens", CountRequest, _count),
    ]


async def _respond(exchange: Exchange[MessagesRequest]) -> None:
    body = exchange.body
    async with exchange.generate(_generation(exchange)) as [reply]:
        writer = MessageWriter(body, reply)
        if body.stream:
            async with exchange.stream("typed", lambda: {"type": "ping"}) as send:
                async for event in writer.events():
                    await send(event)
        else:
            await exchange.send(await writer.whole())


async def _count(exchange: Exchange[CountRequest]) -> None:
    await exchange.send({"input_tokens": await exchange.count_tokens(_generation(exchange))})


def _generation(exchange: Exchange[MessagesRequest] | Exchange[CountRequest]) -> Generation:
    exchange.omit(*exchange.body.omitted())
    return exchange.with_fields(exchange.body.generation(), refused=exchange.body.refused)


def _error_body(error: GatewayError) -> dict[str, Any]:
    usual = "api_error" if error.status >= 500 else "invalid_request_error"
    message = str(error)
    # Anthropic's clients know this error by its words, and shorten the conversation by its numbers.
    if isinstance(error, ContextError) and error.tokens and error.limit:
        most = min(error.limit, error.tokens - 1)  # A reply needs room too.
        message = f"prompt is too long: {error.tokens} tokens > {most} maximum"
    elif error.code == "context_length_exceeded":
        message = f"prompt is too long: {message}"
    details = {"type": ERROR_TYPES.get(error.status, usual), "message": message}
    return {"type": "error", "error": details}
