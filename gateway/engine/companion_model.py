"""Runs an auxiliary model, between the passes of the model that it serves."""

import threading
from collections.abc import Sequence
from typing import Self, TypeAlias

import numpy as np

from gateway.backend import Feed, Runner
from gateway.decoding.arrays import CacheKeys
from gateway.decoding.logits import Logits
from gateway.engine.prefix_cache import PrefixCache
from gateway.engine.slots import Reuse, Slot
from gateway.errors import shutting_down
from gateway.prompt_cache.snapshot import thinned

# A draft may be taken back this far, and a sequence with no more to feed is not prefilling.
FEW_TOKENS = 32
# A model that cannot trim keeps a checkpoint every few tokens near its end, and fewer before that.
RECENT_GAP, RECENT, OLDER_GAP, OLDER = 6, 7, 256, 5

Wanted: TypeAlias = tuple[CacheKeys, str, int]


class CompanionModel:
    """An `AuxiliaryModel`. It batches all of one model's requests, and keeps a prefix cache."""

    def __init__(self, runner: Runner) -> None:
        self.context_length = runner.capacity.context_length
        self.can_roll_back = runner.capacity.can_roll_back
        self._runner = runner
        self._cache = PrefixCache(runner)
        self._running = threading.Lock()
        self._is_open = True

    def __deepcopy__(self, _: object) -> Self:
        """A processor's forks share it."""
        return self

    def rows(self, wanted: Sequence[Wanted]) -> list[list[Logits]]:
        rows: list[list[Logits]] = [[] for _ in wanted]
        while left := [at for at, own in enumerate(rows) if len(own) < wanted[at][2]]:
            rest = [(*wanted[at][:2], wanted[at][2] - len(rows[at])) for at in left]
            for at, found in self._one_pass(rest).items():
                rows[left[at]] += found
        return rows

    def rows_in_one_pass(self, wanted: Sequence[tuple[CacheKeys, str]]) -> dict[int, Logits]:
        found = self._one_pass([(*each, 1) for each in wanted])
        return {at: rows[0] for at, rows in found.items() if rows}

    def _one_pass(self, wanted: Sequence[Wanted]) -> dict[int, list[Logits]]:
        with self._running:
            if not self._is_open:
                raise shutting_down()
            batch = self._admit(wanted)
            try:
                rows = self._feed({slot: wanted[at] for slot, at in batch.items()})
            except Exception:
                for slot in batch:
                    self._cache.release(slot)
                raise
            for slot in batch:
                self._cache.retire(slot)
        return {batch[slot]: row for slot, row in rows.items()}

    def close(self) -> None:
        """After this, the runner may be closed."""
        with self._running:
            self._is_open = False

    def _admit(self, wanted: Sequence[Wanted]) -> dict[Slot, int]:
        capacity, batch = self._runner.capacity, dict[Slot, int]()
        pending, has_prefill = 0, False
        for at, (tokens, scope, count) in enumerate(wanted):
            if len(batch) == min(capacity.sequences, capacity.batch_logits):
                break
            slot = self._cache.acquire(tokens[:-count], scope, Reuse(len(tokens) - FEW_TOKENS))
            missing = len(tokens) - slot.length
            # A second prefill waits, since it may share the first one's.
            is_second = has_prefill and missing > FEW_TOKENS
            if batch and (is_second or not self._cache.fits(pending + missing)):
                self._cache.retire(slot)
            else:
                batch[slot], pending = at, pending + missing
                has_prefill |= missing > FEW_TOKENS
        return batch

    def _feed(self, batch: dict[Slot, Wanted]) -> dict[Slot, list[Logits]]:
        capacity, size = self._runner.capacity, len(self._runner.tokenizer.pieces)
        budget, room, feeds = capacity.batch_tokens, capacity.batch_logits, dict[Slot, Feed]()
        needs_checkpoints = capacity.can_save and not capacity.can_trim
        for slot, (tokens, _, count) in batch.items():
            unscored = len(tokens) - count
            end = min(len(tokens), slot.length + budget, unscored + room)
            if needs_checkpoints and slot.reuse.lasting > slot.length + FEW_TOKENS:
                end = min(end, slot.reuse.lasting)  # The next turn may leave it about here.
            if len(part := tokens[slot.length : end]):
                known = np.where(part < size, part, 0).tolist()  # Paddings may differ.
                feeds[slot] = feed = Feed(slot.id, slot.length, known, max(end - unscored, 0))
                budget, room = budget - len(part), room - feed.logits
                if needs_checkpoints:
                    self._checkpoint(slot, len(part))
        self._cache.make_room(capacity.batch_tokens - budget)
        rows = iter(self._runner.forward([*feeds.values()]) if feeds else [])
        for slot, feed in feeds.items():
            self._cache.extend(slot, batch[slot][0][: slot.length + len(feed.tokens)])
        return {slot: [next(rows) for _ in range(feed.logits)] for slot, feed in feeds.items()}

    def _checkpoint(self, slot: Slot, count: int) -> None:
        """It is not told which tokens are drafts, so any of the last few may be taken back."""
        if slot.length >= RECENT_GAP + (slot.checkpoints[-1].length if slot.checkpoints else 0):
            slot.planned = (slot.length,)
        self._cache.checkpoint(slot, count)
        older, recent = slot.checkpoints[:-RECENT], slot.checkpoints[-RECENT:]
        if len(older) > 1 and older[-1].length - older[-2].length < OLDER_GAP:
            older = older[:-1]
        slot.checkpoints = (thinned(older, ()) if len(older) > OLDER else older) + recent
