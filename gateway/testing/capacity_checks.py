"""That a runner has the room it declares. These fill it, so they take the longest."""

from gateway.testing.driver import Bench
from gateway.testing.judging import require

TAIL = 2


def batches_are_as_large_as_declared(bench: Bench) -> None:
    """it takes its largest batch, and all its sequences"""
    room = bench.capacity
    size = min(room.batch_tokens, room.context_length)
    bench.feed({0: bench.words(size)}, logits=room.batch_logits, verified=False)
    bench.clear()
    bench.feed({0: bench.words(min(8, room.context_length - 1, room.tokens - room.sequences))})
    for sequence in range(1, room.sequences if 0 in bench.held else 1):
        bench.fork(0, sequence)
    tokens = bench.words(2)
    bench.feed({sequence: [tokens[sequence % 2]] for sequence in range(room.sequences)})


def context_is_as_long_as_declared(bench: Bench) -> None:
    """it reads its whole context, and forks share it"""
    room = bench.capacity
    require(room.tokens >= room.context_length, "its cache is smaller than its context")
    bench.needs(length=16)
    forks = min(room.sequences, 3)
    length = min(room.context_length - TAIL, room.tokens - forks * TAIL)
    bench.feed({0: bench.words(length)}, logits=0)
    for sequence in range(1, forks):
        bench.fork(0, sequence)
    # Reading it all again would double the time, so the forks are held against each other.
    tail = bench.words(TAIL)
    first, *others = bench.feed(dict.fromkeys(range(forks), tail), verified=False)
    top = first.top(5)
    for row in others:
        found = [row.logprob(token) for token, _ in top]
        bench.judge.same(found, [score for _, score in top], "at the end of the context")
    for sequence in range(1, forks):
        bench.release(sequence)
    if spare := room.context_length - len(bench.held[0]):
        bench.feed({0: bench.words(spare)}, logits=0)
    if room.can_trim:  # A sliding window's cache may have dropped the start.
        bench.trim(0, 8)
        bench.feed({0: bench.words(2)})


def fill(bench: Bench) -> None:
    """Takes up every position that the runner declares, so that any which leaked is missed."""
    room = bench.capacity
    for sequence in range(room.sequences):
        share = room.tokens // room.sequences + (sequence < room.tokens % room.sequences)
        if share:
            bench.feed({sequence: bench.words(min(share, room.context_length))}, logits=0)


CHECKS = [batches_are_as_large_as_declared, context_is_as_long_as_declared]
