"""Makes a route of FastAPI's from an `Endpoint`."""

import asyncio
import time
from typing import Any

from fastapi import FastAPI, Request, Response
from pydantic import BaseModel

from gateway.api.auth import KEY_INDEX
from gateway.api.body import BodyReader
from gateway.api.connection import WhileConnected
from gateway.api.exchange import Endpoint, Exchange
from gateway.api.writer import Writer
from gateway.blame import blame
from gateway.core import Gateway
from gateway.errors import StartupError

LARGE_BYTES = 2**17


def add_endpoint(app: FastAPI, gateway: Gateway, endpoint: Endpoint[Any], owner: str) -> None:
    if any(getattr(route, "path", None) == endpoint.path for route in app.routes):
        raise StartupError(f"{owner} adds a second route {endpoint.path}.")
    reader = BodyReader(
        endpoint.body,
        gateway.fields[endpoint.route] if endpoint.route else None,
        ignore_unknown=gateway.settings.server.unknown_fields == "ignore",
    )

    async def create(request: Request) -> Response:
        arrived_at = time.monotonic()
        raw = bytearray()  # Joining a large body at the end would hold up the event loop.
        async for block in request.stream():
            raw += block
        is_large = len(raw) > LARGE_BYTES
        body, fields = await asyncio.to_thread(reader.read, raw) if is_large else reader.read(raw)
        key = request.scope.get(KEY_INDEX)

        async def respond(writer: Writer) -> None:
            with blame(owner):
                await endpoint.respond(Exchange(body, fields, key, arrived_at, gateway, writer))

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


def _describe_body(model: type[BaseModel], path: str) -> dict[str, Any]:
    """FastAPI does not parse the body, so it has to be told what /docs should show."""
    here = f"#/paths/{path.replace('/', '~1')}/post/requestBody/content/application~1json/schema"
    schema = model.model_json_schema(ref_template=here + "/$defs/{model}")
    return {"required": True, "content": {"application/json": {"schema": schema}}}
