"""Parses a body, once it has been measured. The rows of `prompt_embeds` become arrays."""

import math
from contextlib import suppress
from itertools import chain
from typing import Any

import msgspec
import numpy as np
from pydantic_core import from_json

from gateway.api.measuring import FIELD, require_few_values
from gateway.api.tensors import NOT_ROWS
from gateway.decoding.arrays import Floats
from gateway.errors import RequestError
from gateway.request.limits import require_within
from gateway.settings.schema import Limits

LARGE_BYTES = 2**17
SLICE_BYTES = 2**18
MOST_DIMENSIONS = 3


class _AnyList(msgspec.Struct, array_like=True):
    """Matches a list, and builds none of its items."""


def parse_json(raw: bytearray, limits: Limits) -> dict[str, Any]:
    require_few_values(raw, limits, as_arrays=False)
    data = _as_object(_parse(raw))
    _check_values(list(data.values()), limits)
    return data


def parse_tensors(raw: bytearray, limits: Limits) -> dict[str, Any]:
    is_large = len(raw) > min(LARGE_BYTES, limits.json_values)
    require_few_values(raw, limits, as_arrays=is_large)
    data = _as_object(_parse_large(raw, limits) if is_large else _parse(raw))
    # The engine checks the embeddings, and can say where a NaN is.
    _check_values([value for name, value in data.items() if name != FIELD], limits)
    return data


def _as_object(data: Any) -> dict[str, Any]:
    if not isinstance(data, dict):
        raise RequestError("The body must be a JSON object.")
    return data


def _parse(raw: bytes | bytearray) -> Any:
    try:
        return from_json(raw)
    except ValueError as error:
        if "recursion limit" in str(error):
            message = "The body is nested far beyond this server's limits.json_depth."
            raise RequestError(message, code="limit_exceeded") from None
        raise RequestError(f"The body is not valid JSON: {error}.") from None


def _parse_large(raw: bytearray, limits: Limits) -> Any:
    """Row by row, which takes a fraction of the memory and lets other threads run in between."""
    try:
        fields = msgspec.json.decode(raw, type=dict[str, msgspec.Raw])
    except (ValueError, RecursionError):  # The other parser takes a NaN, and words each fault.
        require_few_values(raw, limits, as_arrays=False)
        return _parse(raw)
    if (rows := fields.pop(FIELD, None)) is None:
        fields.clear()
        return _parse(raw)
    data = {name: _parse(bytes(value)) for name, value in fields.items()}
    try:
        return data | {FIELD: _parse_embeddings(rows, MOST_DIMENSIONS)}
    except (msgspec.DecodeError, UnicodeError):
        raise RequestError(f"{FIELD}: {NOT_ROWS}.", param=FIELD) from None


def _parse_embeddings(raw: msgspec.Raw, dimensions: int) -> Any:
    """Decoding stops at the first item that does not fit, so trying a wrong shape costs nothing."""
    if dimensions == MOST_DIMENSIONS:
        with suppress(msgspec.ValidationError):
            return msgspec.json.decode(raw, type=str | list[str] | None)
    if dimensions > 1:
        try:
            msgspec.json.decode(raw, type=list[_AnyList])
        except msgspec.ValidationError:
            pass
        else:
            items = msgspec.json.decode(raw, type=list[msgspec.Raw])
            return [_parse_embeddings(each, dimensions - 1) for each in items]
    return _parse_numbers(bytes(raw))


def _parse_numbers(text: bytes) -> Floats:
    """A slice at a time, since Python's numbers take eight times the memory of their text."""
    slices, start = [], 0
    while start < len(text):
        comma = text.find(b",", start + SLICE_BYTES)
        end = len(text) if comma < 0 else comma
        listed = b"[" * bool(start) + text[start:end] + b"]" * (comma >= 0)
        with np.errstate(over="ignore"):  # The engine refuses infinities, by their position.
            slices.append(np.array(msgspec.json.decode(listed, type=list[float]), np.float32))
        start = end + 1
    return np.concatenate(slices)


def _check_values(level: list[Any], limits: Limits) -> None:
    depth = 1
    while level:
        if not all(math.isfinite(each) for each in level if type(each) is float):
            raise RequestError("The body is not valid JSON: it has a NaN or an infinity.")
        inner = [each for each in level if type(each) in (dict, list)]
        depth += bool(inner)
        level = [*chain.from_iterable(it.values() if type(it) is dict else it for it in inner)]
    require_within(limits, "json_depth", depth, None)
