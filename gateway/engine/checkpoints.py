"""How far back a sequence can go, and where one that cannot trim takes checkpoints."""

import logging
from collections.abc import Iterable

from gateway.backend import Capacity, Runner
from gateway.engine.slots import Slot
from gateway.prompt_cache.snapshot import SHORTEST_PREFIX, Checkpoint

logger = logging.getLogger("gateway")

MOST_CHECKPOINTS = 32
# A long prefill takes some even where no fork is expected: at intervals, and before its end, where
# a question about a long text would be.
INTERVAL, TAIL = 4096, 256
# A snapshot that can trim is found by prefixes of multiples of this.
BLOCK = 16


def has_checkpoints(capacity: Capacity) -> bool:
    return capacity.can_save and not capacity.trims_freely


class Checkpoints:
    def __init__(self, runner: Runner) -> None:
        self._runner, self._capacity = runner, runner.capacity
        self._are_taken = has_checkpoints(runner.capacity)
        # Until its window is full, a sequence has lost nothing. So it needs no checkpoint until
        # then, and the one that it then takes serves every shorter length.
        self._whole = (self._capacity.window or 0) if self._capacity.can_trim else 0

    def take(self, slot: Slot) -> Checkpoint | None:
        try:
            return Checkpoint(slot.length, self._runner.checkpoint(slot.id))
        except Exception:
            logger.warning("The backend failed to take a checkpoint.", exc_info=True)
            return None

    def can_trim(self, slot: Slot, length: int) -> bool:
        return length == slot.length or self._runner.can_trim_to(slot.id, length)

    def reach(self, slot: Slot, length: int) -> int:
        """The longest prefix, up to `length`, that the slot can go back to."""
        if self.can_trim(slot, length):
            return length
        return min(found.length, length) if (found := self.serving(slot, length)) else 0

    def serving(self, slot: Slot, length: int) -> Checkpoint | None:
        """The one that comes closest to `length`."""
        usable = (it for it in reversed(slot.checkpoints) if it.length <= max(length, self._whole))
        return next(usable, None)

    def reach_when_restored(self, slot: Slot) -> list[int]:
        """The lengths that its snapshot could go back to. A saved window has nothing to spare."""
        trims = slot.length if self._capacity.can_trim else 0
        if self._capacity.window and slot.length > self._whole:
            trims = first.length if (first := self.serving(slot, 0)) else 0
        lengths = [
            *range(BLOCK, trims, BLOCK),
            *[slot.reuse.lasting] * (slot.reuse.lasting < trims),
        ]
        if not self._capacity.window:
            lengths = [each for each in lengths if self.can_trim(slot, each)]
        return sorted({*lengths, *(each.length for each in slot.checkpoints), slot.length} - {0})

    def plan(self, slot: Slot, goal: int, seen_fork: int) -> tuple[int, ...]:
        """For a prefill up to `goal`. The slot's prompt leaves a cached one at `seen_fork`."""
        start, lasting = slot.length, slot.reuse.lasting
        if not self._are_taken:  # A copy takes a whole sequence, so there is only one.
            return () if self._capacity.can_trim or not lasting else (lasting,)
        forks = [*slot.reuse.forks, seen_fork]
        fillers = [*range(INTERVAL, goal, INTERVAL), *[goal - TAIL] * (goal - start > 2 * TAIL)]
        planned = {lasting} if lasting > self._whole else set()
        planned |= {self._whole} if start < self._whole <= goal else set()
        before = [self._whole, *(each.length for each in slot.checkpoints), *planned]
        for length in (*sorted(forks), *fillers):
            if length >= max(start, self._whole) and _gain(length, before) >= SHORTEST_PREFIX:
                planned.add(length)
                before.append(length)
        return tuple(sorted(planned))

    def is_due(self, slot: Slot, count: int) -> bool:
        """Whether to take one before the slot is fed `count` more tokens."""
        if slot.checkpoints and slot.checkpoints[-1].length == slot.length:
            return False
        overflows = self._are_taken and 0 < slot.length <= self._whole < slot.length + count
        return overflows or slot.length in slot.planned


def _gain(length: int, others: Iterable[int]) -> int:
    """The prefill that a checkpoint at `length` saves, beside those at `others`."""
    return length - max(each for each in others if each <= length)
