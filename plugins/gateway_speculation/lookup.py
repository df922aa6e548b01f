"""Finds what followed the latest of the longest matches of a reply's end, without a scan."""

from collections import defaultdict
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

SHORTEST_MATCH, LONGEST_MATCH = 3, 16
MOST_CANDIDATES = 32
REINDEXED = 4
# Three ids of this many bits fit in one integer.
ID_BITS = 21
Packable = TypeVar("Packable", int, NDArray[np.int64])


class PromptLookup:
    """It indexes where each trigram of one choice ends.

    The index also has rejected drafts, so each candidate is compared with the ids at hand.
    """

    def __init__(self) -> None:
        # The prompt's trigrams are sorted once. The reply's are added one by one.
        self._trigrams = self._ends = np.empty(0, np.int64)
        self._later: dict[int, list[int]] = defaultdict(list)
        self._indexed = 0

    def match(self, ids: NDArray[np.int32]) -> tuple[int, int]:
        """The length of the match, or 0, and the position that follows it."""
        if len(ids) <= SHORTEST_MATCH or not (ends := self._candidates(ids)):
            return 0, 0
        back = np.arange(min(LONGEST_MATCH, len(ids)))
        positions = np.array(ends)[:, None] - back
        same = (ids[positions] == ids[-1 - back]) & (positions >= 0)
        length, end = max(zip(same.cumprod(1).sum(1).tolist(), ends, strict=True))
        return (length, end + 1) if length >= SHORTEST_MATCH else (0, 0)

    def _candidates(self, ids: NDArray[np.int32]) -> list[int]:
        """The latest earlier positions at which the last trigram may end."""
        last = len(ids) - 1
        if not self._indexed:
            trigrams = _pack(
                *(ids[start : last - 2 + start].astype(np.int64) for start in range(3))
            )
            order = trigrams.argsort(kind="stable")
            self._trigrams, self._ends, self._indexed = trigrams[order], order + 2, last
        # The last few may have been a draft's.
        start = max(min(self._indexed, last) - REINDEXED, SHORTEST_MATCH - 1)
        tail = ids[start - 2 :].tolist()
        for end, trigram in enumerate(map(_pack, tail, tail[1:], tail[2:]), start):
            if end not in (ends := self._later[trigram])[-REINDEXED - 1 :]:
                ends.append(end)
        self._indexed = len(ids)
        first, stop = self._trigrams.searchsorted((trigram, trigram + 1)).tolist()
        ends = self._ends[first:stop][-MOST_CANDIDATES:].tolist()
        return [end for end in ends + self._later[trigram][-MOST_CANDIDATES:] if end < last]


def _pack(first: Packable, second: Packable, third: Packable) -> Packable:
    return (first << ID_BITS | second) << ID_BITS | third
