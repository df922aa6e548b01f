"""Runs a second model for companions, between the passes of the model that it accompanies."""

import threading
from collections import deque
from collections.abc import Sequence

import numpy as np

from gateway.backend import Feed, Runner
from gateway.decoding.arrays import CacheKeys
from gateway.decoding.logits import Logits
from gateway.engine.prefix_cache import PrefixCache
from gateway.engine.slots import Reuse, Slot
from gateway.errors import shutting_down


class CompanionModel:
    """It batches the companions of all of one model's requests, and keeps a prefix cache."""

    def __init__(self, runner: Runner) -> None:
        self.context_length = runner.capacity.context_length
        self._runner = runner
        self._cache = PrefixCache(runner)
        self._running = threading.Lock()
        self._is_open = True

    def rows(self, wanted: Sequence[tuple[CacheKeys, str]]) -> list[Logits]:
        """The engine calls this."""
        waiting, rows = deque(wanted), []
        with self._running:
            if not self._is_open:
                raise shutting_down()
            while waiting:
                batch = self._admit(waiting)
                try:
                    rows += self._feed(batch)
                except Exception:
                    for slot in batch:
                        self._cache.release(slot)
                    raise
                for slot in batch:
                    self._cache.retire(slot)
        return rows

    def close(self) -> None:
        """After this, the runner may be closed."""
        with self._running:
            self._is_open = False

    def _admit(self, waiting: deque[tuple[CacheKeys, str]]) -> dict[Slot, CacheKeys]:
        capacity, batch, pending = self._runner.capacity, dict[Slot, CacheKeys](), 0
        while waiting and len(batch) < min(capacity.sequences, capacity.batch_logits):
            tokens, scope = waiting[0]
            slot = self._cache.acquire(tokens[:-1], scope, Reuse(len(tokens)))
            pending += len(tokens) - slot.length
            # One that has much to prefill may share it with one that is already in the batch.
            if batch and (len(tokens) - slot.length > 1 or not self._cache.fits(pending)):
                self._cache.retire(slot)
                break
            batch[slot] = waiting.popleft()[0]
        return batch

    def _feed(self, batch: dict[Slot, CacheKeys]) -> list[Logits]:
        rows, size = dict[Slot, Logits](), len(self._runner.tokenizer.pieces)
        while len(rows) < len(batch):
            budget, feeds = self._runner.capacity.batch_tokens, dict[Slot, Feed]()
            for slot, tokens in batch.items():
                if len(part := tokens[slot.length : slot.length + budget]):
                    known = np.where(part < size, part, 0).tolist()  # Paddings may differ.
                    is_whole = slot.length + len(part) == len(tokens)
                    feeds[slot] = Feed(slot.id, slot.length, known, int(is_whole))
                    budget -= len(part)
            self._cache.make_room(self._runner.capacity.batch_tokens - budget)
            asking = [slot for slot, feed in feeds.items() if feed.logits]
            rows.update(zip(asking, self._runner.forward([*feeds.values()]), strict=True))
            for slot, feed in feeds.items():
                self._cache.extend(slot, batch[slot][: slot.length + len(feed.tokens)])
        return [rows[slot] for slot in batch]
