"""Makes a route of FastAPI's from an `Endpoint`."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from fastapi import FastAPI, Request, Response
from pydantic import BaseModel

from gateway.api.body import BodyReader
from gateway.api.connection import WhileConnected
from gateway.api.exchange import Endpoint, Exchange
from gateway.api.measuring import FIELD
from gateway.api.middleware.size import TAKES_EMBEDDINGS
from gateway.api.parsing import LARGE_BYTES, parse_body
from gateway.api.writer import Writer
from gateway.context import current_request
from gateway.core import Core
from gateway.errors import RequestError, StartupError
from gateway.plugins.attribution import attribute_errors
from gateway.settings.schema import Limits

JSON = "application/json"


def add_endpoint(app: FastAPI, gateway: Core, endpoint: Endpoint[Any], owner: str) -> None:
    if any(getattr(route, "path", None) == endpoint.path for route in app.routes):
        raise StartupError(f"{owner} adds a second route {endpoint.path}.")
    limits = gateway.settings.limits
    reader = BodyReader(
        endpoint.body,
        gateway.fields[endpoint.dialect] if endpoint.dialect else None,
        limits,
        ignore_unknown=gateway.settings.server.unknown_fields == "ignore",
    )

    def read(raw: bytearray) -> tuple[Any, dict[str, Any]]:
        return reader.validate(parse_body(raw, limits))

    async def create(request: Request) -> Response:
        arrived_at = time.monotonic()
        # A form, which any page may send to any site, cannot have this type.
        if request.headers.get("content-type", "").partition(";")[0].strip().lower() != JSON:
            raise RequestError(f"The header Content-Type should be {JSON}.", status=415)
        request.scope[TAKES_EMBEDDINGS] = reader.takes(FIELD)
        async with _in_time(arrived_at, limits):
            raw = bytearray()  # Joining a large body at the end would hold up the event loop.
            async for block in request.stream():
                raw += block
            body, fields = (
                await asyncio.to_thread(read, raw) if len(raw) > LARGE_BYTES else read(raw)
            )
        key = current_request().key

        async def respond(writer: Writer) -> None:
            exchange = Exchange(
                body, fields, key.name if key else None, arrived_at, gateway, writer
            )
            async with _in_time(arrived_at, limits):
                with attribute_errors(owner):
                    await endpoint.respond(exchange)

        return WhileConnected(respond)

    app.post(endpoint.path, name=endpoint.path.strip("/").removeprefix("v1/"))(create)
    describe_others = app.openapi

    def describe() -> dict[str, Any]:
        """On demand, since it would take most of the time of start-up."""
        description = describe_others()
        operation = description["paths"][endpoint.path]["post"]
        if "requestBody" not in operation:
            operation["requestBody"] = _describe_body(reader.documented(), endpoint.path)
        return description

    app.openapi = describe  # type: ignore[method-assign]


@asynccontextmanager
async def _in_time(arrived_at: float, limits: Limits) -> AsyncIterator[None]:
    seconds = limits.request_seconds
    try:
        async with asyncio.timeout(arrived_at + seconds - time.monotonic()):
            yield
    except TimeoutError:
        message = f"The request is over this server's limits.request_seconds, which is {seconds:g}."
        raise RequestError(message, code="limit_exceeded", status=408) from None


def _describe_body(model: type[BaseModel], path: str) -> dict[str, Any]:
    """FastAPI does not parse the body, so it has to be told what /docs should show."""
    here = f"#/paths/{path.replace('/', '~1')}/post/requestBody/content/application~1json/schema"
    schema = model.model_json_schema(ref_template=here + "/$defs/{model}")
    return {"required": True, "content": {JSON: {"schema": schema}}}
