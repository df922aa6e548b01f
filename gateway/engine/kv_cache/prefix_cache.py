"""Finds each prompt the best start that a slot or a snapshot has, and decides which slots go."""

import logging

from gateway.backend import Runner
from gateway.decoding.arrays import CacheKeys
from gateway.decoding.token_list import common_prefix
from gateway.engine.kv_cache.rollback import Rollback
from gateway.engine.kv_cache.slot_pool import SlotPool
from gateway.engine.kv_cache.slots import Reuse, Slot
from gateway.engine.kv_cache.swapping import SwapIn, Swapper
from gateway.engine.prompt.encoded import PromptLogprobs
from gateway.engine.waiting import Wait
from gateway.generation import CacheScope
from gateway.prompt_cache.snapshot import SHORTEST_PREFIX, Snapshot, size_of, thinned

logger = logging.getLogger("gateway")


class PrefixCache(SlotPool):
    def __init__(
        self, runner: Runner, rollback: Rollback, *, reuses: bool, swapper: Swapper | None
    ) -> None:
        super().__init__(runner)
        self.rollback = rollback
        self.reuses = reuses
        self._swapper = swapper
        self.swaps: dict[Slot, SwapIn] = {}
        """For live slots, what `swap_in` is to bring."""

    def acquire(
        self, tokens: CacheKeys, scope: CacheScope, reuse: Reuse, current: Slot | None = None
    ) -> Slot:
        """A live slot that holds as long a prefix of `tokens` as any of its scope can supply.

        `current` holds a prefix already. It is returned, or released if another does better.
        """
        longer_than = current.length if current else 0
        source, length, shared = self._longest_prefix(tokens, scope, longer_than)
        if current and not source:
            return current
        if current:
            self.release(current)
        slot = self._take(source, tokens, length) if source else self._allocate(scope)
        slot.reuse, slot.restored_from = reuse, None
        if self.reuses:
            slot.planned = self.rollback.plan(slot, len(tokens), shared)
        if self._swapper:
            self._limit_idle()
            self._look_for_snapshot(slot, tokens)
        return slot

    def swap_in(self, slot: Slot, pending: int) -> Wait | None:
        """Restores a slot's snapshot if it fits beside all `pending` tokens, and has been read."""
        swap, swapper = self.swaps.get(slot), self._swapper
        if not (swap and swapper and swapper.is_worthwhile(swap, slot)):
            self.swaps.pop(slot, None)
            return None
        room = self.room_beside(each for each in self._live.values() if each is not slot)
        if room < max(swap.entry.index.length, slot.length + pending):
            return None
        reading = swapper.fetch(swap)
        if not reading.is_over:
            return reading
        del self.swaps[slot]
        tokens = swap.hasher.tokens
        snapshot = reading.future.result() if reading.future.done() else None
        if snapshot and self._restore(slot, snapshot, tokens[: swap.length]):
            slot.restored_from = swap.tier
        else:
            swapper.store.reject(swap.entry)
            self._look_for_snapshot(slot, tokens)
        slot.planned = self.rollback.plan(slot, len(tokens), 0)
        return self.swap_in(slot, pending)

    def swap_out_newest(self) -> bool:
        """Gives up the idle slot that was used last. Says whether there was one."""
        if newest := next(reversed(self._idle.values()), None):
            if newest.reuse.written_as is not None:
                self._save(newest, others=[])
            self.release(newest)
        return newest is not None

    @property
    def count(self) -> int:
        """Of the slots in use."""
        return len(self._idle) + len(self._live)

    def divergence(self, tokens: CacheKeys, scope: CacheScope) -> int | None:
        """Where a prompt leaves the closest finished conversation, if that loses a long prefix."""
        own = (slot for slot in self._idle.values() if slot.scope == scope)
        found = (
            (common_prefix(it.tokens, tokens), -min(it.reuse.stable_length, it.length))
            for it in own
        )
        shared, stable_length = max(found, default=(0, 0))
        return (
            shared if shared < len(tokens) and shared + SHORTEST_PREFIX <= -stable_length else None
        )

    def recall(self, logprobs: PromptLogprobs, scope: CacheScope) -> None:
        """Adds what other prompts with the same beginning have found."""
        for slot in self._slots() if self.reuses else ():
            if slot.logprobs and slot.scope == scope:
                logprobs.learn_from(slot.logprobs)

    def fork(self, source: Slot) -> Slot:
        self.rollback.forget_pass()
        return super().fork(source)

    def retire(self, slot: Slot) -> None:
        """Keep a live slot for later prompts, unless it would be of no use to them."""
        is_covered = self.rollback.reaches_every_prefix and not self.positions.own(slot)
        if not self.reuses or not slot.length or is_covered:
            self.release(slot)
        else:
            self.swaps.pop(slot, None)
            self._idle[slot.id] = self._live.pop(slot.id)
            self.live_shrinks += 1

    def release(self, slot: Slot) -> None:
        self.swaps.pop(slot, None)
        super().release(slot)

    def make_room(self, tokens: int) -> None:
        """Evict until `tokens` more fit. Ends go first, since beginnings are reused the most."""
        while (excess := self.used + tokens - self._capacity.tokens) > 0:
            self._save(oldest := next(iter(self._idle.values())))
            cut = max(excess, self._capacity.batch_tokens)
            kept = oldest.length - cut
            if cut < self.positions.own(oldest) and self.rollback.can_trim(oldest, kept):
                self.trim(oldest, kept)
            else:
                self.release(oldest)

    def _longest_prefix(
        self,
        tokens: CacheKeys,
        scope: CacheScope,
        longer_than: int,
        among: list[Slot] | None = None,
    ) -> tuple[Slot | None, int, int]:
        """A slot, the length that it can supply, and the most tokens that any slot has."""
        best, best_length, most_shared = None, longer_than, 0
        for slot in (self._slots() if among is None else among) if self.reuses else ():
            if slot.scope != scope or min(slot.length, len(tokens)) <= best_length:
                continue
            if slot.tokens[best_length] != tokens[best_length]:
                continue
            shared = common_prefix(slot.tokens, tokens)
            most_shared = max(most_shared, shared)
            length = self.rollback.reach(slot, shared) if shared > best_length else 0
            if length > best_length:
                best, best_length = slot, length
        return best, best_length, most_shared

    def _take(self, source: Slot, tokens: CacheKeys, length: int) -> Slot:
        """A conversation's next turn takes over its slot. Other prompts fork it, if they can."""
        is_idle, slot = source.id in self._idle, source
        is_next_turn = length >= min(source.reuse.stable_length, source.length)
        if is_idle and (is_next_turn or not (self._free or len(self._idle) > 1)):
            if not is_next_turn:
                self._save(source)
            self._live[source.id], source.is_saved = self._idle.pop(source.id), False
        else:
            if is_idle:
                self._idle[source.id] = self._idle.pop(source.id)
            slot = self.fork(source)
        if not self.rollback.go_back(self, slot, length):
            source.checkpoints = ()
        return slot

    def _restore(self, slot: Slot, snapshot: Snapshot, tokens: CacheKeys) -> bool:
        """Leaves the slot with `tokens`, which the snapshot serves, or empty."""
        self.empty(slot)
        self.make_room(length := snapshot.index.length)
        try:
            self._runner.restore(slot.id, snapshot.state)
        except Exception:
            logger.warning("The backend failed to restore a saved prompt.", exc_info=True)
            self.empty(slot)
            return False
        self.positions.used += length
        slot.tokens, slot.length, slot.checkpoints = tokens, length, snapshot.checkpoints
        is_restored = self.rollback.go_back(self, slot, len(tokens))
        self.limit_checkpoints()
        return is_restored

    def _look_for_snapshot(self, slot: Slot, tokens: CacheKeys) -> None:
        if self._swapper and (swap := self._swapper.find(tokens, slot)):
            self.swaps[slot] = swap

    def _save(self, slot: Slot, others: list[Slot] | None = None) -> None:
        """Before an idle slot loses tokens."""
        if self._swapper and not slot.is_saved:
            if others is None:  # One that counts as saved may be relying on this one.
                others = [it for it in self._slots() if it is not slot and not it.is_saved]
            _, elsewhere, _ = self._longest_prefix(slot.tokens, slot.scope, 0, others)
            prefixes = self.rollback.reach_when_restored(slot)
            slot.is_saved = self._swapper.swap_out(slot, prefixes, elsewhere)

    def _evict(self, slot: Slot) -> None:
        self._save(slot)
        self.release(slot)

    def _limit_idle(self) -> None:
        """Where idle tokens slow every pass. The latest conversation stays, however long."""
        limit = self._capacity.idle_tokens
        while limit is not None and len(self._idle) > 1 and self.used > limit:
            if self.used - self.positions.held_by(self._live.values()) <= limit:
                return
            self._save(oldest := next(iter(self._idle.values())))
            if not oldest.is_saved:
                return
            self.release(oldest)

    def limit_checkpoints(self) -> None:
        """Thins out the slots that have the most, and then swaps out idle ones."""
        if not (store := self._swapper and self._swapper.store):
            return
        store.checkpoint_bytes = self._checkpoint_bytes()
        allowance = store.cache.checkpoint_allowance(store)
        while store.checkpoint_bytes > allowance:
            most = max(self._slots(), key=lambda slot: len(slot.checkpoints))
            if len(most.checkpoints) > 2:
                most.checkpoints = thinned(most.checkpoints, most.reuse.forks)
            elif oldest := next((it for it in self._idle.values() if it.checkpoints), None):
                self._evict(oldest)
            else:
                return
            store.checkpoint_bytes = self._checkpoint_bytes()

    def _checkpoint_bytes(self) -> int:
        return size_of({each for slot in self._slots() for each in slot.checkpoints})

    def _allocate(self, scope: CacheScope) -> Slot:
        if not self._free:
            self._evict(next(iter(self._idle.values())))
        return super()._allocate(scope)
