"""Which blocks of the KV cache each sequence holds. A block is one token, and forks share it."""

from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Indexes: TypeAlias = NDArray[np.int64]


class BlockTable:
    def __init__(self, blocks: int, sequences: int, *, is_packed: bool = False) -> None:
        """With `is_packed`, the lowest blocks are used first, so that the rest take no memory."""
        self._is_packed = is_packed
        self.tables: list[Indexes] = [np.empty(0, np.int64)] * sequences
        """For each sequence, the block of each position."""
        self._references = np.zeros(blocks, np.int16)

    def extend(self, sequence: int, count: int) -> None:
        """Adds blocks, next to the last where they are free: a run can be read where it lies."""
        while count:
            table = self.tables[sequence]
            start = int(table[-1]) + 1 if len(table) else len(self._references)
            if start == len(self._references) or self._references[start]:
                start = self._roomy_start(count)
            taken = np.flatnonzero(self._references[start : start + count])
            end = start + int(taken[0]) if len(taken) else min(start + count, len(self._references))
            self._references[start:end] = 1
            self.tables[sequence] = np.concatenate((table, np.arange(start, end)))
            count -= end - start

    def fork(self, source: int, target: int) -> None:
        self.tables[target] = self.tables[source]
        self._references[self.tables[source]] += 1

    def trim(self, sequence: int, length: int) -> None:
        self._references[self.tables[sequence][length:]] -= 1
        self.tables[sequence] = self.tables[sequence][:length]

    def _roomy_start(self, count: int) -> int:
        """In the widest gap, with as much room left to grow as its neighbour has."""
        if self._is_packed and not self._references[lowest := int(self._references.argmin())]:
            return lowest
        edges = np.flatnonzero(np.diff(self._references == 0, prepend=False, append=False))
        if not len(edges):
            raise MemoryError("The KV cache is full.")
        starts, ends = edges[::2], edges[1::2]
        widest = (ends - starts).argmax()
        start, spare = int(starts[widest]), int(ends[widest] - starts[widest]) - count
        return start + max(spare, 0) // 2 if start else 0
