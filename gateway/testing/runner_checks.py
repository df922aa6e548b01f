"""The runner's contract. A check's docstring is its name, and `Driver.verify` follows each."""

import random
from collections.abc import Callable

import numpy as np

from gateway.backend import Feed, Runner
from gateway.decoding import bitmasks
from gateway.decoding.arrays import Floats
from gateway.decoding.draws import Draw
from gateway.decoding.logits import Logits
from gateway.decoding.penalties import Penalties
from gateway.engine.kv_cache.rollback import CheckpointRollback, choose_rollback
from gateway.generation import Sampling
from gateway.media import Tile
from gateway.testing.driver import Driver
from gateway.testing.judging import TEXT, BreachError, NotApplicableError, require
from gateway.testing.state_checks import (
    restored_equals_recomputation,
    rolled_back_equals_recomputation,
    undone_equals_recomputation,
)


def tokens_spell_the_text(driver: Driver) -> None:
    """the tokens spell the text"""
    tokenizer = driver.runner.tokenizer
    ids = tokenizer.encode(TEXT, control=False)
    special = tokenizer.end_tokens | tokenizer.control_tokens | tokenizer.added_tokens
    problem = tokenizer.unknown_id([*ids, *special, *tokenizer.prompt_prefix])
    require(not problem, str(problem))
    spelt = b"".join(tokenizer.pieces[token] for token in ids).decode(errors="replace")
    require(spelt.strip() == TEXT.strip(), f"they spell {spelt[:40]!r}, not {TEXT[:40]!r}")


def logits_are_sound(driver: Driver) -> None:
    """logits are whole, last, and follow the context"""
    driver.needs(length=16)
    tokens = driver.words(16)
    [row] = driver.feed({0: tokens})
    values, size = row.values.copy(), len(driver.runner.tokenizer.pieces)
    require(values.shape == (size,), f"a row has the shape {values.shape}, for {size} tokens")
    require(values.dtype == np.float32, f"a row is {values.dtype}, not float32")
    require(np.isfinite(values.max()), "a row is not made of numbers")
    driver.release(0)
    [other] = driver.feed({0: tokens[-1:] * 16})
    require(np.array_equal(row.values, values), "the next batch overwrote a row")
    # Otherwise no later check could fail.
    gaps = [abs(score - other.logprob(token)) for token, score in row.top(size)[:100]]
    require(max(gaps) > driver.judge.tolerance, "earlier tokens change less than the tolerance")


def rows_agree_with_their_values(driver: Driver) -> None:
    """a row's methods agree with its values"""
    driver.needs(length=4)
    [row] = driver.feed({0: driver.words(4)})
    plain = Logits(row.values)
    best = np.array([token for token, _ in plain.top(3)], np.int32)
    amounts = np.array([-5, 1, 0.5], np.float32)
    for mine, theirs in [
        (row, plain),
        (row.shifted(best, amounts), plain.shifted(best, amounts)),
        (row.damped(best, 3), plain.damped(best, 3)),
    ]:
        top = theirs.top(5)
        scores = [score for _, score in top]
        driver.judge.same([score for _, score in mine.top(5)], scores, "top")
        driver.judge.same([mine.logprob(token) for token, _ in top], scores, "logprob")
        for sampling, worst in [(Sampling(temperature=0), 0), (Sampling(top_k=5), 4)]:
            draws = [[mine.draw(sampling, (key,)) for key in range(20)] for _ in range(2)]
            require(draws[0] == draws[1], "one key gave two draws")
            require(min(map(theirs.logprob, draws[0])) >= scores[worst], "a draw broke its filter")


