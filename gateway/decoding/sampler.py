"""Draws one token from one row of logits, without sorting the vocabulary."""

from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from gateway.errors import GatewayError
from gateway.generation import Sampling

Floats: TypeAlias = NDArray[np.float32]
Ids: TypeAlias = NDArray[np.int32]

GREEDY_BELOW = 1e-5
BLOCK = 256


def draw(values: Floats, sampling: Sampling, key: tuple[int, ...]) -> int:
    """Sample a token. The same `key` always brings the same random numbers."""
    best = int(values.argmax())
    if not np.isfinite(values[best]):
        raise GatewayError("No token can be chosen: the logits are all masked, or are not numbers.")
    if sampling.temperature < GREEDY_BELOW or sampling.top_k == 1:
        return best
    weights = filtered_weights(values - values[best], sampling)
    random = np.random.default_rng(key)
    # A race between blocks and then within one needs few random numbers. Unlike a walk along the
    # cumulative sum, its winner rarely changes when batching moves the logits by a rounding error.
    totals = np.add.reduceat(weights, np.arange(0, len(weights), BLOCK))
    start = BLOCK * _race(totals, random)
    return start + _race(weights[start : start + BLOCK], random)


def filtered_weights(gaps: Floats, sampling: Sampling) -> Floats:
    """Relative probabilities, from logits whose largest is 0, filtered in transformers' order."""
    with np.errstate(over="ignore"):
        # The floor keeps subnormal numbers, which are slow, out of the sums.
        scaled = np.maximum(gaps / np.float32(sampling.temperature), -80)
    weights: Floats = np.exp(scaled)
    cutoff = max(sampling.min_p, 1e-30)
    contenders = weights
    if 0 < sampling.top_k < len(weights):
        contenders = weights[largest(weights, sampling.top_k)]
        cutoff = max(cutoff, contenders[-1])
    if sampling.top_p < 1:
        cutoff = max(cutoff, _nucleus_cutoff(contenders, sampling.top_p))
    weights *= weights >= cutoff
    return weights


def largest(values: Floats, count: int) -> NDArray[np.intp]:
    """The indexes of the `count` largest values, largest first."""
    peaks = np.maximum.reduceat(values, np.arange(0, len(values), BLOCK))
    # At least `count` values reach the `count`th highest peak, and usually few more do.
    bound = np.partition(peaks if count <= len(peaks) else values, -count)[-count]
    contenders = np.flatnonzero(values > bound)
    if len(contenders) < count:  # Under a mask, most of the row may tie with the bound.
        ties = np.flatnonzero(values == bound)[: count - len(contenders)]
        contenders = np.concatenate((contenders, ties))
    return contenders[np.argsort(-values[contenders], kind="stable")[:count]]


def _nucleus_cutoff(weights: Floats, top_p: float) -> float:
    """The least weight among the fewest tokens that together hold `top_p` of the total."""
    total = float(weights.sum())
    # Tokens under this bound hold less than 1 - top_p between them, so none is in the nucleus.
    bound = min((1 - top_p) * total / len(weights), 1)
    ranked = np.sort(weights[weights >= bound])[::-1]
    last = np.searchsorted(ranked.cumsum(dtype=np.float64), top_p * total)
    return float(ranked[min(int(last), len(ranked) - 1)])


def _race(weights: Floats, random: np.random.Generator) -> int:
    return int((weights / random.standard_exponential(len(weights))).argmax())
