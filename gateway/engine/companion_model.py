"""Runs an auxiliary model, between the passes of the model that it serves."""

import threading
from collections.abc import Sequence
from typing import Self

import numpy as np

from gateway.backend import Feed, Runner
from gateway.decoding.arrays import CacheKeys
from gateway.decoding.logits import Logits
from gateway.engine.prefix_cache import PrefixCache
from gateway.engine.slots import Reuse, Slot
from gateway.errors import shutting_down

# A draft may be taken back this far, and a sequence with no more to feed is not prefilling.
FEW_TOKENS = 32


class CompanionModel:
    """An `AuxiliaryModel`. It batches all of one model's requests, and keeps a prefix cache."""

    def __init__(self, runner: Runner) -> None:
        self.context_length = runner.capacity.context_length
        self.can_trim = runner.capacity.can_trim
        self._runner = runner
        self._cache = PrefixCache(runner)
        self._running = threading.Lock()
        self._is_open = True

    def __deepcopy__(self, _: object) -> Self:
        """A processor's forks share it."""
        return self

    def rows(self, wanted: Sequence[tuple[CacheKeys, str]]) -> list[Logits]:
        rows: dict[int, Logits] = {}
        while left := [at for at in range(len(wanted)) if at not in rows]:
            found = self.rows_in_one_pass([wanted[at] for at in left])
            rows |= {left[at]: row for at, row in found.items()}
        return [rows[at] for at in range(len(wanted))]

    def rows_in_one_pass(self, wanted: Sequence[tuple[CacheKeys, str]]) -> dict[int, Logits]:
        with self._running:
            if not self._is_open:
                raise shutting_down()
            batch = self._admit(wanted)
            try:
                rows = self._feed({slot: wanted[at][0] for slot, at in batch.items()})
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

    def _admit(self, wanted: Sequence[tuple[CacheKeys, str]]) -> dict[Slot, int]:
        capacity, batch = self._runner.capacity, dict[Slot, int]()
        pending, has_prefill = 0, False
        for at, (tokens, scope) in enumerate(wanted):
            if len(batch) == min(capacity.sequences, capacity.batch_logits):
                break
            slot = self._cache.acquire(tokens[:-1], scope, Reuse(len(tokens) - FEW_TOKENS))
            missing = len(tokens) - slot.length
            # A second prefill waits, since it may share the first one's.
            is_second = has_prefill and missing > FEW_TOKENS
            if batch and (is_second or not self._cache.fits(pending + missing)):
                self._cache.retire(slot)
            else:
                batch[slot], pending = at, pending + missing
                has_prefill |= missing > FEW_TOKENS
        return batch

    def _feed(self, batch: dict[Slot, CacheKeys]) -> dict[Slot, Logits]:
        size, feeds = len(self._runner.tokenizer.pieces), dict[Slot, Feed]()
        budget = self._runner.capacity.batch_tokens
        for slot, tokens in batch.items():
            if len(part := tokens[slot.length : slot.length + budget]):
                known = np.where(part < size, part, 0).tolist()  # Paddings may differ.
                is_whole = slot.length + len(part) == len(tokens)
                feeds[slot] = Feed(slot.id, slot.length, known, int(is_whole))
                budget -= len(part)
        self._cache.make_room(self._runner.capacity.batch_tokens - budget)
        rows = self._runner.forward([*feeds.values()]) if feeds else []
        for slot, feed in feeds.items():
            self._cache.extend(slot, batch[slot][: slot.length + len(feed.tokens)])
        return dict(zip((slot for slot, feed in feeds.items() if feed.logits), rows, strict=True))
