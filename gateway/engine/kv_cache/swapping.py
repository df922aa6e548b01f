"""Swaps sequences out of the KV cache and back in, where that is quicker than a prefill."""

import logging
import time
from bisect import bisect_right
from dataclasses import dataclass

from gateway.backend import Runner
from gateway.decoding.arrays import CacheKeys
from gateway.engine.kv_cache.slots import Slot
from gateway.engine.waiting import Wait
from gateway.prompt_cache.disk import SnapshotFile
from gateway.prompt_cache.snapshot import SHORTEST_PREFIX, Index, PrefixHasher, Snapshot
from gateway.prompt_cache.store import Entry, SnapshotStore

logger = logging.getLogger("gateway")

# In bytes a second, on the low side of what machines do.
COPY_RATE, READ_RATE = 2e9, 5e8
# A request stops waiting for a disk that is this much slower, and prefills.
PATIENCE, LEAST_WAIT_SECONDS = 20, 5


@dataclass(eq=False)
class SwapIn:
    """A snapshot that has more of a slot's prompt than the slot has."""

    entry: Entry
    length: int
    hasher: PrefixHasher
    reading: Wait | None = None

    @property
    def tier(self) -> str:
        return "disk" if isinstance(self.entry, SnapshotFile) else "memory"


class Swapper:
    def __init__(self, runner: Runner, store: SnapshotStore) -> None:
        self._runner, self.store = runner, store
        self._prefilled, self._prefill_seconds = 0, 0.0

    def note_prefill(self, tokens: int, seconds: float) -> None:
        self._prefilled += tokens
        self._prefill_seconds += seconds

    def swap_out(self, slot: Slot, prefixes: list[int], elsewhere: int) -> bool:
        """Saves a slot. Says whether it can now go without a loss that matters.

        Its snapshot could go back to `prefixes`. Another slot has `elsewhere` of its tokens.
        """
        if slot.reuse.is_flex:
            return True
        stable_length = prefixes[bisect_right(prefixes, slot.reuse.stable_length) - 1]
        if elsewhere >= stable_length or slot.length - elsewhere < SHORTEST_PREFIX:
            return True
        hasher = self.store.hasher(slot.tokens, slot.scope)
        if found := self.store.find(hasher, elsewhere):
            elsewhere = found[1]
        if elsewhere >= stable_length or (gain := slot.length - elsewhere) < SHORTEST_PREFIX:
            return True
        try:
            size = self._runner.state_size(slot.id)
            if not self._pays(gain, 2 * size / COPY_RATE) or not self.store.cache.has_room(size):
                return False
            state = self._runner.save(slot.id)
        except Exception:
            logger.warning("The backend failed to save a prompt.", exc_info=True)
            return False
        index = Index.of(hasher, stable_length, prefixes)
        snapshot = Snapshot(index, state, slot.checkpoints, hasher.secret())
        self.store.add(snapshot, hasher, written_as=slot.reuse.written_as)
        return True

    def find(self, tokens: CacheKeys, slot: Slot) -> SwapIn | None:
        if len(tokens) - slot.length < SHORTEST_PREFIX:
            return None
        hasher = self.store.hasher(tokens, slot.scope)
        found = self.store.find(hasher, slot.length + SHORTEST_PREFIX - 1)
        return SwapIn(*found, hasher) if found else None

    def is_worthwhile(self, swap: SwapIn, slot: Slot) -> bool:
        gain = swap.length - slot.length
        return gain >= SHORTEST_PREFIX and self._pays(gain, _seconds(swap.entry))

    def fetch(self, swap: SwapIn) -> Wait:
        """Its result is the snapshot, or None for a miss."""
        if not swap.reading:
            deadline = time.monotonic() + LEAST_WAIT_SECONDS + PATIENCE * _seconds(swap.entry)
            future = self.store.fetch(swap.entry, swap.hasher)
            swap.reading = Wait(future, keeps_place=True, deadline=deadline)
        return swap.reading

    def _pays(self, tokens: int, seconds: float) -> bool:
        """Until a prefill has been timed, anything does."""
        return tokens * self._prefill_seconds >= seconds * self._prefilled


def _seconds(entry: Entry) -> float:
    return entry.size / (READ_RATE if isinstance(entry, SnapshotFile) else COPY_RATE)
