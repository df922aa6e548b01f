"""One position's scores over the vocabulary."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from gateway.decoding import sampler
from gateway.decoding.arrays import Floats, Ids
from gateway.errors import GatewayError, RequestError
from gateway.generation import Sampling

# What OpenAI reports for an impossible token. JSON has no infinity.
LOWEST_LOGPROB = -9999.0


class Logits:
    """A row of logits.

    A backend whose rows lie on a device overrides the methods, and `Runner.sample_batch`, to keep
    them there. The core then reads `values` only for a logits processor's `apply`.
    """

    def __init__(self, values: Floats) -> None:
        self._values = values

    @property
    def values(self) -> Floats:
        """A float32 numpy array with an entry for each token. Forks share it: do not change it."""
        return self._values

    def alignment(self) -> Floats | None:
        """From a model that hears: some heads' attention scores for each row of the sound."""
        return None

    def logprob(self, token: int) -> float:
        peak, log_total = self._normaliser
        return max(float(self.values[token]) - peak - log_total, LOWEST_LOGPROB)

    def top(self, count: int) -> list[tuple[int, float]]:
        """The likeliest tokens with their logprobs, best first."""
        count = min(count, len(self.values))
        tokens = sampler.largest(self.values, count).tolist() if count else []
        return [(token, self.logprob(token)) for token in tokens]

    def largest(self, count: int) -> list[tuple[int, float]]:
        """The largest entries as they stand, best first, without those of forbidden tokens."""
        tokens = sampler.largest(self.values, min(count, len(self.values)))
        found = zip(tokens.tolist(), self.values[tokens].tolist(), strict=True)
        return [(token, value) for token, value in found if value > -np.inf]

    def draw(self, sampling: Sampling, key: tuple[int, ...]) -> int:
        """Sample with the temperature and the filters. The randomness depends on `key` alone."""
        return sampler.draw(self.values, sampling, key)

    def normalized(self) -> "Logits":
        """A copy whose entries are logprobs."""
        peak, log_total = self._normaliser
        return Logits(self.values - np.float32(peak) - np.float32(log_total))

    def shifted(self, tokens: Ids, amounts: Floats) -> "Logits":
        """A copy with `amounts` added to these tokens, of which none is named twice."""
        values = self.values.copy()
        values[tokens] += amounts
        return Logits(values)

    def damped(self, tokens: Ids, factor: float) -> "Logits":
        """A copy with these tokens' logits divided by `factor`, or multiplied where negative."""
        values = self.values.copy()
        seen = values[tokens]
        values[tokens] = np.where(seen > 0, seen / factor, seen * factor)
        return Logits(values)

    @cached_property
    def _normaliser(self) -> tuple[float, float]:
        peak = self.values.max()
        if not np.isfinite(peak):
            raise GatewayError("The logits are all masked, or are not numbers.")
        gaps = self.values - peak
        return float(peak), float(np.log(np.exp(gaps, out=gaps).sum()))


class DeadEnd(Logits):
    """A row in which a plugin has forbidden the last token. A search may drop it and go on."""

    def __init__(self, values: Floats, owner: str, fields: Sequence[str] = ()) -> None:
        """`fields` asked for the processors that had a part in it."""
        super().__init__(values)
        self._message = f"{owner} forbids every token that the rest of the request allows."
        self._message = f"{', '.join(dict.fromkeys(fields))}: {self._message}".removeprefix(": ")
        self._param = next(iter(fields), None)

    def logprob(self, token: int) -> float:
        raise RequestError(self._message, param=self._param)

    def draw(self, sampling: Sampling, key: tuple[int, ...]) -> int:
        raise RequestError(self._message, param=self._param)
