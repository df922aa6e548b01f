"""A backend whose forward pass costs nothing, so that only the host's work is left to measure."""

import string
import time

import numpy as np
from pydantic import BaseModel

from gateway import Backend, Capacity, Logits, Runner, Tokenizer, hookimpl

VOCABULARY, ROWS = 150_000, 32
END = 256


def make_pieces(random):
    """The bytes, an end token, and made-up words, of which some close a JSON string."""
    pieces = dict.fromkeys([*(bytes([byte]) for byte in range(256)), b"<end>"])
    letters = np.frombuffer(string.ascii_lowercase.encode(), np.uint8)
    while len(pieces) < VOCABULARY:
        word = random.choice(letters, random.integers(2, 9)).tobytes()
        pieces[b" " * (random.random() < 0.6) + word + b'"' * (random.random() < 0.1)] = None
    return list(pieces)


def make_row(random):
    """Probabilities fall with rank as a power law. About 1,500 tokens hold nine tenths."""
    return -1.25 * np.log(1 + random.permutation(VOCABULARY)).astype(np.float32)


class ReadyRows(Runner):
    capacity = Capacity(2**15, tokens=2**21, sequences=64, batch_tokens=2**20, batch_logits=256)

    def __init__(self):
        self.rows_given, self.last_prefill = 0, None
        random = np.random.default_rng(0)
        self.tokenizer = Tokenizer(
            lambda text, control: list(text.encode()),
            make_pieces(random),
            end_tokens=frozenset({END}),
            control_tokens=frozenset({END}),
        )
        self._rows = [make_row(random) for _ in range(ROWS)]

    def forward(self, feeds):
        self.rows_given += sum(feed.logits > 0 for feed in feeds)
        if not all(feed.position for feed in feeds):
            time.sleep(0.1)  # A prefill waits for the other streams, so that they decode together.
            self.last_prefill = time.process_time(), self.rows_given
        return [
            Logits(self._rows[hash((feed.position + index, feed.tokens[index])) % ROWS])
            for feed in feeds
            for index in range(len(feed.tokens) - feed.logits, len(feed.tokens))
        ]

    def fork(self, source, target):
        pass

    def trim(self, sequence, length):
        pass

    def release(self, sequence):
        pass

    def close(self):
        pass


RUNNER = ReadyRows()


class Options(BaseModel):
    pass


@hookimpl
def gateway_backend():
    return Backend("ready_rows", Options, lambda *_: RUNNER)


@hookimpl
def gateway_routes(app):
    @app.post("/stopwatch")
    async def read_and_reset():
        """The CPU's seconds since the last prefill, and how many tokens came before that."""
        (began, early), RUNNER.rows_given = RUNNER.last_prefill, 0
        return time.process_time() - began, early
