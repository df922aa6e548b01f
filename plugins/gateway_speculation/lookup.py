"""Finds what followed the latest of the longest matches of a reply's end, without a scan."""

from collections import defaultdict
from collections.abc import Sequence
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

SHORTEST_MATCH, LONGEST_MATCH = 3, 16
MOST_CANDIDATES = 32
# Three ids of this many bits fit in one integer.
ID_BITS = 21
Packable = TypeVar("Packable", int, NDArray[np.int64])


class PromptLookup:
    """One request's drafter. It indexes where each trigram ends.

    The choices of a request share the index, so each candidate is compared with the ids at hand.
    """

    def __init__(self) -> None:
        # The prompt's trigrams are sorted once. The reply's are added one by one.
        self._trigrams = self._ends = np.empty(0, np.int64)
        self._later: dict[int, list[int]] = defaultdict(list)
        self._indexed = 0

    def __call__(self, ids: NDArray[np.int32], most: int) -> Sequence[int]:
        if len(ids) <= SHORTEST_MATCH or not (ends := self._candidates(ids)):
            return ()
        back = np.arange(min(LONGEST_MATCH, len(ids)))
        positions = np.array(ends)[:, None] - back
        same = (ids[positions] == ids[-1 - back]) & (positions >= 0)
        length, end = max(zip(same.cumprod(1).sum(1).tolist(), ends, strict=True))
        if length < SHORTEST_MATCH:
            return ()
        # A longer match earns a longer draft.
        return list(ids[end + 1 : end + 1 + min(most, length - 1)].tolist())

    def _candidates(self, ids: NDArray[np.int32]) -> list[int]:
        """The latest earlier positions at which the last trigram may end."""
        last = len(ids) - 1
        if not self._indexed:
            trigrams = _pack(
                *(ids[start : last - 2 + start].astype(np.int64) for start in range(3))
            )
            order = trigrams.argsort(kind="stable")
            self._trigrams, self._ends, self._indexed = trigrams[order], order + 2, last
        start = min(self._indexed, last)
        tail = ids[start - 2 :].tolist()
        for end, trigram in enumerate(map(_pack, tail, tail[1:], tail[2:]), start):
            self._later[trigram].append(end)
        self._indexed = max(self._indexed, len(ids))
        first, stop = self._trigrams.searchsorted((trigram, trigram + 1)).tolist()
        ends = self._ends[first:stop][-MOST_CANDIDATES:].tolist()
        return [end for end in ends + self._later[trigram][-MOST_CANDIDATES:] if end < last]


def _pack(first: Packable, second: Packable, third: Packable) -> Packable:
    return (first << ID_BITS | second) << ID_BITS | third
