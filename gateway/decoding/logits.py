"""One position's scores over the vocabulary."""

from functools import cached_property

import numpy as np

from gateway.decoding import sampler
from gateway.decoding.sampler import Floats
from gateway.errors import GatewayError
from gateway.generation import Sampling

# What OpenAI reports for an impossible token. JSON has no infinity.
LOWEST_LOGPROB = -9999.0


class Logits:
    """A row of logits.

    The core reads `values` only for a logits processor, so a backend whose rows lie on a device
    can override the methods and keep them there.
    """

    def __init__(self, values: Floats) -> None:
        self._values = values

    @property
    def values(self) -> Floats:
        """A float32 numpy array with an entry for each token. Forks share it: do not change it."""
        return self._values

    def logprob(self, token: int) -> float:
        peak, log_total = self._normaliser
        return max(float(self.values[token]) - peak - log_total, LOWEST_LOGPROB)

    def top(self, count: int) -> list[tuple[int, float]]:
        """The likeliest tokens with their logprobs, best first."""
        count = min(count, len(self.values))
        tokens = sampler.largest(self.values, count).tolist() if count else []
        return [(token, self.logprob(token)) for token in tokens]

    def draw(self, sampling: Sampling, key: tuple[int, ...]) -> int:
        """Sample with the temperature and the filters. The randomness depends on `key` alone."""
        return sampler.draw(self.values, sampling, key)

    @cached_property
    def _normaliser(self) -> tuple[float, float]:
        peak = self.values.max()
        if not np.isfinite(peak):
            raise GatewayError("The logits are all masked, or are not numbers.")
        return float(peak), float(np.log(np.exp(self.values - peak).sum()))
