"""Orders requests so that API keys take turns, and within a key its requests do."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import count

from gateway.engine.request import Request


class FairOrder:
    """All unfinished requests, running or not, with the most deserving first."""

    def __init__(self) -> None:
        self._arrivals: dict[Request, None] = {}
        self._by_request = _RoundRobin(lambda request: request.generation.request_id)
        self._by_key = _RoundRobin(lambda request: request.key)
        self._order: list[Request] | None = None

    def add(self, request: Request) -> None:
        self._arrivals[request], self._order = None, None

    def remove(self, request: Request) -> None:
        del self._arrivals[request]
        self._order = None
        for level in (self._by_request, self._by_key):
            level.places.pop(request, None)

    def __contains__(self, request: Request) -> bool:
        return request in self._arrivals

    def __len__(self) -> int:
        return len(self._arrivals)

    def __iter__(self) -> Iterator[Request]:
        if self._order is None:
            self._order = self._by_key.merge(self._by_request.merge(self._arrivals))
        return iter(self._order)


class _RoundRobin:
    """Ranks a request by the sequences that its group has ahead of it.

    Of two with the same rank, the one that has had it longer goes first. So the head of a group
    waits only for those that were heads before it, and none can starve.
    """

    def __init__(self, group_of: Callable[[Request], str]) -> None:
        self.places: dict[Request, tuple[int, int]] = {}
        self._group_of = group_of
        self._clock = count()

    def merge(self, requests: Iterable[Request]) -> list[Request]:
        ahead = Counter[str]()
        for request in requests:
            rank = ahead[group := self._group_of(request)]
            ahead[group] += request.width
            if request not in self.places or self.places[request][0] != rank:
                self.places[request] = rank, next(self._clock)
        return sorted(self.places, key=self.places.__getitem__)
