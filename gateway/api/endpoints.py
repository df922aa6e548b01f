"""Makes a route of FastAPI's from an `Endpoint`."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

from fastapi import FastAPI, Request, Response
from pydantic import BaseModel

from gateway.api.body import BodyReader, Unknown
from gateway.api.connection import WhileConnected
from gateway.api.contents import content_of
from gateway.api.exchange import HttpExchange
from gateway.api.middleware.size import BODY_LIMIT
from gateway.api.writer import Writer
from gateway.context import OWN_CONTEXT, current_caller
from gateway.core import Core
from gateway.errors import RequestError, StartupError
from gateway.exchange import Endpoint
from gateway.plugins.attribution import attribute_errors
from gateway.settings.schema import Limits


def add_endpoint(app: FastAPI, gateway: Core, endpoint: Endpoint[Any], owner: str) -> None:
    unknown: Unknown = "omit" if endpoint.is_lenient else gateway.settings.server.unknown_fields
    if endpoint.dialect and endpoint.dialect not in gateway.fields:
        raise StartupError(
            f"{owner} must give {endpoint.path} the dialect chat or completions, or none."
        )
    declared = gateway.fields[endpoint.dialect] if endpoint.dialect else None
    reader = BodyReader(gateway, endpoint.body, endpoint.dialect, unknown)
    content, own = content_of(endpoint), endpoint.body.model_fields
    is_all_in_the_path = bool(own) and all(f"{{{name}}}" in endpoint.path for name in own)
    has_body = endpoint.method == "POST" and not is_all_in_the_path
    if endpoint.is_batchable:
        gateway.batch_routes[endpoint.path] = {"stream": False} if "stream" in own else {}

    async def create(request: Request) -> Response:
        arrived_at, limits = time.monotonic(), gateway.settings.limits
        request.scope[BODY_LIMIT] = content.limit(limits)
        async with AsyncExitStack() as reading:
            if has_body:
                _check_type(request, endpoint, content.media_type)
                async with _in_time(arrived_at, limits):
                    body, fields, aliases = await content.read(request, reader, limits, reading)
            else:
                body, fields, aliases = reader.validate(_read_url(request))
            uploads = reading.pop_all()
        key = current_caller().name

        async def respond(writer: Writer) -> None:
            async with uploads, _in_time(arrived_at, limits) as timeout:
                if (own := request.scope.get(OWN_CONTEXT)) and own.is_flex:
                    timeout.reschedule(None)  # A batch's line gives way for as long as it must.
                exchange = HttpExchange(
                    body, fields, key, arrived_at, gateway, writer, unknown, aliases, timeout
                )
                with attribute_errors(owner):
                    await endpoint.respond(exchange)

        return WhileConnected(respond)

    name = endpoint.path.strip("/").removeprefix("v1/")
    app.add_api_route(endpoint.path, create, methods=[endpoint.method], name=name)
    if endpoint.error_body:
        app.state.error_bodies.append((app.routes[-1], endpoint.error_body))
    describe_others = app.openapi

    def describe() -> dict[str, Any]:
        """On demand, since it would take most of the time of start-up."""
        description = describe_others()
        operation = description["paths"][endpoint.path][endpoint.method.lower()]
        if not has_body:
            operation["parameters"] = _describe_url(endpoint)
        elif "requestBody" not in operation:
            operation["requestBody"] = _describe_body(
                reader.documented(), endpoint.path, content.media_type
            )
            schema = operation["requestBody"]["content"][content.media_type]["schema"]
            for name, plugin in declared.owners.items() if declared else ():
                schema["properties"].get(name, {})["x-plugin"] = plugin
        return description

    app.openapi = describe  # type: ignore[method-assign]


def _check_type(request: Request, endpoint: Endpoint[Any], wanted: str) -> None:
    """Any page may send a form to any site, but not JSON. Its request has an `Origin`."""
    given = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    is_from_a_page = "origin" in request.headers or "sec-fetch-site" in request.headers
    may_be_any = endpoint.is_lenient and endpoint.content != "form" and not is_from_a_page
    if given != wanted and not may_be_any:
        raise RequestError(f"The header Content-Type should be {wanted}.", status=415)


def _read_url(request: Request) -> dict[str, Any]:
    """`name[]` is how OpenAI's SDK writes a list."""
    given, lists = dict[str, str](), dict[str, list[str]]()
    for name, value in request.query_params.multi_items():
        if name.endswith("[]"):
            lists.setdefault(name[:-2], []).append(value)
        else:
            given[name] = value
    return {**given, **lists, **request.path_params}


@asynccontextmanager
async def _in_time(arrived_at: float, limits: Limits) -> AsyncIterator[asyncio.Timeout]:
    seconds = limits.request_seconds
    try:
        async with asyncio.timeout(arrived_at + seconds - time.monotonic()) as timeout:
            yield timeout
    except TimeoutError:
        message = f"The request is over this server's limits.request_seconds, which is {seconds:g}."
        raise RequestError(message, code="limit_exceeded", status=408) from None


def _describe_url(endpoint: Endpoint[Any]) -> list[dict[str, Any]]:
    described = []
    for name, schema in endpoint.body.model_json_schema()["properties"].items():
        place = "path" if f"{{{name}}}" in endpoint.path else "query"
        name += "[]" * (schema.get("type") == "array")
        described.append({"name": name, "in": place, "required": place == "path", "schema": schema})
    return described


def _describe_body(model: type[BaseModel], path: str, media_type: str) -> dict[str, Any]:
    """FastAPI does not parse the body, so it has to be told what /docs should show."""
    route, kind = path.replace("/", "~1"), media_type.replace("/", "~1")
    here = f"#/paths/{route}/post/requestBody/content/{kind}/schema"
    schema = model.model_json_schema(ref_template=here + "/$defs/{model}")
    return {"required": True, "content": {media_type: {"schema": schema}}}
