"""Orders requests so that keys take turns, and within a key its requests do. Flex comes last."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from itertools import count

from gateway.engine.request.request import Request

# A sequence is kept free for this many times the work that a preemption lost.
GUARD_FACTOR = 8


class FairOrder:
    """All unfinished requests, running or not, with the most deserving first."""

    def __init__(self) -> None:
        self._arrivals: dict[Request, None] = {}
        self._by_request = _RoundRobin(lambda request: request.generation.request_id)
        self._by_key = _RoundRobin(lambda request: (request.key, request.is_flex))
        self._order: list[Request] | None = None

    def add(self, request: Request) -> None:
        self._arrivals[request], self._order = None, None

    def remove(self, request: Request) -> None:
        del self._arrivals[request]
        self._order = None
        for level in (self._by_request, self._by_key):
            level.places.pop(request, None)

    def reorder(self) -> None:
        """After a request has begun or ceased to give way, or to be flex."""
        self._order = None

    def __contains__(self, request: Request) -> bool:
        return request in self._arrivals

    def __len__(self) -> int:
        return len(self._arrivals)

    def __iter__(self) -> Iterator[Request]:
        if self._order is None:
            merged = self._by_key.merge(self._by_request.merge(self._arrivals))
            self._order = sorted(merged, key=lambda request: request.is_flex)
        return iter(self._order)


class PreemptionGuard:
    """Whoever has had to give up a sequence leaves one free for a while.

    A preempted request loses its slot, so a trickle of others would have it prefill for ever.
    """

    def __init__(self) -> None:
        self._key, self._until = "", 0
        self._request_id: str | None = None

    def note(self, preempted: Request, winner: Request, clock: int) -> None:
        if not preempted.gives_way:
            self._key, self._until = preempted.key, clock + GUARD_FACTOR * preempted.uncached
            is_same_key = preempted.key == winner.key
            self._request_id = preempted.generation.request_id if is_same_key else None

    def is_kept_from(self, request: Request, clock: int) -> bool:
        is_theirs = request.key == self._key and clock < self._until
        return is_theirs and self._request_id in (None, request.generation.request_id)


class _RoundRobin:
    """Ranks a request by the sequences that its group has ahead of it.

    Of two with the same rank, the one that has had it longer goes first. So the head of a group
    waits only for those that were heads before it, and none can starve.
    """

    def __init__(self, group_of: Callable[[Request], Hashable]) -> None:
        self.places: dict[Request, tuple[int, int]] = {}
        self._group_of = group_of
        self._clock = count()

    def merge(self, requests: Iterable[Request]) -> list[Request]:
        ahead = Counter[Hashable]()
        for request in requests:
            rank = ahead[group := self._group_of(request)]
            ahead[group] += 0 if request.gives_way else request.driver.width
            if request not in self.places or self.places[request][0] != rank:
                self.places[request] = rank, next(self._clock)
        return sorted(self.places, key=self.places.__getitem__)
