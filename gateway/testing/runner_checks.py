"""The runner's contract. A check's docstring is its name, and `Bench.verify` follows each."""

import random

import numpy as np

from gateway.decoding.logits import Logits
from gateway.generation import Sampling
from gateway.testing.driver import Bench
from gateway.testing.judging import TEXT, NotApplicableError, require


def tokens_spell_the_text(bench: Bench) -> None:
    """the tokens spell the text"""
    tokenizer = bench.runner.tokenizer
    ids = tokenizer.encode(TEXT, control=False)
    special = tokenizer.end_tokens | tokenizer.control_tokens | tokenizer.added_tokens
    problem = tokenizer.unknown_id([*ids, *special, *tokenizer.prompt_prefix])
    require(not problem, str(problem))
    spelt = b"".join(tokenizer.pieces[token] for token in ids).decode(errors="replace")
    require(spelt.strip() == TEXT.strip(), f"they spell {spelt[:40]!r}, not {TEXT[:40]!r}")


def logits_are_sound(bench: Bench) -> None:
    """logits are whole, last, and follow the context"""
    bench.needs(length=16)
    tokens = bench.words(16)
    [row] = bench.feed({0: tokens})
    values, size = row.values.copy(), len(bench.runner.tokenizer.pieces)
    require(values.shape == (size,), f"a row has the shape {values.shape}, for {size} tokens")
    require(values.dtype == np.float32, f"a row is {values.dtype}, not float32")
    require(np.isfinite(values.max()), "a row is not made of numbers")
    bench.release(0)
    [other] = bench.feed({0: tokens[-1:] * 16})
    require(np.array_equal(row.values, values), "the next batch overwrote a row")
    # Otherwise no later check could fail.
    gaps = [abs(score - other.logprob(token)) for token, score in row.top(size)[:100]]
    require(max(gaps) > bench.judge.tolerance, "earlier tokens change less than the tolerance")


def rows_agree_with_their_values(bench: Bench) -> None:
    """a row's methods agree with its values"""
    bench.needs(length=4)
    [row] = bench.feed({0: bench.words(4)})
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
        bench.judge.same([score for _, score in mine.top(5)], scores, "top")
        bench.judge.same([mine.logprob(token) for token, _ in top], scores, "logprob")
        for sampling, worst in [(Sampling(temperature=0), 0), (Sampling(top_k=5), 4)]:
            draws = [[mine.draw(sampling, (key,)) for key in range(20)] for _ in range(2)]
            require(draws[0] == draws[1], "one key gave two draws")
            require(min(map(theirs.logprob, draws[0])) >= scores[worst], "a draw broke its filter")


def steps_equal_one_pass(bench: Bench) -> None:
    """tokens in steps equal one pass"""
    bench.needs(length=32)
    for count, logits in [(1, 1), (1, 1), (5, 0), (1, 1), (9, 9), (2, 1), (12, 3), (1, 1)]:
        bench.feed({0: bench.words(count)}, logits=logits)


def batched_equals_alone(bench: Bench) -> None:
    """batched equals alone"""
    bench.needs(sequences=3, length=24)
    last = bench.capacity.sequences - 1
    bench.feed({last: bench.words(15), 0: bench.words(2)}, logits=2)
    bench.feed({0: bench.words(1), 1: bench.words(7), last: bench.words(1)})
    for _ in range(3):
        bench.feed({sequence: bench.words(1) for sequence in (1, last, 0)})
    bench.release(1)
    bench.feed({last: bench.words(3), 0: bench.words(3)}, logits=3)


def fork_equals_recomputation(bench: Bench) -> None:
    """a fork equals a recomputation"""
    bench.needs(sequences=3, length=24)
    bench.feed({1: bench.words(12)}, logits=0)
    bench.fork(1, 0)
    bench.feed({1: bench.words(3)})
    bench.feed({0: bench.words(1)})
    bench.fork(0, 2)
    bench.feed({sequence: bench.words(1) for sequence in range(3)})
    bench.release(1)
    bench.feed({1: bench.words(14)})
    bench.feed({0: bench.words(2), 2: bench.words(1)})


def trim_then_feed(bench: Bench) -> None:
    """trim, then feed"""
    if not bench.capacity.can_trim:
        raise NotApplicableError("it cannot trim")
    bench.needs(sequences=2, length=24)
    bench.feed({0: bench.words(20)}, logits=0)
    bench.fork(0, 1)
    bench.trim(1, 9)
    bench.feed({1: bench.words(4), 0: bench.words(1)})
    bench.trim(0, 20)
    bench.feed({0: bench.words(1)})
    bench.trim(0, 1)
    bench.feed({0: bench.words(3), 1: bench.words(1)})


def embeddings_equal_their_tokens(bench: Bench) -> None:
    """embeddings equal their tokens"""
    if not (width := bench.capacity.embedding_width):
        raise NotApplicableError("it takes no embeddings")
    bench.needs(sequences=2, length=16)
    shape = bench.runner.embed(bench.words(2)).shape
    require(shape == (2, width), f"2 tokens have rows of the shape {shape}, not (2, {width})")
    bench.feed({0: bench.words(6)}, logits=2, as_rows={0})
    bench.feed({0: bench.words(1), 1: bench.words(5)}, as_rows={1})
    bench.feed({0: bench.words(3), 1: bench.words(1)}, as_rows={0})


def any_order_of_calls(bench: Bench) -> None:
    """any order of calls equals alone"""
    bench.needs(sequences=3, length=48)
    chance = random.Random(0)
    for _ in range(16):
        sequence, other = chance.sample(range(3), 2)
        action = chance.choice(["fork", "trim", "release", "keep"])
        if action == "fork" and other in bench.held:
            bench.release(sequence)
            bench.fork(other, sequence)
        elif action == "trim" and sequence in bench.held and bench.capacity.can_trim:
            bench.trim(sequence, chance.randint(1, len(bench.held[sequence])))
        elif action == "release":
            bench.release(sequence)
        bench.feed({each: bench.words(chance.choice([1, 1, 3])) for each in (sequence, other)})


CHECKS = [
    tokens_spell_the_text,
    logits_are_sound,
    rows_agree_with_their_values,
    steps_equal_one_pass,
    batched_equals_alone,
    fork_equals_recomputation,
    trim_then_feed,
    embeddings_equal_their_tokens,
    any_order_of_calls,
]
