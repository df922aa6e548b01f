"""Runs a small model ahead of a large one, for all the drafts of a batch in each pass."""

import logging
import threading
from collections.abc import Sequence

import numpy as np

from gateway import Draft, Feed, Logits, Runner
from gateway_speculation.cache import DraftCache

logger = logging.getLogger("gateway")

MOST_FAILURES = 3


class DraftModel:
    def __init__(self, name: str, runner: Runner, vocabulary: int) -> None:
        self._name = name
        self._runner = runner
        self._vocabulary = vocabulary
        self._cache = DraftCache(runner)
        self._failures = 0  # In a row.
        self._is_open = True
        self._running = threading.Lock()

    @property
    def is_usable(self) -> bool:
        return self._is_open and self._failures < MOST_FAILURES

    def extend(self, drafts: Sequence[Draft]) -> None:
        with self._running:
            if not self.is_usable:
                return
            try:
                self._extend(drafts)
            except Exception:
                self._failures += 1
                outcome = "Its requests go on" if self.is_usable else "It is no longer used"
                logger.exception("The draft model '%s' failed. %s.", self._name, outcome)
                self._cache.clear()
            else:
                self._failures = 0

    def stop(self) -> None:
        """After this, the runner may be closed."""
        with self._running:
            self._is_open = False

    def _extend(self, drafts: Sequence[Draft]) -> None:
        capacity, size = self._runner.capacity, len(self._runner.tokenizer.pieces)
        budget, feeds, asking = capacity.batch_tokens, [], list[Draft]()
        placed = [(draft, slot) for draft in drafts if (slot := self._cache.place(draft))]
        # A long prefill takes what the others leave of the pass, and goes on in the next.
        for draft, slot in sorted(placed, key=lambda it: len(it[1].wanted) - it[1].length):
            tokens = slot.wanted[slot.length : slot.length + budget]
            is_whole = slot.length + len(tokens) == len(slot.wanted)
            if not budget or (is_whole and len(asking) == capacity.batch_logits):
                break
            known = np.where(tokens < size, tokens, 0).tolist()
            feeds.append(Feed(slot.id, slot.length, known, int(is_whole)))
            asking += [draft] if is_whole else []
            slot.length += len(tokens)
            budget -= len(tokens)
        for draft, row in zip(asking, self._runner.forward(feeds) if feeds else (), strict=True):
            draft.add_sample(self._fitted(row))

    def _fitted(self, row: Logits) -> Logits:
        if (missing := self._vocabulary - len(row.values)) > 0:
            return Logits(np.pad(row.values, (0, missing), constant_values=-np.inf))
        return Logits(row.values[: self._vocabulary])
