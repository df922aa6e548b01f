"""A runner's sequences as the engine knows them, and how many positions they hold together."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from gateway.decoding.arrays import CacheKeys
from gateway.engine.prompt.encoded import PromptLogprobs
from gateway.generation import CacheScope
from gateway.prompt_cache.snapshot import Checkpoint

NO_TOKENS: CacheKeys = np.empty(0, np.int64)


@dataclass(frozen=True, slots=True)
class Reuse:
    """How later prompts are expected to use a slot."""

    stable_length: int = 0
    """The prefix that the conversation's next turn should keep."""
    forks: tuple[int, ...] = ()
    """Where else they may diverge."""
    written_as: str | None = ""
    """The request whose deletion removes it from the disk. None if it may not go there."""
    is_flex: bool = False
    """Bulk work is not saved, or it would push out the saved conversations."""


@dataclass(slots=True, eq=False)
class Slot:
    """One of the runner's sequences, and the tokens that the KV cache holds for it."""

    id: int
    tokens: CacheKeys
    scope: CacheScope
    logprobs: PromptLogprobs | None = None
    length: int = 0
    reuse: Reuse = Reuse()
    checkpoints: tuple[Checkpoint, ...] = ()
    """In order of length."""
    planned: tuple[int, ...] = ()
    """The lengths at which it is to take checkpoints, in order."""
    restored_from: str | None = None
    """The tier of the snapshot that its present prompt began with."""
    is_saved: bool = False
    """Set while it is idle, if losing it would lose nothing."""


class SharedPositions:
    """Counts the positions in the KV cache, where a prefix that forks share is held once."""

    def __init__(self, sequences: int) -> None:
        # How many leading positions two sequences hold in common, by descent from one fork.
        self._shared = np.zeros((sequences, sequences), np.int32)
        self.used = 0

    def fork(self, source: Slot, target: Slot) -> None:
        shared = self._shared[source.id].copy()
        shared[source.id] = source.length
        self._shared[target.id, :] = self._shared[:, target.id] = shared

    def trim(self, slot: Slot, length: int) -> None:
        self.used -= min(self.own(slot), slot.length - length)
        self._share_at_most(slot, length)

    def unshare(self, slot: Slot, start: int) -> None:
        """The slot now has its own copy of the positions from `start` on."""
        self.used += self.shared_from(slot, start)
        self._share_at_most(slot, start)

    def shared_from(self, slot: Slot, start: int) -> int:
        return max(int(self._shared[slot.id].max()) - start, 0)

    def own(self, slot: Slot) -> int:
        """How many positions this slot alone holds."""
        return slot.length - self.shared_from(slot, 0)

    def held_by(self, slots: Iterable[Slot]) -> int:
        """How many there would be if only these slots were kept."""
        lengths = {slot.id: slot.length for slot in slots}
        ids = np.array([*lengths], np.intp)
        inherited = np.tril(self._shared[np.ix_(ids, ids)]).max(axis=1, initial=0).sum()
        return sum(lengths.values()) - int(inherited)

    def _share_at_most(self, slot: Slot, length: int) -> None:
        shared = np.minimum(self._shared[slot.id], length)
        self._shared[slot.id, :] = self._shared[:, slot.id] = shared