def a_batch_is_sampled_as_asked(driver: Driver) -> None:
    """a batch is sampled as each row asks"""
    driver.needs(length=4)
    rows = driver.feed({0: driver.words(4)}, logits=2)
    draws: list[Draw] = []
    for row in rows:
        best = np.array([token for token, _ in row.top(3)], np.int32)
        lower = best[:2], np.array([-30, -20], np.float32)
        others = np.packbits(np.arange(len(row.values)) != best[0], bitorder="little")
        draws += [
            Draw(row, sampling, (len(draws), 1), penalties, bitmask, 2)
            for sampling in (Sampling(temperature=0), Sampling(temperature=2, top_k=3))
            for penalties in (None, Penalties(lower, None, None), Penalties(None, (best, 9), lower))
            for bitmask in (None, others)
        ]
    samples, again = (driver.runner.sample_batch(draws) for _ in range(2))
    require(len(samples) == len(draws), f"{len(samples)} samples for {len(draws)} draws")
    for draw, sample, repeat in zip(draws, samples, again, strict=True):
        if not sample or not repeat or sample.logprob is None:
            raise BreachError("a draw got no token, or no logprob")
        require(sample.token == repeat.token, "one key gave two draws")
        plain = Logits(draw.logits.values)
        scores = (draw.penalties.apply(plain) if draw.penalties else plain).values
        scores = scores if draw.bitmask is None else bitmasks.masked(scores, draw.bitmask)
        _, least = Logits(scores).largest(1 if draw.is_greedy else 3)[-1]
        require(scores[sample.token] >= least - 1e-4, "a draw broke its penalties, mask or filter")
        found = [sample.logprob, *(score for _, score in sample.top)]
        expected = [plain.logprob(sample.token), *(score for _, score in plain.top(2))]
        driver.judge.same(found, expected, "a sample's logprobs")


def steps_equal_one_pass(driver: Driver) -> None:
    """tokens in steps equal one pass"""
    driver.needs(length=32)
    for count, logits in [(1, 1), (1, 1), (5, 0), (1, 1), (9, 9), (2, 1), (12, 3), (1, 1)]:
        driver.feed({0: driver.words(count)}, logits=logits)


def batched_equals_alone(driver: Driver) -> None:
    """batched equals alone"""
    driver.needs(sequences=3, length=24)
    last = driver.capacity.sequences - 1
    driver.feed({last: driver.words(15), 0: driver.words(2)}, logits=2)
    driver.feed({0: driver.words(1), 1: driver.words(7), last: driver.words(1)})
    for _ in range(3):
        driver.feed({sequence: driver.words(1) for sequence in (1, last, 0)})
    driver.release(1)
    driver.feed({last: driver.words(3), 0: driver.words(3)}, logits=3)


def fork_equals_recomputation(driver: Driver) -> None:
    """a fork equals a recomputation"""
    driver.needs(sequences=3, length=24)
    driver.feed({1: driver.words(12)}, logits=0)
    driver.fork(1, 0)
    driver.feed({1: driver.words(3)})
    driver.feed({0: driver.words(1)})
    driver.fork(0, 2)
    driver.feed({sequence: driver.words(1) for sequence in range(3)})
    driver.release(1)
    driver.feed({1: driver.words(14)})
    driver.feed({0: driver.words(2), 2: driver.words(1)})


def trim_then_feed(driver: Driver) -> None:
    """trim, then feed"""
    if not driver.capacity.can_trim:
        raise NotApplicableError("it cannot trim")
    driver.needs(sequences=2, length=24)
    driver.feed({0: driver.words(20)}, logits=0)
    driver.fork(0, 1)
    driver.trim(1, 9)
    driver.feed({1: driver.words(4), 0: driver.words(1)})
    driver.trim(0, 20)
    driver.feed({0: driver.words(1)})
    driver.trim(0, 1)
    driver.feed({0: driver.words(3), 1: driver.words(1)})


def embeddings_equal_their_tokens(driver: Driver) -> None:
    """embeddings equal their tokens"""
    if not (width := driver.capacity.embedding_width):
        raise NotApplicableError("it takes no embeddings")
    driver.needs(sequences=2, length=16)
    shape = driver.runner.embed(driver.words(2)).shape
    require(shape == (2, width), f"2 tokens have rows of the shape {shape}, not (2, {width})")
    driver.feed({0: driver.words(6)}, logits=2, as_rows={0})
    driver.feed({0: driver.words(1), 1: driver.words(5)}, as_rows={1})
    driver.feed({0: driver.words(3), 1: driver.words(1)}, as_rows={0})


