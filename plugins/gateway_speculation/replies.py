"""A model's earlier replies, to draft from. Each cache scope has its own."""

from array import array
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from gateway_speculation.lookup import LONGEST_MATCH, SHORTEST_MATCH

# The newer half fills, and the older one is then dropped. Both take about 30 MB.
TOKENS_IN_A_HALF = 2**16
SCOPE_COST = 8  # In tokens.
GRAMS = 8, SHORTEST_MATCH
BETWEEN_REPLIES = -1


@dataclass(slots=True)
class Corpus:
    tokens: "array[int]" = field(default_factory=lambda: array("i"))
    ends: dict[int, int] = field(default_factory=dict)
    """By an n-gram's hash, the position after its latest occurrence."""

    def add(self, reply: list[int]) -> None:
        for size in GRAMS:  # The last has nothing after it.
            grams = zip(*(reply[start:-1] for start in range(size)), strict=False)
            first = len(self.tokens) + size
            self.ends.update((hash(gram), end) for end, gram in enumerate(grams, first))
        self.tokens.extend((*reply, BETWEEN_REPLIES))

    def match(self, tail: Sequence[int]) -> tuple[int, int]:
        for size in GRAMS:
            if end := self.ends.get(hash(tuple(tail[-size:]))):
                most = min(len(tail), end)
                differing = (n for n in range(most) if tail[-1 - n] != self.tokens[end - 1 - n])
                return next(differing, most), end
        return 0, 0


class EarlierReplies:
    """Only the engine's thread uses it."""

    def __init__(self) -> None:
        self._halves = deque([defaultdict[str, Corpus](Corpus)], maxlen=2)  # The newer first.
        self._held = 0

    def add(self, scope: str, reply: list[int]) -> None:
        if len(reply := reply[: TOKENS_IN_A_HALF // 8]) <= SHORTEST_MATCH:
            return
        self._held += len(reply) + SCOPE_COST
        if self._held > TOKENS_IN_A_HALF:
            self._halves.appendleft(defaultdict(Corpus))
            self._held = len(reply) + SCOPE_COST
        self._halves[0][scope].add(reply)

    def match(self, scope: str, tail: Sequence[int], count: int) -> tuple[int, list[int]]:
        """How many of the last tokens of `tail` match, and up to `count` that followed them."""
        best, following = SHORTEST_MATCH - 1, list[int]()
        for half in self._halves:
            if corpus := half.get(scope):
                length, end = corpus.match(tail[-LONGEST_MATCH:])
                if length > best:
                    best, following = length, corpus.tokens[end : end + count].tolist()
        if BETWEEN_REPLIES in following:
            del following[following.index(BETWEEN_REPLIES) :]
        return (best, following) if following else (0, [])
