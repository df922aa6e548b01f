"""A draft model's prefix cache: which tokens each of its sequences holds."""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from gateway import Draft, Runner


@dataclass(slots=True, eq=False)
class Slot:
    id: int
    scope: str
    wanted: NDArray[np.int32]
    """It has room for these tokens, and holds the first `length` of them."""
    length: int = 0


class DraftCache:
    """It counts a shared prefix once for each sequence, so it never overfills the runner."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._live: dict[Draft, Slot] = {}
        self._idle: list[Slot] = []  # Least recently used first.

    def place(self, draft: Draft) -> Slot | None:
        """A slot with a prefix of the draft's ids, short of the last. None if there is no room."""
        ids, capacity = draft.ids, self._runner.capacity
        for finished in [each for each in self._live if each.is_finished]:
            self._idle.append(self._live.pop(finished))
        others = [slot for each, slot in self._live.items() if each is not draft]
        room = capacity.tokens - sum(len(slot.wanted) for slot in others) - len(ids)
        if room < 0 or len(ids) > capacity.context_length or len(others) == capacity.sequences:
            return None
        slot = self._live[draft] = self._live.get(draft) or self._acquire(draft)
        self._roll_back(slot, _common_prefix(slot, ids))
        slot.wanted = ids
        while sum(each.length for each in self._idle) > room:
            self._runner.release(self._idle.pop(0).id)
        return slot

    def clear(self) -> None:
        self._live, self._idle = {}, []
        for sequence in range(self._runner.capacity.sequences):
            with suppress(Exception):
                self._runner.release(sequence)

    def _acquire(self, draft: Draft) -> Slot:
        ids, scope = draft.ids, draft.generation.cache_scope
        slots = [*self._idle, *self._live.values()]
        peers = (slot for slot in slots if slot.scope == scope)
        source = max(peers, key=lambda slot: _common_prefix(slot, ids), default=None)
        shared = _common_prefix(source, ids) if source else 0
        free = set(range(self._runner.capacity.sequences)) - {slot.id for slot in slots}
        # Most of what it holds is this conversation's, or there is no sequence to copy it to.
        if source and source in self._idle and (2 * shared > source.length or not free):
            self._idle.remove(source)
            return source
        if not free:
            self._runner.release(oldest := self._idle.pop(0).id)
            free = {oldest}
        if not source or not shared:
            return Slot(min(free), scope, ids)
        self._runner.fork(source.id, min(free))
        return Slot(min(free), scope, source.wanted, source.length)

    def _roll_back(self, slot: Slot, length: int) -> None:
        if length == slot.length:
            return
        if length and self._runner.can_trim_to(slot.id, length):
            self._runner.trim(slot.id, length)
            slot.length = length
        else:
            self._runner.release(slot.id)
            slot.length = 0


def _common_prefix(slot: Slot, ids: NDArray[np.int32]) -> int:
    size = min(slot.length, len(ids) - 1)
    differences = np.flatnonzero(slot.wanted[:size] != ids[:size])
    return int(differences[0]) if len(differences) else size
