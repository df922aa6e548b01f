"""An immutable list of tokens that grows in constant time."""

from collections.abc import Sequence
from typing import Generic, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

Int = TypeVar("Int", np.int32, np.int64)


class _Buffer(Generic[Int]):
    """Its first `length` entries never change, so any number of lists can be views of it."""

    def __init__(self, tokens: NDArray[Int]) -> None:
        self.data: NDArray[Int] = tokens
        self.length = len(tokens)

    def write(self, start: int, tokens: Sequence[int]) -> None:
        end = start + len(tokens)
        if end > len(self.data):
            grown = np.empty(end + end // 4 + 64, self.data.dtype)
            grown[:start] = self.data[:start]
            self.data = grown
        self.data[start:end] = tokens
        self.length = end


class TokenList(Generic[Int]):
    """A list shares its buffer with those that extend it. Only a list that diverges is copied."""

    __slots__ = ("_buffer", "array")

    def __init__(self, array: NDArray[Int], buffer: _Buffer[Int] | None = None) -> None:
        self.array: NDArray[Int] = array
        self._buffer: _Buffer[Int] = buffer or _Buffer(array)

    def extended(self, tokens: Sequence[int]) -> Self:
        buffer, start = self._buffer, len(self.array)
        end = start + len(tokens)
        if buffer.length > start:
            written = buffer.data[start : min(end, buffer.length)].tolist()
            if written != list(tokens[: len(written)]):
                buffer = _Buffer(self.array)
        if end > buffer.length:
            buffer.write(start, tokens)
        return type(self)(buffer.data[:end], buffer)

    def appended(self, token: int) -> Self:
        """As `extended`, in half the time."""
        buffer, end = self._buffer, len(self.array)
        if end != buffer.length or end == len(buffer.data):
            return self.extended((token,))
        buffer.data[end], buffer.length = token, end + 1
        return type(self)(buffer.data[: end + 1], buffer)

    def common_prefix(self, other: Self) -> int:
        if self._buffer is other._buffer:
            return min(len(self.array), len(other.array))
        return common_prefix(self.array, other.array)


def common_prefix(first: NDArray[Int], second: NDArray[Int]) -> int:
    size = min(len(first), len(second))
    differences = np.flatnonzero(first[:size] != second[:size])
    return int(differences[0]) if len(differences) else size
