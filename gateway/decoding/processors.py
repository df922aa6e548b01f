"""The logits processors behind the core's sampling fields."""

from collections.abc import Iterator, Mapping, Set
from typing import Self

import numpy as np

from gateway.decoding.branch import Branch, LogitsProcessor
from gateway.decoding.sampler import Floats
from gateway.generation import Sampling


class Stateless(LogitsProcessor):
    def fork(self) -> Self:
        return self


class Bias(Stateless):
    def __init__(self, bias: Mapping[int, float]) -> None:
        self._tokens = np.array(list(bias))
        self._amounts = np.array(list(bias.values()), np.float32)

    def apply(self, logits: Floats, branch: Branch) -> None:
        logits[self._tokens] += self._amounts


class RepetitionPenalty(Stateless):
    """transformers' rule: scales every token of the prompt and the output, once."""

    def __init__(self, penalty: float) -> None:
        self._penalty = penalty

    def apply(self, logits: Floats, branch: Branch) -> None:
        seen = logits[branch.ids]
        logits[branch.ids] = np.where(seen > 0, seen / self._penalty, seen * self._penalty)


class CountPenalties(Stateless):
    """OpenAI's rule: subtracts from the tokens of the output."""

    def __init__(self, presence: float, frequency: float) -> None:
        self._presence = presence
        self._frequency = frequency

    def apply(self, logits: Floats, branch: Branch) -> None:
        tokens, counts = np.unique(branch.output, return_counts=True)
        logits[tokens] -= self._presence + self._frequency * counts


class MinTokens(Stateless):
    def __init__(self, minimum: int, end_tokens: Set[int]) -> None:
        self._minimum = minimum
        self._end_tokens = list(end_tokens)

    def apply(self, logits: Floats, branch: Branch) -> None:
        if len(branch.output) < self._minimum:
            logits[self._end_tokens] = -np.inf


def processors_for(sampling: Sampling, end_tokens: Set[int]) -> Iterator[LogitsProcessor]:
    if sampling.logit_bias:
        yield Bias(sampling.logit_bias)
    if sampling.repetition_penalty != 1:
        yield RepetitionPenalty(sampling.repetition_penalty)
    if sampling.presence_penalty or sampling.frequency_penalty:
        yield CountPenalties(sampling.presence_penalty, sampling.frequency_penalty)
    if sampling.min_tokens:
        yield MinTokens(sampling.min_tokens, end_tokens)
