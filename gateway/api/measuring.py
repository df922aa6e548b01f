"""Measures a body without building its values, which take many times the memory of their text."""

from contextlib import suppress

import msgspec
import numpy as np

from gateway.request.limits import require_within
from gateway.settings.schema import Limits

FIELD = "prompt_embeds"
# A list, an object or a string takes far more memory than its brackets. A real row is far longer.
ITEM_BYTES = 16
COLLECTION_VALUES = 8
KEY_VALUES = 4
# What each mark counts for, outside a string and inside one. A string may be parsed as JSON later.
WEIGHTS = np.zeros((2, 256), np.uint8)
WEIGHTS[0, list(b",:[{")] = 1, KEY_VALUES, COLLECTION_VALUES, COLLECTION_VALUES
WEIGHTS[1, list(b"[{")] = 1
NOT_MARKS = bytes(set(range(256)).difference(b'",:[{'))
BLOCK_BYTES = 2**17
NOT_JSON = (msgspec.DecodeError, UnicodeError, RecursionError)


class _Embeddings(msgspec.Struct):
    prompt_embeds: msgspec.Raw = msgspec.Raw()


def size_beside_embeddings(raw: bytearray) -> int:
    """What counts against `limits.body_bytes`."""
    rows = bytes(_embeddings_in(raw))
    return len(raw) - len(rows) + ITEM_BYTES * sum(map(rows.count, b'[{"'))


def require_few_values(raw: bytearray, limits: Limits, *, as_arrays: bool) -> None:
    """With `as_arrays`, the numbers in `prompt_embeds` do not count."""
    if len(raw) * COLLECTION_VALUES <= limits.json_values:
        return
    if (count := count_values(raw)) <= limits.json_values:
        return
    if as_arrays and b'"' not in (rows := bytes(_embeddings_in(raw))):
        count -= rows.count(b",")
    if count > limits.json_values:
        require_within(limits, "json_values", count, _largest_field(raw, limits))


def count_values(raw: bytearray) -> int:
    """Each value by the mark before it, weighted by the memory that it will take."""
    count, escape, began_in_string = 0, b"", False
    for start in range(0, len(raw), BLOCK_BYTES):
        block = (escape + raw[start : start + BLOCK_BYTES]).replace(b"\\\\", b"")
        escape = b"\\" * block.endswith(b"\\")
        marks = np.frombuffer(block.replace(b'\\"', b"").translate(None, NOT_MARKS), np.uint8)
        quotes = np.append(began_in_string, marks == ord('"'))
        in_string = np.logical_xor.accumulate(quotes)
        count += int(WEIGHTS[in_string[1:].view(np.uint8), marks].sum())
        began_in_string = in_string[-1]
    return count


def _embeddings_in(raw: bytearray) -> msgspec.Raw:
    try:
        return msgspec.json.decode(raw, type=_Embeddings).prompt_embeds
    except NOT_JSON:
        return msgspec.Raw()


def _largest_field(raw: bytearray, limits: Limits) -> str | None:
    if raw.count(b":") * KEY_VALUES <= limits.json_values:  # Or the fields are too many.
        with suppress(*NOT_JSON):
            fields = msgspec.json.decode(raw, type=dict[str, msgspec.Raw])
            return max(fields, key=lambda name: len(fields[name]), default=None)
    return None
