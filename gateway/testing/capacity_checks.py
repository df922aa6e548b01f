"""That a runner has the room it declares. These fill it, so they take the longest."""

from gateway.testing.driver import Driver
from gateway.testing.judging import require

TAIL = 2


def batches_are_as_large_as_declared(driver: Driver) -> None:
    """it takes its largest batch, and all its sequences"""
    room = driver.capacity
    size = min(room.batch_tokens, room.context_length)
    driver.feed({0: driver.words(size)}, logits=room.batch_logits, verified=False)
    driver.clear()
    driver.feed({0: driver.words(min(8, room.context_length - 1, room.tokens - room.sequences))})
    for sequence in range(1, room.sequences if 0 in driver.held else 1):
        driver.fork(0, sequence)
    tokens = driver.words(2)
    driver.feed({sequence: [tokens[sequence % 2]] for sequence in range(room.sequences)})


def context_is_as_long_as_declared(driver: Driver) -> None:
    """it reads its whole context, and forks share it"""
    room = driver.capacity
    require(room.tokens >= room.context_length, "its cache is smaller than its context")
    driver.needs(length=16)
    forks = min(room.sequences, 3)
    length = min(room.context_length - TAIL, room.tokens - forks * TAIL)
    driver.feed({0: driver.words(length)}, logits=0)
    for sequence in range(1, forks):
        driver.fork(0, sequence)
    # Reading it all again would double the time, so the forks are held against each other.
    tail = driver.words(TAIL)
    first, *others = driver.feed(dict.fromkeys(range(forks), tail), verified=False)
    top = first.top(5)
    for row in others:
        found = [row.logprob(token) for token, _ in top]
        driver.judge.same(found, [score for _, score in top], "at the end of the context")
    for sequence in range(1, forks):
        driver.release(sequence)
    if spare := room.context_length - len(driver.held[0]):
        driver.feed({0: driver.words(spare)}, logits=0)
    if room.can_trim:  # A sliding window's cache may have dropped the start.
        driver.trim(0, 8)
        driver.feed({0: driver.words(2)})


def fill(driver: Driver) -> None:
    """Takes up every position that the runner declares, so that any which leaked is missed."""
    room = driver.capacity
    for sequence in range(room.sequences):
        share = room.tokens // room.sequences + (sequence < room.tokens % room.sequences)
        if share:
            driver.feed({sequence: driver.words(min(share, room.context_length))}, logits=0)


CHECKS = [batches_are_as_large_as_declared, context_is_as_long_as_declared]
