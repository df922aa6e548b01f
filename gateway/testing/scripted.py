"""A runner with no model. Its logits depend on a sequence's tokens alone, so equal means equal.

It also holds the engine to the runner's contract, by its own count of what is allocated.
"""

import re
import time
import zlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
from pydantic import BaseModel

from gateway.backend import Backend, Capacity, Feed, Runner
from gateway.decoding.arrays import Floats
from gateway.decoding.logits import Logits
from gateway.hookspecs import hookimpl
from gateway.text.tokenizer import Tokenizer

Script: TypeAlias = Callable[[Sequence[int]], Floats]
"""From all the tokens of a sequence to the logits that follow them."""

BOS, END, THINK = 256, 257, 258
PIECES = [bytes([byte]) for byte in range(256)] + [b"<s>", b"<end>", b"<think>"]
TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


def encode(text: str, /, *, control: bool) -> list[int]:
    markers = {
        PIECES[token].decode(): token for token in ((BOS, END, THINK) if control else [THINK])
    }
    parts = re.split(f"({'|'.join(markers)})", text)
    return [
        token for part in parts for token in ([markers[part]] if part in markers else part.encode())
    ]


TOKENIZER = Tokenizer(
    encode,
    PIECES,
    end_tokens=frozenset({END}),
    control_tokens=frozenset({BOS, END}),
    added_tokens=frozenset({THINK}),
    chat_template=TEMPLATE,
    template_variables={"bos_token": "<s>", "eos_token": "<end>"},
)
CAPACITY = Capacity(
    context_length=8192,
    tokens=8192,
    sequences=8,
    batch_tokens=32,
    batch_logits=8,
    embedding_width=2,
)


def babble(tokens: Sequence[int]) -> Floats:
    """A script of lower-case letters, for ever."""
    random = np.random.default_rng(zlib.crc32(np.array(tokens, np.int32).tobytes()))
    logits = np.full(len(PIECES), -50, np.float32)
    logits[ord("a") : ord("z") + 1] = 2 * random.standard_normal(26)
    return logits


def saying(*parts: str | int) -> Script:
    """A script that replies with these texts and tokens, and then with the end token.

    A prompt that ends with the start of the reply is carried on from there.
    """
    encoded = ([part] if isinstance(part, int) else encode(part, control=False) for part in parts)
    script = [token for tokens in encoded for token in tokens]

    def logits(tokens: Sequence[int]) -> Floats:
        tokens = list(tokens)
        said = max(
            size for size in range(len(script) + 1) if tokens[len(tokens) - size :] == script[:size]
        )
        values = babble(tokens)
        values[[*script, END][said]] = 40
        return values

    return logits


