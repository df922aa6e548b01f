"""The route behind every dialect: read the body, start its generations, write the reply."""

from collections.abc import Sequence
from contextlib import AsyncExitStack, aclosing
from dataclasses import replace
from typing import Any
from urllib.parse import quote

from fastapi import FastAPI, Request, Response
from pydantic import BaseModel

from gateway.api.body import BodyReader, BodyT
from gateway.api.chunks import Chunks
from gateway.api.dialect import Dialect, Json
from gateway.api.streaming import WhileConnected, Writer
from gateway.attempt import Reply
from gateway.core import Gateway
from gateway.generation import Generation
from gateway.together import together


def add_route(app: FastAPI, gateway: Gateway, dialect: Dialect[BodyT]) -> None:
    server = gateway.settings.server
    reader = BodyReader(
        dialect.body,
        gateway.fields[dialect.route],
        ignore_unknown=server.unknown_fields == "ignore",
    )

    async def create(request: Request) -> Response:
        body, fields = reader.read(await request.body())
        sampling = body.sampling()
        shared = Generation("", body.model, sampling, dialect.route, fields, stream=body.stream)
        generations = [replace(shared, prompt=prompt) for prompt in dialect.prompts(body)]

        async def respond(writer: Writer) -> None:
            async with AsyncExitStack() as stack:
                replies = await together(
                    stack.enter_async_context(gateway.generate(each)) for each in generations
                )
                writer.headers += _headers(replies)
                chunks = Chunks(dialect, shared.request_id, replies)
                if not body.stream:
                    return await writer.json(await chunks.collect())
                include_usage = bool(body.stream_options and body.stream_options.include_usage)
                async with aclosing(chunks.stream(include_usage=include_usage)) as stream:
                    return await writer.events(stream, server.keep_alive_seconds)

        return WhileConnected(respond)

    described = _describe_body(reader.documented(), dialect.path)
    app.post(dialect.path, name=dialect.route, openapi_extra=described)(create)


def _headers(replies: Sequence[Reply]) -> list[tuple[bytes, bytes]]:
    """Which way the request went. The prompts of a batch may have gone several."""
    ways = dict.fromkeys(f"{reply.model.backend}/{reply.way}" for reply in replies)
    return [(b"x-gateway-path", quote(",".join(ways), safe="/,").encode())]


def _describe_body(model: type[BaseModel], path: str) -> Json:
    """FastAPI does not parse the body, so it has to be told what /docs should show."""
    here = f"#/paths/{path.replace('/', '~1')}/post/requestBody/content/application~1json/schema"
    schema: dict[str, Any] = model.model_json_schema(ref_template=here + "/$defs/{model}")
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}
