"""Parses a body. One call of a parser keeps the GIL, so embeddings are read a slice at a time."""

import re
import secrets
import time
from contextlib import suppress
from itertools import chain
from typing import Any

import numpy as np
from pydantic_core import from_json

from gateway.api.tensors import to_floats
from gateway.decoding.arrays import Floats
from gateway.errors import RequestError
from gateway.request.limits import require_within
from gateway.settings.schema import Limits

FIELD = "prompt_embeds"
NAME = re.compile(rb'"%b"\s*:\s*' % FIELD.encode())
OPENING = re.compile(NAME.pattern + rb"(?=\[)")
# A list or a string takes far more memory than its brackets, and a true row is far longer.
ITEM_BYTES = 16
SLICE_BYTES = 2**15


def parse_body(raw: bytearray, limits: Limits) -> dict[str, Any]:
    """In `prompt_embeds`, each innermost list of numbers may have become an array."""
    if len(raw) > limits.body_bytes:
        require_within(limits, "body_bytes", _size_beside_rows(raw), None, 413)
    data = _parse(raw)
    require_within(limits, "json_depth", _depth(data), None)
    return data


def _size_beside_rows(raw: bytearray) -> int:
    """Naming the field must not let a body have more of anything else."""
    if not (name := NAME.search(raw)):
        return len(raw)
    # Neither rows nor base64 have these, and the next field or the body's end has one.
    start = name.end()
    end = _first_of(b":}", raw, start)
    items = raw.count(b"[", start, end) + raw.count(b'"', start, end)
    return len(raw) - (end - start) + ITEM_BYTES * items


def _first_of(marks: bytes, raw: bytearray, start: int) -> int:
    return min(at if (at := raw.find(mark, start)) >= 0 else len(raw) for mark in marks)


def _depth(data: dict[str, Any]) -> int:
    level, depth = list[Any]([data]), 0
    while level:
        inner = chain.from_iterable(each.values() if type(each) is dict else each for each in level)
        level, depth = [each for each in inner if type(each) in (dict, list)], depth + 1
    return depth


def _parse(raw: bytearray) -> dict[str, Any]:
    with suppress(
        ValueError, RecursionError
    ):  # The plain parser will say what is wrong, and where.
        if opening := OPENING.search(raw):
            return _parse_around(raw, opening.end())
    try:
        data = from_json(raw, allow_inf_nan=False)
    except ValueError as error:
        if "recursion limit" in str(error):
            message = "The body is nested far beyond this server's limits.json_depth."
            raise RequestError(message, code="limit_exceeded") from None
        raise RequestError(f"The body is not valid JSON: {error}.") from None
    if not isinstance(data, dict):
        raise RequestError("The body must be a JSON object.")
    return data


def _parse_around(raw: bytearray, start: int) -> dict[str, Any]:
    # Lists of numbers have neither of these, so they end before the first.
    end = raw.rindex(b"]", start, _first_of(b'"}', raw, start)) + 1
    mark = secrets.token_hex()
    data = from_json(raw[:start] + f'"{mark}"'.encode() + raw[end:], allow_inf_nan=False)
    if not isinstance(data, dict) or data.get(FIELD) != mark:
        raise ValueError("It was not the body's own field.")
    return data | {FIELD: _parse_lists(raw, start, end)}


def _parse_lists(raw: bytearray, start: int, end: int) -> Any:
    """Parses an outline, in which each innermost list is replaced by its number in quotes."""
    outline, arrays = bytearray(), list[Floats]()
    while start < end:
        closing = raw.index(b"]", start, end)
        if (opening := raw.rfind(b"[", start, closing)) < 0:
            outline += raw[start : closing + 1]
        else:
            outline += raw[start:opening] + b'"%d"' % len(arrays)
            arrays.append(_parse_numbers(raw, opening + 1, closing))
        start = closing + 1

    def filled(part: object) -> object:
        if isinstance(part, list):
            return list(map(filled, part))
        return arrays[int(part)] if isinstance(part, str) else part

    return filled(from_json(outline))


def _parse_numbers(raw: bytearray, start: int, end: int) -> Floats:
    parts = []
    while (cut := raw.find(b",", start + SLICE_BYTES, end)) >= 0:
        parts.append(_parse_slice(raw[start:cut]))
        start = cut + 1
        time.sleep(1e-5)  # A thread that wants the GIL would otherwise wait 5 ms each time.
    parts.append(_parse_slice(raw[start:end]))
    if len(parts) > 1 and not all(map(len, parts)):
        raise ValueError("A comma has no number beside it.")
    return np.concatenate(parts)


def _parse_slice(text: bytearray) -> Floats:
    """NaN is let through, so that the engine can say where it is."""
    values = from_json(b"[" + text + b"]")
    try:
        return to_floats(values)
    except ValueError as error:
        raise RequestError(f"{FIELD}: {error}.", param=FIELD) from None
