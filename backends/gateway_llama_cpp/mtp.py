"""A model's multi-token-prediction (MTP) head, which guesses the row after a token.

At each position the head reads the token there, and the model's hidden state from the position
before. Its own output stands in for that state along a draft. It runs only when a draft is wanted,
and sees only the last `WINDOW` tokens, so it has no part in a saved state.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import llama_cpp as llama
import numpy as np
from numpy.typing import NDArray

from gateway import Capacity, Feed, Logits
from gateway_llama_cpp.input_rows import as_entries
from gateway_llama_cpp.model import LoadedModel, place
from gateway_llama_cpp.native import take_errors

WINDOW, SLACK = 1024, 128
MOST_SEQUENCES = 8


@dataclass
class Trail:
    """The end of a sequence, and then what was last drafted or rejected."""

    start: int
    tokens: list[int] = field(default_factory=list)
    states: list[NDArray[np.float32]] = field(default_factory=list)
    cached: int = 0
    """The head's KV cache is right before this position."""

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    def cut(self, end: int) -> None:
        del self.tokens[end - self.start :], self.states[end - self.start :]
        self.cached = min(self.cached, end)

    def leads_to(self, feed: Feed) -> bool:
        """Whether it has the state from before the feed's last token."""
        at, before = feed.position - self.start, feed.tokens[:-1]
        is_within = 0 <= at <= len(self.tokens) and at + len(before) > 0
        return is_within and self.tokens[at : at + len(before)] == before


class Head:
    def __init__(self, model: LoadedModel, target: Any, capacity: Capacity) -> None:
        settings = model.context_settings()
        settings.ctx_type, settings.n_seq_max = llama.LLAMA_CONTEXT_TYPE_MTP, capacity.sequences
        settings.n_ctx = settings.n_batch = MOST_SEQUENCES * (WINDOW + 2 * SLACK)
        settings.n_outputs_max = max(MOST_SEQUENCES, capacity.sequences)
        self._context, self._batch = model.open_context(settings)
        self._target, self._memory = target, llama.llama_get_memory(self._context)
        self._width = llama.llama_model_n_embd_out(model.handle)
        for context in (target, self._context):  # A state for every token, by its place.
            llama.llama_set_embeddings_nextn(context, True, False)
        self._trails: dict[int, Trail] = {}
        self._cached: dict[int, None] = {}  # The sequences in its KV cache, least recent first.

    def observe(self, feeds: Sequence[Feed]) -> None:
        """After each pass of the model."""
        count, at = sum([len(feed.tokens) for feed in feeds]), 0
        states = self._view(llama.llama_get_embeddings_nextn(self._target), count)
        for feed in feeds:
            own = states[at : (at := at + len(feed.tokens))]
            trail = self._trails.get(feed.sequence)
            if not trail or not trail.start <= feed.position <= trail.end:
                self.release(feed.sequence)
                trail = self._trails[feed.sequence] = Trail(feed.position)
            trail.cut(feed.position)
            trail.tokens += feed.tokens
            trail.states += list(own.copy())
            if feed.embeddings is not None:
                self.release(feed.sequence)
            elif (excess := len(trail.tokens) - WINDOW) > SLACK:
                del trail.tokens[:excess], trail.states[:excess]
                trail.start += excess

    def predict(
        self, feeds: Sequence[Feed], row: Callable[[Any, int], Logits]
    ) -> list[Logits | None]:
        known = (it for it in feeds if it.sequence in self._trails)
        chosen = [it for it in known if self._trails[it.sequence].leads_to(it)][:MOST_SEQUENCES]
        for feed in chosen:
            self._cached[feed.sequence] = self._cached.pop(feed.sequence, None)
        while len(self._cached) > MOST_SEQUENCES:
            self._forget(next(iter(self._cached)))
        llama.llama_batch_ext_clear(self._batch)
        lasts = {feed.sequence: self._add(feed) for feed in chosen}
        if chosen and llama.llama_process(
            self._context, llama.LLAMA_PROCESS_TYPE_DECODE, self._batch
        ):
            for sequence in lasts:
                self.release(sequence)
            raise RuntimeError(f"llama.cpp failed a batch: {take_errors()}")
        for sequence, index in lasts.items():
            trail = self._trails[sequence]
            [state] = self._view(llama.llama_get_embeddings_nextn_ith(self._context, index), 1)
            trail.states.append(state.copy())
            trail.cached = trail.end
        return [
            row(self._context, lasts[it.sequence]) if it.sequence in lasts else None for it in feeds
        ]

    def fork(self, source: int, target: int) -> None:
        if trail := self._trails.get(source):
            self._trails[target] = Trail(trail.start, trail.tokens.copy(), trail.states.copy())

    def release(self, sequence: int) -> None:
        self._forget(sequence)
        self._trails.pop(sequence, None)

    def _forget(self, sequence: int) -> None:
        llama.llama_memory_seq_rm(self._memory, sequence, -1, -1)
        self._cached.pop(sequence, None)
        if sequence in self._trails:
            self._trails[sequence].cached = 0

    def _add(self, feed: Feed) -> int:
        """Puts all that the head has yet to read into the batch, and returns the last index."""
        batch, sequence, trail = self._batch, feed.sequence, self._trails[feed.sequence]
        trail.cut(feed.position + len(feed.tokens) - 1)
        trail.tokens.append(feed.tokens[-1])
        first = max(trail.cached, trail.start + 1)
        kept = first if trail.cached > trail.start + 1 else -1
        llama.llama_memory_seq_rm(self._memory, sequence, kept, -1)
        llama.llama_memory_seq_rm(self._memory, sequence, 0, trail.start + 1)
        tokens = trail.tokens[first - trail.start :]
        added = [llama.llama_batch_ext_add_token(batch, sequence, token) for token in tokens]
        indexes = place(batch, added, ((at, at, at, 0) for at in range(first, trail.end)))
        states = as_entries(np.stack(trail.states[first - trail.start - 1 :]))
        for index, state in zip(indexes, states, strict=True):
            llama.llama_batch_ext_set_embd_state(batch, index, state)
        llama.llama_batch_ext_set_output_logits(batch, indexes[-1], True)
        return indexes[-1]

    def _view(self, pointer: Any, rows: int) -> NDArray[np.float32]:
        if not pointer:
            raise RuntimeError(f"llama.cpp gave no hidden states: {take_errors()}")
        return np.ctypeslib.as_array(pointer, (rows, self._width))
