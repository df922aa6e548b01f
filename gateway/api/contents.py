"""The kinds of body that an endpoint may take. Each has a limit, and a way to become values."""

import asyncio
import re
from contextlib import AsyncExitStack, suppress
from typing import Any

from fastapi import Request
from pydantic_core import from_json
from starlette.datastructures import UploadFile

from gateway.api.body import BodyReader, Read
from gateway.api.measuring import FIELD, size_beside_embeddings
from gateway.api.middleware.size import BodyLimit
from gateway.api.parsing import LARGE_BYTES, parse_json, parse_tensors
from gateway.errors import GatewayError, RequestError
from gateway.exchange import Endpoint, Upload
from gateway.request.limits import require_within
from gateway.settings.schema import Limits
from gateway.utils.validation import FormValues

MOST_FORM_FIELDS, MOST_FORM_DEPTH = 4096, 16


class Json:
    media_type = "application/json"

    def __init__(self, max_bytes: int | None) -> None:
        self._own_limit = BodyLimit(max_bytes, "this route's limit") if max_bytes else None

    def limit(self, limits: Limits) -> BodyLimit:
        return self._own_limit or BodyLimit(limits.body_bytes)

    async def read(
        self, request: Request, reader: BodyReader[Any], limits: Limits, stack: AsyncExitStack
    ) -> Read[Any]:
        """`stack` is left when the response has ended."""

        def read() -> Read[Any]:
            return reader.validate(self._parse(raw, limits))

        raw = bytearray()  # Joining a large body at the end would hold up the event loop.
        async for block in request.stream():
            raw += block
        return await asyncio.to_thread(read) if len(raw) > LARGE_BYTES else read()

    def _parse(self, raw: bytearray, limits: Limits) -> dict[str, Any]:
        return parse_json(raw, limits)


class Tensors(Json):
    """Its `prompt_embeds` become arrays. The rest of it has the usual limit."""

    def limit(self, limits: Limits) -> BodyLimit:
        own = BodyLimit(limits.prompt_embeds_bytes, "this server's limits.prompt_embeds_bytes")
        return self._own_limit or max(own, BodyLimit(limits.body_bytes))

    def _parse(self, raw: bytearray, limits: Limits) -> dict[str, Any]:
        if len(raw) > limits.body_bytes and size_beside_embeddings(raw) > limits.body_bytes:
            raise BodyLimit(limits.body_bytes).refusal()
        data = parse_tensors(raw, limits)
        if data.get(FIELD) is not None and not self._own_limit:  # It may be under `body_bytes`.
            require_within(limits, "prompt_embeds_bytes", len(raw), None, 413)
        return data


class Form(Json):
    """Its files are spooled to the disk, with no name there."""

    media_type = "multipart/form-data"

    async def read(
        self, request: Request, reader: BodyReader[Any], limits: Limits, stack: AsyncExitStack
    ) -> Read[Any]:
        parsing = request.form(max_files=1, max_fields=MOST_FORM_FIELDS, max_part_size=2**16)
        values = FormValues()
        try:
            form = await stack.enter_async_context(parsing)
        except OSError as error:
            message = (
                f"The server cannot hold the upload in its temporary folder: {error.strerror}."
            )
            raise GatewayError(message, code="storage_full", status=507) from None
        for name, value in form.multi_items():
            if isinstance(value, UploadFile):
                values[name] = Upload(value.filename or name, value.file)
            else:
                _put(values, name, value, is_text=reader.takes_text(name))
        return reader.validate(values)


def content_of(endpoint: Endpoint[Any]) -> Json:
    usual = "tensors" if FIELD in endpoint.body.model_fields else "json"
    return {"json": Json, "tensors": Tensors, "form": Form}[endpoint.content or usual](
        endpoint.max_bytes
    )


def _put(values: dict[str, Any], name: str, text: str, *, is_text: bool) -> None:
    """SDKs spell a list as `name[]`, and an object as `name[key]`. People write JSON."""
    first, *keys = re.split(r"\]?\[", name.removesuffix("]"), maxsplit=MOST_FORM_DEPTH)
    value: Any = text
    if not (keys or is_text) and text.startswith(("[", "{")):
        with suppress(ValueError):  # The field's own type then says what is wrong.
            value = from_json(text, allow_inf_nan=False)
    parent, key = values, first
    for inner in keys:
        child = parent.setdefault(key, {} if inner else [])
        if isinstance(child, list) and keys[-1] == inner == "":
            child.append(value)
            return
        if not inner or not isinstance(child, dict):
            break
        parent, key = child, inner
    else:
        if key not in parent:
            parent[key] = value
            return
    message = f"{first[:64]}: it is given twice, or in two shapes. A list is spelt `name[]`."
    raise RequestError(message, param=first[:64])
