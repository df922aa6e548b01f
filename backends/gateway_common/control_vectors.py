"""Reads llama.cpp's control vectors: a direction to add to the output of each of some layers."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from gateway import StartupError

SCALED = re.compile(r"(.*\.gguf)(?::(.*))?", re.IGNORECASE)
LARGEST_SCALE = 100


@dataclass(frozen=True)
class GgufAdapter:
    path: Path
    directions: NDArray[np.float32] | None
    """A row for each layer, times the scale. None for a LoRA."""


def read_gguf_adapter(source: str, layers: int, width: int) -> GgufAdapter | None:
    """None unless `source` is a GGUF, perhaps with a scale after a colon."""
    if not (found := SCALED.fullmatch(source)):
        return None
    import gguf  # Serving has no other use for it.

    path = _file(found[1])
    try:
        reader, scale = gguf.GGUFReader(path), float(found[2] or 1)
        is_vector = reader.fields["general.architecture"].contents() == "controlvector"
    except (ValueError, LookupError, OSError) as error:
        raise StartupError(f"it is no GGUF, or its scale is no number: {error}") from error
    if not is_vector:
        if found[2] is not None:
            raise StartupError("only a control vector takes a scale.")
        return GgufAdapter(path, None)
    if not abs(scale) <= LARGEST_SCALE:
        raise StartupError(f"its scale must be between -{LARGEST_SCALE} and {LARGEST_SCALE}.")
    directions = np.zeros((layers, width), np.float32)
    for tensor in reader.tensors:
        layer = re.fullmatch(r"direction\.([1-9]\d*)", tensor.name)
        if not layer or tensor.data.dtype != np.float32 or not np.isfinite(tensor.data).all():
            raise StartupError(f"its tensor '{tensor.name}' is no layer's direction, in float32.")
        if int(layer[1]) >= layers or tensor.data.shape != (width,):
            raise StartupError(f"it is for another base: this has {layers} layers of {width}.")
        directions[int(layer[1])] += scale * tensor.data
    if not reader.tensors:
        raise StartupError("it has no directions.")
    return GgufAdapter(path, directions)


def _file(source: str) -> Path:
    repository, colon, name = source.partition(":")
    if (path := Path(os.path.expanduser(source))).is_file():
        return path
    if not colon:
        raise StartupError(f"there is no file {path}.")
    from gateway_common import hub  # Its HTTP client is slow to import.

    return hub.fetch_file(repository, name, None)
