"""A row of which only the likeliest tokens are known, as from a remote server."""

from collections.abc import Mapping

import numpy as np

from gateway.decoding import sampler
from gateway.decoding.arrays import Floats, Ids
from gateway.decoding.logits import Logits
from gateway.errors import UnsupportedError
from gateway.generation import Sampling


class TopLogits(Logits):
    """It answers what its entries settle exactly, and refuses the rest."""

    def __init__(self, logprobs: Mapping[int, float], ceiling: float) -> None:
        """No other token has a logprob above `ceiling`."""
        self._entries = logprobs
        self._ceiling = ceiling

    @property
    def values(self) -> Floats:
        raise self._too_few()

    def logprob(self, token: int) -> float:
        if token not in self._entries:
            raise self._too_few()
        return self._entries[token]

    def top(self, count: int) -> list[tuple[int, float]]:
        return self.largest(count)

    def largest(self, count: int) -> list[tuple[int, float]]:
        best = sorted(self._entries.items(), key=lambda entry: (-entry[1], entry[0]))[:count]
        if len(best) < count or (best and best[-1][1] < self._ceiling):
            raise self._too_few()
        return best

    def draw(self, sampling: Sampling, key: tuple[int, ...]) -> int:
        if not sampler.is_greedy(sampling):
            raise self._too_few()
        return self.largest(1)[0][0]

    def normalized(self) -> Logits:
        return self

    def shifted(self, tokens: Ids, amounts: Floats) -> Logits:
        entries, rise = dict(self._entries), 0.0
        for token, amount in zip(tokens.tolist(), amounts.tolist(), strict=True):
            if token in entries:
                entries[token] += amount
            else:
                rise = max(rise, amount)
        return TopLogits(entries, self._ceiling + rise)

    def damped(self, tokens: Ids, factor: float) -> Logits:
        seen = set(np.unique(tokens).tolist())
        entries = {
            token: _damp(value, factor) if token in seen else value
            for token, value in self._entries.items()
        }
        return TopLogits(entries, max(self._ceiling, _damp(self._ceiling, factor)))

    def _too_few(self) -> UnsupportedError:
        return UnsupportedError(
            None,
            f"it reports the {len(self._entries)} likeliest tokens, and this step needs others",
        )


def _damp(value: float, factor: float) -> float:
    return value / factor if value > 0 else value * factor
