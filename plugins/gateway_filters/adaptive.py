"""llama.cpp's samplers that adapt to the text: a dynamic temperature, and Mirostat."""

import math
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from gateway import Branch, LogitsProcessor

Floats: TypeAlias = NDArray[np.float32]
ZIPF_TOKENS = 100


def _logprobs(logits: Floats) -> Floats:
    gaps: Floats = logits - logits.max()
    gaps -= np.log(np.exp(gaps).sum())
    return gaps


@dataclass
class DynamicTemperature(LogitsProcessor):
    """The less sure the model is, the higher the temperature, within a range of the request's."""

    temperature: float
    range: float
    exponent: float
    runs_at = "after_filters"
    request_field = "dynatemp_range"

    def apply(self, logits: Floats, branch: Branch) -> None:
        if len(live := logits[logits > -np.inf]) < 2:
            return
        logprobs = _logprobs(live * self.temperature)  # The row has met that temperature.
        entropy = max(-float(np.exp(logprobs) @ logprobs), 0) / math.log(len(live))
        lowest, highest = max(self.temperature - self.range, 0), self.temperature + self.range
        chosen = lowest + (highest - lowest) * entropy**self.exponent
        logits -= logits.max()
        logits *= self.temperature / max(chosen, 1e-5)


@dataclass
class Mirostat(LogitsProcessor):
    """Drops the tokens that would surprise too much, to hold the mean surprise at `tau` bits."""

    version: int
    tau: float
    eta: float
    limit: float
    """The paper's mu. It starts at twice `tau`."""
    _surprises: dict[int, float] = field(default_factory=dict)
    runs_at = "after_filters"
    request_field = "mirostat"

    def apply(self, logits: Floats, branch: Branch) -> None:
        surprises = _logprobs(logits) / -math.log(2)
        if self.version == 1:
            order = np.argsort(surprises, kind="stable")[: np.isfinite(surprises).sum()]
            kept = order[: self._count(surprises[order[:ZIPF_TOKENS]], len(logits))]
        else:
            kept = np.flatnonzero(surprises <= max(self.limit, surprises.min()))
        values = logits[kept]
        logits.fill(-np.inf)
        logits[kept] = values
        among_those = _logprobs(values) / -math.log(2)
        self._surprises = dict(zip(kept.tolist(), among_those.tolist(), strict=True))

    def advance(self, token: int) -> None:
        self.limit -= self.eta * (self._surprises.get(token, self.tau) - self.tau)
        self._surprises = {}

    def _count(self, surprises: Floats, vocabulary: int) -> int:
        """How many tokens to keep, if the likeliest follow Zipf's law."""
        steps = np.diff(np.log(np.arange(1, len(surprises) + 1)))
        with np.errstate(all="ignore"):
            exponent = steps @ np.diff(surprises) * math.log(2) / (steps @ steps)
            excess = exponent - 1
            count = (excess * np.exp2(self.limit) / (1 - vocabulary**-excess)) ** (1 / exponent)
        return int(np.clip(np.nan_to_num(count, nan=vocabulary), 1, vocabulary))
