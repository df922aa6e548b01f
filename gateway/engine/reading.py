"""A prompt as the engine reads it, and as the prefix cache knows it."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from gateway.decoding.sampler import Floats, Ids
from gateway.errors import RequestError, UnsupportedError

Keys: TypeAlias = NDArray[np.int64]
"""What each position holds: a token's id, or the negative digest of an embedding row."""

# Beyond this, half precision overflows, and a NaN in a shared cache can reach other requests.
LARGEST_VALUE = float(np.finfo(np.float16).max)


@dataclass(frozen=True, eq=False)
class Reading:
    keys: Keys
    embeddings: Floats | None = None
    checkpoint: int | None = None
    """Where to keep a copy of the state for later prompts, on a model that cannot trim."""

    @classmethod
    def of_tokens(cls, ids: Sequence[int]) -> Self:
        return cls(np.array(ids, np.int64))

    @classmethod
    def of_rows(cls, rows: Floats, width: int | None) -> Self:
        if width is None:
            raise UnsupportedError("prompt_embeds", "it takes only tokens")
        if problem := _problem(rows, width):
            raise RequestError(f"prompt_embeds: {problem}.", param="prompt_embeds")
        rows = np.ascontiguousarray(rows, np.float32)
        digests = b"".join(hashlib.blake2b(row, digest_size=8).digest() for row in rows)
        return cls(np.frombuffer(digests, np.int64) | np.iinfo(np.int64).min, rows)

    @property
    def ids(self) -> Ids:
        return self.keys[self.keys >= 0].astype(np.int32)

    @cached_property
    def pauses(self) -> list[int]:
        """Positions that no feed may cross. One feed has rows or tokens, and not both."""
        last_row = None if self.embeddings is None else len(self.embeddings)
        return [pause for pause in (self.checkpoint, last_row) if pause]


def common_prefix(first: Keys | Ids, second: Keys | Ids) -> int:
    size = min(len(first), len(second))
    differences = np.flatnonzero(first[:size] != second[:size])
    return int(differences[0]) if len(differences) else size


def _problem(rows: Floats, width: int) -> str | None:
    if rows.ndim != 2 or not rows.size:
        return f"the shape is {list(rows.shape)}, and should be [positions, {width}]"
    if rows.shape[1] != width:
        return f"the rows have {rows.shape[1]} values, and this model's have {width}"
    if len(wrong := np.argwhere(~(np.abs(rows) <= LARGEST_VALUE))):
        row, column = wrong[0]
        return (
            f"value {column} of row {row} is {rows[row, column]}, and should be a number within "
            f"±{LARGEST_VALUE:.0f}"
        )
    return None
