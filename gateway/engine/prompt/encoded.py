"""A prompt as the engine prefills it, and as the prefix cache knows it."""

import hashlib
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from gateway.decoding.arrays import CacheKeys, Floats
from gateway.decoding.token_list import common_prefix
from gateway.engine.prompt.media import PromptTile
from gateway.errors import RequestError, UnsupportedError
from gateway.events import Token
from gateway.generation import Embeddings

# Beyond this, half precision overflows, and a NaN in a shared cache can reach other requests.
LARGEST_VALUE = float(np.finfo(np.float16).max)


@dataclass(frozen=True, eq=False)
class EncodedPrompt:
    keys: CacheKeys
    embeddings: Floats | None = None
    tiles: Sequence[PromptTile] = ()
    stable_length: int = 0
    """The prefix that the conversation's next turn should keep."""
    forks: tuple[int, ...] = ()
    """Where else later prompts may diverge. Known only for a model that takes checkpoints."""

    @classmethod
    def of_parts(cls, parts: Iterable[PromptTile | Sequence[int]]) -> Self:
        keys, tiles, length = [], [], 0
        for part in parts:
            if isinstance(part, PromptTile):
                part.start = length
                tiles.append(part)
            keys.append(part.keys() if isinstance(part, PromptTile) else np.array(part, np.int64))
            length += len(keys[-1])
        return cls(np.concatenate(keys), tiles=tiles)

    @classmethod
    def of_tokens(cls, ids: Sequence[int]) -> Self:
        return cls(np.array(ids, np.int64))

    @classmethod
    def of_rows(cls, prompt: Embeddings, width: int | None, placeholder: int | None = None) -> Self:
        if width is None:
            raise UnsupportedError("prompt_embeds", "it takes only tokens")
        rows, ids = prompt.rows, prompt.ids
        if ids and rows.ndim == 1:
            if len(rows) % width:
                raise _refusal(f"{len(rows)} values do not make rows of this model's {width}")
            rows = rows.reshape(-1, width)
        _check(rows, width)
        rows = np.ascontiguousarray(rows, np.float32)
        digests = b"".join(hashlib.blake2b(row, digest_size=8).digest() for row in rows)
        keys = np.frombuffer(digests, np.int64) | np.iinfo(np.int64).min
        if not ids or len(ids) == len(rows):
            return cls(keys, rows)
        places = np.array([id == placeholder for id in ids])
        if places.sum() != len(rows):
            among = f"{places.sum()} placeholders among them"
            among = "the model has no placeholder_token" if placeholder is None else among
            raise _refusal(f"there are {len(rows)} rows for {len(ids)} ids, and {among}")
        mixed = np.array([0 if id == placeholder else id for id in ids], np.int64)
        mixed[places] = keys
        return cls(mixed, rows)

    def boundary_after(self, position: int) -> int | None:
        """The next position that no feed may cross. A feed has embeddings or tokens, not both."""
        index = bisect_right(self._boundaries, position)
        return self._boundaries[index] if index < len(self._boundaries) else None

    @cached_property
    def _boundaries(self) -> list[int]:
        changes = np.flatnonzero(np.diff(self.keys < 0, append=False)) + 1
        ends = (tile.end for tile in self.tiles)
        return sorted([*changes.tolist(), *ends])

    def tile_at(self, position: int) -> PromptTile | None:
        index = bisect_right(self.tiles, position, key=lambda tile: tile.end)
        return next((it for it in self.tiles[index : index + 1] if it.start <= position), None)

    def cuts_a_tile(self, length: int) -> bool:
        return bool((tile := self.tile_at(length)) and tile.start < length)

    def embeddings_between(self, start: int, end: int) -> Floats | None:
        """None if these positions hold tokens."""
        if self.embeddings is None or self.keys[start] >= 0:
            return None
        first = np.count_nonzero(self.keys[:start] < 0)
        return self.embeddings[first : first + end - start]


@dataclass(frozen=True, eq=False)
class PromptLogprobs:
    """A prompt's tokens with their logprobs, as far as they are known."""

    keys: CacheKeys
    top: int
    tokens: list[Token]

    def learn_from(self, other: Self) -> None:
        if other.top >= self.top and len(other.tokens) > len(self.tokens):
            shared = other.tokens[len(self.tokens) : common_prefix(self.keys, other.keys)]
            self.tokens.extend(replace(each, top=each.top[: self.top]) for each in shared)

    def cut(self, length: int) -> Self:
        return replace(self, keys=self.keys[:length], tokens=self.tokens[:length])


def _check(rows: Floats, width: int) -> None:
    if rows.ndim != 2 or not rows.size:
        raise _refusal(f"the shape is {list(rows.shape)}, and should be [positions, {width}]")
    if rows.shape[1] != width:
        raise _refusal(f"the rows have {rows.shape[1]} values, and this model's have {width}")
    if not (fine := np.abs(rows) <= LARGEST_VALUE).all():
        row, column = divmod(int(fine.argmin()), width)
        raise _refusal(
            f"value {column} of row {row} is {rows[row, column]}, and should be a number within "
            f"±{LARGEST_VALUE:.0f}"
        )


def _refusal(problem: str) -> RequestError:
    return RequestError(f"prompt_embeds: {problem}.", param="prompt_embeds")
