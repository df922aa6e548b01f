"""Reads embeddings from a body: nested lists, or what `torch.save` writes, in base64."""

import base64
import io
import math
import pickletools
import zipfile
from contextlib import suppress
from typing import Any

import numpy as np

from gateway.decoding.arrays import Floats
from gateway.generation import Embeddings

# numpy has no bfloat16, so that is read as bits.
STORAGES = {
    "torch DoubleStorage": "<f8",
    "torch FloatStorage": "<f4",
    "torch HalfStorage": "<f2",
    "torch BFloat16Storage": "<u2",
}
LITERALS = {"GLOBAL", "BINUNICODE", "BININT", "BININT1", "BININT2", "LONG1"}
LONGEST_DESCRIPTION = 4096
NOT_ROWS = "should be rows of numbers, all of one length"


def read_embeddings(value: object) -> list[Embeddings]:
    """A body's `prompt_embeds`, as one prompt or a batch of them. Raises `ValueError`."""
    match value:
        case [str(), *_] | [[list() | np.ndarray(), *_], *_]:
            return [Embeddings(_read_one(each)) for each in value]
    return [Embeddings(_read_one(value))]


def _read_row(numbers: object) -> Floats:
    if isinstance(numbers, np.ndarray):
        return numbers
    # numpy would take "1" and true for numbers.
    if isinstance(numbers, list) and set(map(type, numbers)) <= {int, float}:
        # The engine refuses infinities, by their position.
        with suppress(OverflowError), np.errstate(over="ignore"):
            return np.array(numbers, np.float32)
    raise ValueError(NOT_ROWS)


def _read_one(value: object) -> Floats:
    match value:
        case str():
            with np.errstate(over="ignore"):
                rows = _from_file(value)
            return rows[0] if rows.ndim == 3 and len(rows) == 1 else rows
        case [list() | np.ndarray() as first, *_]:
            found = list(map(_read_row, value))
            for index, row in enumerate(found):
                if len(row) != len(first):
                    raise ValueError(
                        f"should be rows all of one length, and row {index} has {len(row)} values "
                        f"where row 0 has {len(first)}"
                    )
            return np.stack(found)
    return _read_row(value)


def _from_file(text: str) -> Floats:
    try:
        archive = zipfile.ZipFile(io.BytesIO(base64.b64decode(text)))
        # A compressed part could unpack to any size, and torch writes none.
        parts = {
            part.filename.partition("/")[2]: part
            for part in archive.infolist()
            if part.compress_type == zipfile.ZIP_STORED
        }
        storage, key, offset, shape, strides = _describe(archive.read(parts["data.pkl"]))
        values = np.frombuffer(archive.read(parts[f"data/{key}"]), STORAGES[storage])
        if math.prod(shape) > len(values):
            raise ValueError("It has more values than its storage.")
        steps = [stride * values.itemsize for stride in strides]
        view = np.ndarray(shape, values.dtype, values, offset * values.itemsize, steps)
    except Exception:  # Each of these formats has its own ways to be broken.
        raise ValueError(
            "should be the base64 of a `torch.save` file with one dense tensor of floats"
        ) from None
    if view.dtype.kind == "u":
        return (view.astype(np.uint32) << 16).view(np.float32)
    return view.astype(np.float32)


def _describe(pickled: bytes) -> tuple[str, str, int, list[int], list[int]]:
    """Finds the tensor among the pickle's literals. Nothing is unpickled, so nothing can run."""
    operations = pickletools.genops(pickled[:LONGEST_DESCRIPTION])
    literals: list[Any] = [value for code, value, _ in operations if code.name in LITERALS]
    match [each for each in literals if each != "torch._utils _rebuild_parameter"]:
        case [
            "torch._utils _rebuild_tensor_v2",
            "storage",
            str(storage),
            str(key),
            str(_device),
            int(_size),
            int(offset),
            *rest,
            "collections OrderedDict",
        ]:
            numbers = [int(each) for each in rest]
            half = len(numbers) // 2
            return storage, key, offset, numbers[:half], numbers[half:]
    raise ValueError("It is not a tensor.")
