"""A runner with no model. Its logits depend on a sequence's tokens alone, so equal means equal.

It also holds the engine to the runner's contract, by its own count of what is allocated.
"""

import re
import time
import zlib
from dataclasses import replace

import numpy as np
from pydantic import BaseModel

from gateway import Backend, Capacity, Logits, Runner, Tokenizer, hookimpl

BOS, END, THINK = 256, 257, 258
PIECES = [bytes([byte]) for byte in range(256)] + [b"<s>", b"<end>", b"<think>"]
TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


def encode(text, *, control):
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
CAPACITY = Capacity(context_length=8192, tokens=8192, sequences=8, batch_tokens=32, batch_logits=8)


def babble(tokens):
    """Lower-case letters, for ever."""
    random = np.random.default_rng(zlib.crc32(np.array(tokens, np.int32).tobytes()))
    logits = np.full(len(PIECES), -50, np.float32)
    logits[ord("a") : ord("z") + 1] = 2 * random.standard_normal(26)
    return logits


def saying(*parts):
    """Follows the prompt's last space with these texts and tokens, and then with the end token."""
    script = [
        token for part in parts for token in ([part] if isinstance(part, int) else part.encode())
    ]

    def logits(tokens):
        tokens = list(tokens)
        said = max(
            size for size in range(len(script) + 1) if tokens[len(tokens) - size :] == script[:size]
        )
        values = babble(tokens)
        values[[*script, END][said]] = 40
        return values

    return logits


class ScriptedRunner(Runner):
    def __init__(self, script=babble, *, tokenizer=TOKENIZER, delay=0.0, **capacity):
        self.tokenizer = tokenizer
        self.capacity = replace(CAPACITY, **capacity)
        self.script = script
        self.delay = delay
        self.batches = []
        self.closed = False
        self.cells = {sequence: [] for sequence in range(self.capacity.sequences)}

    @property
    def fed(self):
        return [token for batch in self.batches for feed in batch for token in feed.tokens]

    @property
    def cells_used(self):
        return len({id(cell) for cells in self.cells.values() for cell in cells})

    def forward(self, feeds):
        assert len({feed.sequence for feed in feeds}) == len(feeds) > 0
        assert sum(len(feed.tokens) for feed in feeds) <= self.capacity.batch_tokens
        assert sum(feed.logits for feed in feeds) <= self.capacity.batch_logits
        self.batches.append(feeds)
        time.sleep(self.delay)
        rows = []
        for feed in feeds:
            cells = self.cells[feed.sequence]
            assert feed.position == len(cells)
            assert 0 <= feed.logits <= len(feed.tokens) > 0
            cells += [[token] for token in feed.tokens]
            assert len(cells) <= self.capacity.context_length
            tokens = [token for [token] in cells]
            ends = range(len(tokens) - feed.logits + 1, len(tokens) + 1)
            rows += [Logits(self.script(tokens[:end])) for end in ends]
        assert self.cells_used <= self.capacity.tokens
        return rows

    def fork(self, source, target):
        assert not self.cells[target]
        self.cells[target] = list(self.cells[source])

    def trim(self, sequence, length):
        assert self.capacity.can_trim
        del self.cells[sequence][length:]

    def release(self, sequence):
        self.cells[sequence].clear()

    def close(self):
        self.closed = True


class ScriptedBackend:
    """A plugin whose backend serves each runner under its own name as the `source`."""

    def __init__(self, **runners):
        self.runners = runners

    @hookimpl
    def gateway_backend(self):
        class Options(BaseModel):
            pass

        return Backend("scripted", Options, lambda settings, _: self.runners[settings.source])