def adapters_keep_apart(driver: Driver) -> None:
    """an adapter changes only its own sequences"""
    runner = driver.runner
    names = [None, *sorted(runner.adapters)[:2]]
    driver.needs(sequences=len(names), length=8)
    tokens = driver.words(4)

    def read(*chosen: str | None) -> list[Logits]:
        driver.clear()
        runner.forward([Feed(at, 0, tokens[:3], 0, adapter=it) for at, it in enumerate(chosen)])
        return runner.forward(
            [Feed(at, 3, tokens[3:], 1, adapter=it) for at, it in enumerate(chosen)]
        )

    together = read(*names)
    for name, row in zip(names, together, strict=True):
        _require_same_row(driver, row, read(name)[0], f"in a mixed batch, with {name or 'none'}")
        require(
            not name or not np.array_equal(row.values, together[0].values),
            f"{name} changes nothing",
        )


def images_are_read(driver: Driver) -> None:
    """an image reads the same batched and forked"""
    runner, vision = driver.runner, driver.runner.vision
    assert vision
    pixels = np.random.default_rng(0).integers(0, 256, (48, 64, 3), np.uint8)
    split = vision.split(pixels, None)
    index, tile = next(it for it in enumerate(split.parts) if isinstance(it[1], Tile))
    assert isinstance(tile, Tile)
    rows, words = split.encode(index), driver.words(4)
    require(len(rows) == tile.length, f"a tile of {tile.length} has {len(rows)} rows")
    driver.needs(sequences=3, length=tile.length + 8)
    room = driver.capacity.batch_tokens - 1
    if tile.is_bidirectional and tile.length > room:
        raise NotApplicableError("a tile does not fit in a batch beside a token")

    def read(rows: Floats, *, is_crowded: bool) -> Logits:
        driver.clear()
        runner.forward([Feed(0, 0, words[:2], 0)])
        size = min(room, tile.length // 2 + 1) if is_crowded and not tile.is_bidirectional else room
        for step, at in enumerate(range(0, tile.length, size)):
            own = rows[at : at + size]
            feed = Feed(0, 2 + at, [0] * len(own), 0, own, tile=tile, tile_offset=at)
            runner.forward([*[Feed(1, step, words[:1], 0)] * is_crowded, feed])
        if is_crowded:
            runner.fork(0, 2)
        if is_crowded and runner.capacity.can_save:
            state = runner.save(2)
            runner.release(2)
            runner.restore(2, state)
        return runner.forward([Feed(2 * is_crowded, 2 + tile.length, words[2:], 1)])[0]

    alone = read(rows, is_crowded=False)
    _require_same_row(driver, read(rows, is_crowded=True), alone, "after an image")
    other = read(vision.split(255 - pixels // 4, None).encode(index), is_crowded=False)
    require(not np.array_equal(other.values, alone.values), "two images give the same logits")


def _require_same_row(driver: Driver, found: Logits, expected: Logits, what: str) -> None:
    top = expected.top(10)
    driver.judge.same([found.logprob(token) for token, _ in top], [it for _, it in top], what)


def any_order_of_calls(driver: Driver) -> None:
    """any order of calls equals alone"""
    driver.needs(sequences=3, length=48)
    chance = random.Random(0)
    for _ in range(16):
        sequence, other = chance.sample(range(3), 2)
        action = chance.choice(["fork", "trim", "release", "keep"])
        if action == "fork" and other in driver.held:
            driver.release(sequence)
            driver.fork(other, sequence)
        elif action == "trim" and sequence in driver.held and driver.capacity.can_trim:
            driver.trim(sequence, chance.randint(1, len(driver.held[sequence])))
        elif action == "release":
            driver.release(sequence)
        driver.feed({each: driver.words(chance.choice([1, 1, 3])) for each in (sequence, other)})


CHECKS = [
    tokens_spell_the_text,
    logits_are_sound,
    rows_agree_with_their_values,
    a_batch_is_sampled_as_asked,
    steps_equal_one_pass,
    batched_equals_alone,
    fork_equals_recomputation,
    trim_then_feed,
    embeddings_equal_their_tokens,
    any_order_of_calls,
]


def checks_for(runner: Runner) -> list[Callable[[Driver], None]]:
    further = {
        restored_equals_recomputation: runner.capacity.can_save,
        rolled_back_equals_recomputation: isinstance(choose_rollback(runner), CheckpointRollback),
        undone_equals_recomputation: runner.capacity.undo_tokens,
        adapters_keep_apart: runner.adapters,
        images_are_read: runner.vision,
    }
    return [*CHECKS, *(check for check, applies in further.items() if applies)]
