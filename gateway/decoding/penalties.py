"""`logit_bias`, the three penalties and `min_tokens`, as edits to a few tokens of a row."""

import copy
from collections.abc import Collection, Mapping, Set
from dataclasses import dataclass
from typing import Self

import numpy as np

from gateway.decoding.arrays import Floats, Ids
from gateway.decoding.logits import Logits
from gateway.generation import Sampling
from gateway.utils.sharing import shared

NO_TOKENS: Ids = np.empty(0, np.int32)


@dataclass(frozen=True, slots=True, eq=False)
class Penalties:
    """Three edits to one row, in the order of the fields. No array names a token twice."""

    bias: tuple[Ids, Floats] | None
    """Tokens, and the amounts to add to them."""
    repetition: tuple[Ids, float] | None
    """Tokens, and the factor that divides their logits, or multiplies those that are negative."""
    offsets: tuple[Ids, Floats] | None
    """Like `bias`: the presence and frequency penalties, and `-inf` for a premature end."""

    def apply(self, logits: Logits) -> Logits:
        if self.bias:
            logits = logits.shifted(*self.bias)
        if self.repetition:
            logits = logits.damped(*self.repetition)
        return logits.shifted(*self.offsets) if self.offsets else logits


class TokenCounts:
    """What one branch's penalties depend on. It keeps distinct tokens, not the context."""

    def __init__(self, sampling: Sampling, prompt: Ids, end_tokens: Set[int]) -> None:
        self._sampling = sampling
        bias = sampling.logit_bias
        self._bias = (_ids_of(bias), _amounts_of(bias)) if bias else None
        self._end_tokens = _ids_of(end_tokens) if sampling.min_tokens else NO_TOKENS
        # transformers' repetition penalty counts the prompt. OpenAI's two penalties do not.
        self._seen = np.unique(prompt) if sampling.repetition_penalty != 1 else None
        self._is_counting = bool(sampling.presence_penalty or sampling.frequency_penalty)
        self._generated, self._counts = NO_TOKENS, NO_TOKENS

    def fork(self) -> Self:
        return copy.copy(self)  # Its arrays are replaced, never changed.

    def add(self, token: int) -> None:
        if self._seen is not None:
            index, is_new = _find(self._seen, token)
            self._seen = np.insert(self._seen, index, token) if is_new else self._seen
        if self._is_counting:
            index, is_new = _find(self._generated, token)
            if is_new:
                self._generated = np.insert(self._generated, index, token)
            self._counts = np.insert(self._counts, index, 0) if is_new else self._counts.copy()
            self._counts[index] += 1

    def penalties(self, output_length: int) -> Penalties | None:
        sampling = self._sampling
        is_early = output_length < sampling.min_tokens
        if not (self._bias or self._seen is not None or self._is_counting or is_early):
            return None
        tokens = self._generated
        amounts = -(sampling.presence_penalty + sampling.frequency_penalty * self._counts)
        if is_early:
            tokens = np.concatenate((tokens, self._end_tokens))
            amounts = np.concatenate((amounts, np.full(len(self._end_tokens), -np.inf)))
        return Penalties(
            self._bias,
            None if self._seen is None else (self._seen, sampling.repetition_penalty),
            (tokens, amounts.astype(np.float32)) if len(tokens) else None,
        )


@shared
def _ids_of(tokens: Collection[int]) -> Ids:
    return np.fromiter(tokens, np.int32, len(tokens))


@shared
def _amounts_of(bias: Mapping[int, float]) -> Floats:
    return np.fromiter(bias.values(), np.float32, len(bias))


def _find(tokens: Ids, token: int) -> tuple[int, bool]:
    """A token's place among sorted ones, and whether it is missing from them."""
    index = int(tokens.searchsorted(np.int32(token)))
    return index, index == len(tokens) or tokens.item(index) != token
