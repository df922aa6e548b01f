"""The logits processor that follows a grammar."""

import copy
import time
from collections.abc import Sequence
from functools import cache, partial
from typing import Self

import numpy as np
from numpy.typing import NDArray

from gateway import Branch, Constraint, MaskProcessor, Sampling, Tokenizer
from gateway_structured_output.compiler import Grammar, explain

# Of the engine's thread: what a token may take, and how far a request may run over that.
SECONDS_FOR_A_TOKEN = 0.02
SECONDS_IN_HAND = 1.0


class TimeBudget:
    """An ambiguous grammar gets slower with every token, and would stall every other request."""

    def __init__(self) -> None:
        self.left = SECONDS_IN_HAND

    def charge(self, started: float, *, tokens: int) -> None:
        earned = tokens * SECONDS_FOR_A_TOKEN - (time.thread_time() - started)
        self.left = min(self.left + earned, SECONDS_IN_HAND)


class Guide(MaskProcessor):
    constrains = True

    def __init__(self, grammar: Grammar, constraint: Constraint, sampling: Sampling) -> None:
        if constraint.kind != "grammar":  # Another engine would have no `TimeBudget` for one.
            self.equivalent = {"llguidance": grammar.source}
        self._grammar = grammar
        self._constraint = constraint
        self._matcher = grammar.start.deep_copy()
        self._forced = grammar.opening
        # Made on the engine's thread, when the ids have been checked.
        self._ends = cache(partial(_end_bitmask, grammar.tokenizer, sampling))
        self._ended = False
        self._budget = TimeBudget()  # Its forks share it.

    def bitmask(self, branch: Branch) -> NDArray[np.uint8]:
        if self._forced:
            bitmask = np.zeros(len(self._grammar.tokenizer.pieces) // 8 + 1, np.uint8)
            bitmask[self._forced[0] >> 3] = 1 << (self._forced[0] & 7)
            return bitmask
        if self._is_complete():
            return self._ends()
        started = time.thread_time()
        bitmask = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._budget.charge(started, tokens=0)
        self._check()
        if self._matcher.is_accepting():
            return bitmask[: len(self._ends())] | self._ends()
        return bitmask

    def apply(self, logits: NDArray[np.float32], branch: Branch) -> None:
        super().apply(logits, branch)
        if not self._forced and self._is_complete() and logits.max() == -np.inf:
            # `min_tokens` forbids the end, and nothing else can follow.
            logits[np.unpackbits(self._ends(), bitorder="little").argmax()] = 0

    def advance(self, token: int) -> None:
        # Under `ignore_eos` the branch goes on after an end token, with more of them.
        self._ended |= token in self._grammar.tokenizer.end_tokens
        if not self._ended:
            started = time.thread_time()
            self._matcher.consume_token(token)
            rest = self._forced[1:] if self._forced[:1] == [token] else []
            self._forced = rest or self._matcher.compute_ff_tokens()
            self._budget.charge(started, tokens=1)
            self._check()

    def forced(self) -> Sequence[int]:
        return self._forced

    def allows(self, tokens: Sequence[int]) -> bool:
        return self._ended or self._matcher.validate_tokens(list(tokens)) == len(tokens)

    def fork(self) -> Self:
        twin = copy.copy(self)
        twin._matcher = self._matcher.deep_copy()
        return twin

    def _is_complete(self) -> bool:
        return self._ended or self._matcher.is_stopped()

    def _check(self) -> None:
        """A matcher that has failed allows the end token, as if the reply were whole."""
        if self._matcher.is_error():
            self._grammar.spoilt = True
            raise self._constraint.refusal(explain(self._matcher.get_error()))
        if self._budget.left < 0:
            raise self._constraint.refusal("it is too slow to follow, and may be ambiguous")


def _end_bitmask(tokenizer: Tokenizer, sampling: Sampling) -> NDArray[np.uint8]:
    is_end = np.zeros(len(tokenizer.pieces), bool)
    is_end[[*tokenizer.end_tokens, *sampling.stop_token_ids]] = True
    return np.packbits(is_end, bitorder="little")
