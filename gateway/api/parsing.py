"""Parses a body. Only `prompt_embeds` may take one beyond `limits.body_bytes`."""

import math
from contextlib import suppress
from itertools import chain
from typing import Any

import msgspec
import numpy as np
from pydantic_core import from_json

from gateway.api.tensors import to_floats
from gateway.errors import RequestError
from gateway.request.limits import require_within
from gateway.settings.schema import Limits

FIELD = "prompt_embeds"
LARGE_BYTES = 2**17
# Decoding stops at the first item that does not fit, so trying the wrong one costs nothing.
SHAPES: tuple[Any, ...] = (list[int | float], list[list[np.ndarray]], list[np.ndarray])
# A list, an object or a string takes far more memory than its brackets. A real row is far longer.
ITEM_BYTES = 16


class _Embeddings(msgspec.Struct):
    prompt_embeds: msgspec.Raw = msgspec.Raw()


def size_beside_embeddings(raw: bytearray) -> int:
    """What counts against `limits.body_bytes`. It builds none of the body's values."""
    try:
        rows = bytes(msgspec.json.decode(raw, type=_Embeddings).prompt_embeds)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return len(raw)
    return len(raw) - len(rows) + ITEM_BYTES * sum(map(rows.count, b'[{"'))


def parse_body(raw: bytearray, limits: Limits) -> dict[str, Any]:
    """In `prompt_embeds`, each row may have become an array."""
    data = _parse_large(raw) if len(raw) > LARGE_BYTES else _parse(raw)
    if not isinstance(data, dict):
        raise RequestError("The body must be a JSON object.")
    if data.get(FIELD) is not None:
        require_within(limits, "prompt_embeds_bytes", len(raw), None, 413)
    # The engine checks the embeddings, and can say where a NaN is.
    _check_values([value for name, value in data.items() if name != FIELD], limits)
    return data


def _parse(raw: bytes | bytearray) -> Any:
    try:
        return from_json(raw)
    except ValueError as error:
        if "recursion limit" in str(error):
            message = "The body is nested far beyond this server's limits.json_depth."
            raise RequestError(message, code="limit_exceeded") from None
        raise RequestError(f"The body is not valid JSON: {error}.") from None


def _parse_large(raw: bytearray) -> Any:
    """Row by row, which takes a fraction of the memory and lets other threads run in between."""
    try:
        fields = msgspec.json.decode(raw, type=dict[str, msgspec.Raw])
    except (ValueError, RecursionError):  # The other parser takes a NaN, and words each fault.
        return _parse(raw)
    if FIELD not in fields:
        return _parse(raw)
    return {
        name: _parse_embeddings(value) if name == FIELD else _parse(bytes(value))
        for name, value in fields.items()
    }


def _parse_embeddings(raw: msgspec.Raw) -> Any:
    for shape in SHAPES:
        with suppress(ValueError, RecursionError):
            return msgspec.json.decode(raw, type=shape, dec_hook=lambda _, row: to_floats(row))
    return _parse(bytes(raw))


def _check_values(level: list[Any], limits: Limits) -> None:
    depth = 1
    while level:
        if not all(math.isfinite(each) for each in level if type(each) is float):
            raise RequestError("The body is not valid JSON: it has a NaN or an infinity.")
        inner = [each for each in level if type(each) in (dict, list)]
        depth += bool(inner)
        level = [*chain.from_iterable(it.values() if type(it) is dict else it for it in inner)]
    require_within(limits, "json_depth", depth, None)
