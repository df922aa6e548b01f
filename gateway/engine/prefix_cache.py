"""Owns the KV cache's slots: those that requests are using, and the idle ones kept for reuse."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from gateway.backend import Runner
from gateway.decoding.arrays import CacheKeys
from gateway.decoding.token_list import common_prefix
from gateway.engine.prompt import PromptLogprobs

NO_TOKENS: CacheKeys = np.empty(0, np.int64)


@dataclass(slots=True, eq=False)
class Slot:
    """One of the runner's sequences, and the tokens that the KV cache holds for it."""

    id: int
    tokens: CacheKeys
    scope: str
    logprobs: PromptLogprobs | None = None
    length: int = 0


class PrefixCache:
    def __init__(self, runner: Runner, *, reuse: bool = True) -> None:
        self._runner = runner
        self._capacity = runner.capacity
        self._reuse = reuse
        self._free = list(reversed(range(self._capacity.sequences)))
        self._live: dict[int, Slot] = {}
        self._idle: dict[int, Slot] = {}  # Least recently used first.
        # How many leading positions two sequences hold in common, by descent from one fork.
        self._shared = np.zeros((self._capacity.sequences,) * 2, np.int32)
        self.used = 0
        self.live_shrinks = 0
        """How often a request has given up tokens, which is what makes room for another."""

    def acquire(self, tokens: CacheKeys, scope: str, current: Slot | None = None) -> Slot:
        """A live slot that holds as long a prefix of `tokens` as any of its scope can supply.

        `current` holds a prefix already. It is returned, or released if another does better.
        """
        source, length = self._longest_prefix(
            tokens, scope, longer_than=current.length if current else 0
        )
        if source is None:
            return current or self._allocate(scope)
        if current:
            self.release(current)
        spare = self._free or len(self._idle) > 1
        if source.id in self._idle and (length == source.length or not spare):
            slot = self._live[source.id] = self._idle.pop(source.id)
        else:
            if source.id in self._idle:
                self._idle[source.id] = self._idle.pop(source.id)
            slot = self.fork(source)
        self.trim(slot, length)
        return slot

    def recall(self, logprobs: PromptLogprobs, scope: str) -> None:
        """Adds what other prompts with the same beginning have found."""
        for slot in (*self._idle.values(), *self._live.values()) if self._reuse else ():
            if slot.logprobs and slot.scope == scope:
                logprobs.learn_from(slot.logprobs)

    def fork(self, source: Slot) -> Slot:
        slot = self._allocate(source.scope)
        if source.length:
            self._runner.fork(source.id, slot.id)
        slot.tokens, slot.length, slot.logprobs = source.tokens, source.length, source.logprobs
        shared = self._shared[source.id].copy()
        shared[source.id] = source.length
        self._shared[slot.id, :] = self._shared[:, slot.id] = shared
        return slot

    def checkpoint(self, slot: Slot) -> None:
        """Keep a copy of a live slot as it is now, if there is a sequence to spare."""
        peers = (idle for idle in self._idle.values() if idle.scope == slot.scope)
        kept = any(np.array_equal(idle.tokens, slot.tokens) for idle in peers)
        if self._reuse and not kept and (self._free or self._idle):
            self.retire(self.fork(slot))

    def extend(self, slot: Slot, tokens: CacheKeys) -> None:
        """Record that the runner has been fed, and that `slot` now holds `tokens`."""
        self.used += len(tokens) - slot.length
        slot.tokens, slot.length = tokens, len(tokens)

    def can_trim(self, slot: Slot, length: int) -> bool:
        return length == slot.length or self._runner.can_trim_to(slot.id, length)

    def trim(self, slot: Slot, length: int) -> None:
        if length < slot.length:
            self._runner.trim(slot.id, length)
            self._forget(slot, length)

    def retire(self, slot: Slot) -> None:
        """Keep a live slot for later prompts, unless it would be of no use to them."""
        covered = self._capacity.can_trim and not self._own(slot)
        if not self._reuse or not slot.length or covered:
            self.release(slot)
        else:
            self._idle[slot.id] = self._live.pop(slot.id)
            self.live_shrinks += 1

    def release(self, slot: Slot) -> None:
        self._runner.release(slot.id)
        self._forget(slot, 0)
        del (self._live if slot.id in self._live else self._idle)[slot.id]
        self._free.append(slot.id)

    def fits(self, tokens: int) -> bool:
        """Whether the live slots can grow by `tokens`, at the idle ones' expense if need be."""
        is_free = self.used + tokens <= self._capacity.tokens
        return is_free or tokens <= self.room_beside(self._live.values())

    def room_beside(self, slots: Iterable[Slot]) -> int:
        """How many tokens would fit if only these slots were kept."""
        lengths = {slot.id: slot.length for slot in slots}
        ids = np.array([*lengths], np.intp)
        inherited = np.tril(self._shared[np.ix_(ids, ids)]).max(axis=1, initial=0).sum()
        return self._capacity.tokens - sum(lengths.values()) + int(inherited)

    def make_room(self, tokens: int) -> None:
        """Evict until `tokens` more fit. Ends go first, since beginnings are reused the most."""
        while (excess := self.used + tokens - self._capacity.tokens) > 0:
            oldest = next(iter(self._idle.values()))
            cut = max(excess, self._capacity.batch_tokens)
            if cut < self._own(oldest) and self.can_trim(oldest, oldest.length - cut):
                self.trim(oldest, oldest.length - cut)
            else:
                self.release(oldest)

    def _longest_prefix(
        self, tokens: CacheKeys, scope: str, longer_than: int
    ) -> tuple[Slot | None, int]:
        best, best_length = None, longer_than
        for slot in (*self._idle.values(), *self._live.values()) if self._reuse else ():
            if slot.scope != scope or min(slot.length, len(tokens)) <= best_length:
                continue
            if slot.tokens[best_length] != tokens[best_length]:
                continue
            length = common_prefix(slot.tokens, tokens)
            if length > best_length and self.can_trim(slot, length):
                best, best_length = slot, length
        return best, best_length

    def _allocate(self, scope: str) -> Slot:
        if not self._free:
            self.release(next(iter(self._idle.values())))
        slot = Slot(self._free.pop(), NO_TOKENS, scope)
        self._live[slot.id] = slot
        return slot

    def _own(self, slot: Slot) -> int:
        """How many positions this slot alone holds."""
        return slot.length - int(self._shared[slot.id].max())

    def _forget(self, slot: Slot, length: int) -> None:
        self.live_shrinks += slot.id in self._live
        self.used -= min(self._own(slot), slot.length - length)
        shared = np.minimum(self._shared[slot.id], length)
        self._shared[slot.id, :] = self._shared[:, slot.id] = shared
        slot.tokens, slot.length = slot.tokens[:length], length
        if slot.logprobs and length < len(slot.logprobs.keys):
            slot.logprobs = slot.logprobs.cut(length)
