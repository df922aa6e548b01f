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
        self.passes = []
        random = np.random.default_rng(0)
        self.tokenizer = Tokenizer(
            lambda text, control: list(text.encode()),
            make_pieces(random),
            end_tokens=frozenset({END}),
            control_tokens=frozenset({END}),
        )
        self._rows = [make_row(random) for _ in range(ROWS)]

    def forward(self, feeds):
        if not all(feed.position for feed in feeds):
            time.sleep(0.1)  # A prefill waits for the other streams, so that they decode together.
            self.passes.clear()
        else:
            positions = sum(feed.position for feed in feeds)
            self.passes.append((len(feeds), positions, time.process_time()))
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
    async def seconds_for_a_token(streams: int):
        """The whole process's CPU time, over the passes in which every stream was decoding."""
        (_, start, began), *_, (_, end, ended) = (it for it in RUNNER.passes if it[0] == streams)
        return (ended - began) / (end - start)
