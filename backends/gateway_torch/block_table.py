"""Which cells of the key-value cache each sequence holds. A fork shares them."""

from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Indexes: TypeAlias = NDArray[np.int64]


class Cells:
    def __init__(self, cells: int, sequences: int) -> None:
        self.held: list[Indexes] = [np.empty(0, np.int64)] * sequences
        """For each sequence, the cell of each position."""
        self._holders = np.zeros(cells, np.int16)

    def extend(self, sequence: int, count: int) -> None:
        """Adds cells, next to the last where they are free: a run can be read where it lies."""
        while count:
            held = self.held[sequence]
            start = int(held[-1]) + 1 if len(held) else len(self._holders)
            if start == len(self._holders) or self._holders[start]:
                start = self._roomy_start(count)
            taken = np.flatnonzero(self._holders[start : start + count])
            end = start + int(taken[0]) if len(taken) else min(start + count, len(self._holders))
            self._holders[start:end] = 1
            self.held[sequence] = np.concatenate((held, np.arange(start, end)))
            count -= end - start

    def fork(self, source: int, target: int) -> None:
        self.held[target] = self.held[source]
        self._holders[self.held[source]] += 1

    def trim(self, sequence: int, length: int) -> None:
        self._holders[self.held[sequence][length:]] -= 1
        self.held[sequence] = self.held[sequence][:length]

    def _roomy_start(self, count: int) -> int:
        """In the widest gap, with as much room left to grow as its neighbour has."""
        edges = np.flatnonzero(np.diff(self._holders == 0, prepend=False, append=False))
        if not len(edges):
            raise MemoryError("The key-value cache is full.")
        starts, ends = edges[::2], edges[1::2]
        widest = (ends - starts).argmax()
        start, spare = int(starts[widest]), int(ends[widest] - starts[widest]) - count
        return start + max(spare, 0) // 2 if start else 0