class ScriptedRunner(Runner):
    """Tokens 0 to 255 are the bytes. An embedding row means the token that its values sum to."""

    tolerance = 0.0
    fingerprint = "scripted"

    def __init__(
        self,
        script: Script = babble,
        *,
        tokenizer: Tokenizer = TOKENIZER,
        delay: float = 0.0,
        **capacity: Any,
    ) -> None:
        """Each batch takes `delay` seconds. Further keywords replace fields of its `Capacity`."""
        self.tokenizer = tokenizer
        self.capacity = replace(CAPACITY, **capacity)
        self.script = script
        self.delay = delay
        self.batches: list[Sequence[Feed]] = []
        self.cost: Callable[[int], float] = lambda tokens: 1 + (tokens - 1) / 8
        """What a pass of so many tokens takes on its `clock`, which decides how many are drafts."""
        self._seconds = 0.0
        self._last: Sequence[Feed] = ()  # The pass that may be undone.
        self.closed = False
        # A cell is a list of one token, so that forks share it by identity.
        self._cells: list[list[list[int]]] = [[] for _ in range(self.capacity.sequences)]
        # With a window: the shortest length that each sequence can still be trimmed to.
        self._shortest = [0] * self.capacity.sequences

    @property
    def fed(self) -> list[int]:
        """Every token that it has been fed, in order."""
        return [token for batch in self.batches for feed in batch for token in feed.tokens]

    @property
    def cells_used(self) -> int:
        return len({id(cell) for cells in self._cells for cell in cells})

    def forward(self, feeds: Sequence[Feed]) -> list[Logits]:
        assert len({feed.sequence for feed in feeds}) == len(feeds) > 0
        assert sum(len(feed.tokens) for feed in feeds) <= self.capacity.batch_tokens
        assert sum(feed.logits for feed in feeds) <= self.capacity.batch_logits
        self.batches.append(feeds)
        self._last = feeds
        self._seconds += self.cost(sum(len(feed.tokens) for feed in feeds))
        time.sleep(self.delay)
        rows = []
        for feed in feeds:
            cells, new = self._cells[feed.sequence], feed.tokens
            assert feed.position == len(cells)
            assert 0 <= feed.logits <= len(new) > 0
            if feed.embeddings is not None:
                assert feed.embeddings.shape == (len(new), self.capacity.embedding_width)
                new = [round(float(row.sum())) for row in feed.embeddings]
            self._leave_window(feed.sequence)
            cells += [[token] for token in new]
            assert len(cells) <= self.capacity.context_length
            tokens = [token for [token] in cells]
            ends = range(len(tokens) - feed.logits + 1, len(tokens) + 1)
            rows += [Logits(self.script(tokens[:end])) for end in ends]
        self._check_room()
        return rows

    def fork(self, source: int, target: int) -> None:
        assert not self._cells[target]
        self._last = [feed for feed in self._last if feed.sequence != source]
        self._cells[target] = list(self._cells[source])
        self._shortest[target] = self._shortest[source]

    def trim(self, sequence: int, length: int) -> None:
        if not self.capacity.can_trim:
            [feed], self._last = self._last, ()
            assert feed.sequence == sequence
            assert feed.position < length
            assert len(feed.tokens) <= self.capacity.undo_tokens + 1
        assert length >= self._shortest[sequence]
        del self._cells[sequence][length:]

    def can_trim_to(self, sequence: int, length: int) -> bool:
        return self.capacity.can_trim and length >= self._shortest[sequence]

    def release(self, sequence: int) -> None:
        self._cells[sequence].clear()
        self._shortest[sequence] = 0

    def save(self, sequence: int) -> memoryview:
        assert self.capacity.can_save
        return np.array(self._cells[sequence], np.int32).ravel().data

    def state_size(self, sequence: int) -> int:
        return 4 * len(self._cells[sequence])

    def restore(self, sequence: int, state: memoryview) -> None:
        assert not self._cells[sequence]
        self._cells[sequence] = np.frombuffer(state, np.int32)[:, None].tolist()
        self._leave_window(sequence)
        self._check_room()

    def checkpoint(self, sequence: int) -> memoryview:
        assert self.capacity.can_save
        return memoryview(zlib.crc32(self.save(sequence)).to_bytes(4))

    def roll_back(self, sequence: int, length: int, checkpoint: memoryview) -> None:
        cells, start = self._cells[sequence], max(length - (self.capacity.window or 0), 0)
        cells[start:] = [[token] for [token] in cells[start:length]]
        assert checkpoint == self.checkpoint(sequence), "It is another length's checkpoint."
        self._shortest[sequence] = 0
        self._leave_window(sequence)
        self._check_room()

    def clock(self) -> float:
        return self._seconds

    def embed(self, tokens: Sequence[int]) -> Floats:
        return np.array([[token - 1, 1] for token in tokens], np.float32)

    def close(self) -> None:
        self.closed = True

    def _leave_window(self, sequence: int) -> None:
        if self.capacity.window and len(self._cells[sequence]) > self.capacity.window:
            self._shortest[sequence] = len(self._cells[sequence])

    def _check_room(self) -> None:
        if sum(map(len, self._cells)) > self.capacity.tokens:  # Counting exactly is slow.
            assert self.cells_used <= self.capacity.tokens, "The cache is full."


class ScriptedBackend:
    """A plugin whose backend serves each runner under its own name as the `source`."""

    class Options(BaseModel):
        pass

    def __init__(self, **runners: Runner) -> None:
        self._runners = runners

    @hookimpl
    def gateway_backend(self) -> Backend:
        return Backend("scripted", self.Options, lambda settings, _: self._runners[settings.source])
