"""Draws one token from one row of logits on the host, without sorting the vocabulary."""

import math
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from gateway.decoding.arrays import Floats
from gateway.errors import GatewayError
from gateway.generation import Sampling

Indexes: TypeAlias = NDArray[np.intp]

BLOCK = 256
LEAST_WEIGHT = 1e-30
STRIDE = 64


def is_greedy(sampling: Sampling) -> bool:
    return sampling.temperature < 1e-5 or sampling.top_k == 1


def noise(key: tuple[int, ...], vocabulary: int) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Exponential variates: one for each block of the vocabulary, and one for each place in it."""
    blocks = -(-vocabulary // BLOCK)
    variates = np.random.default_rng(key).standard_exponential(blocks + BLOCK)
    return variates[:blocks], variates[blocks:]


def draw(values: Floats, sampling: Sampling, key: tuple[int, ...]) -> int:
    """Sample a token. The same `key` always brings the same random numbers."""
    best = int(values.argmax())
    if not math.isfinite(peak := values[best]):
        raise GatewayError("No token can be chosen: the logits are all masked, or are not numbers.")
    if is_greedy(sampling):
        return best
    # The Gumbel-max trick in two stages needs few random numbers. Unlike a walk along the
    # cumulative sum, its winner rarely changes when batching moves the logits by a rounding error.
    weights = filtered_weights(values, peak, sampling)
    for_blocks, for_tokens = noise(key, len(values))
    totals = np.add.reduceat(weights, np.arange(0, len(weights), BLOCK))
    start = BLOCK * int((totals / for_blocks).argmax())
    block = weights[start : start + BLOCK]
    return start + int((block / for_tokens[: len(block)]).argmax())


def draw_with_chance(values: Floats, sampling: Sampling, key: tuple[int, ...]) -> tuple[int, float]:
    """As `draw`, with the chance that a larger model's row gives the same token."""
    best = int(values.argmax())
    if not math.isfinite(peak := values[best]):
        raise GatewayError("No token can be chosen.")
    if is_greedy(sampling):
        return best, 1 / float(np.exp((values - peak).clip(-80, 0)).sum())
    weights = filtered_weights(values, peak, sampling)
    for_blocks, for_tokens = noise(key, len(values))
    blocks = np.add.reduceat(weights, np.arange(0, len(weights), BLOCK)) / for_blocks
    start = BLOCK * int(blocks.argmax())
    tokens = (block := weights[start : start + BLOCK]) / for_tokens[: len(block)]
    lead = blocks.max() / blocks.sum() * tokens.max() / tokens.sum()
    # A close race is easily overturned. The curve is fitted to SmolLM2's 135M and 1.7B.
    return start + int(tokens.argmax()), float(0.4 * lead**0.5 + 0.56 * lead**8)


def after_filters(values: Floats, sampling: Sampling) -> Floats:
    """The logits of the draw itself. A greedy one is taken to have a temperature of 1."""
    if is_greedy(sampling):
        sampling = sampling.model_copy(update={"temperature": 1.0})
    if not math.isfinite(peak := values.max()):
        return values
    with np.errstate(over="ignore"):
        scaled: Floats = (values - peak) / np.float32(sampling.temperature)
    if sampling.top_k > 0 or sampling.top_p < 1 or sampling.min_p:
        np.putmask(scaled, filtered_weights(values, peak, sampling) == 0, -np.inf)
    return scaled


def filtered_weights(values: Floats, peak: np.float32, sampling: Sampling) -> Floats:
    """Relative probabilities, of which the largest is 1, filtered in transformers' order."""
    weights: Floats = values - peak
    if sampling.temperature != 1:
        with np.errstate(over="ignore"):
            weights /= np.float32(sampling.temperature)
    # The floor keeps subnormal numbers, which are slow, out of the sums.
    np.exp(weights.clip(-80, 0, out=weights), out=weights)
    cutoff = max(sampling.min_p, LEAST_WEIGHT)
    contenders = weights
    if 0 < sampling.top_k < len(weights):
        contenders = weights[largest(weights, sampling.top_k)]
        cutoff = max(cutoff, contenders[-1])
    if sampling.top_p < 1:
        cutoff = max(cutoff, _nucleus_cutoff(contenders, sampling.top_p))
    weights *= weights >= cutoff
    return weights


def largest(values: Floats, count: int) -> Indexes:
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
    tail = (1 - top_p) * total
    # Only tokens above a bound are sorted. A sample of the row suggests one that leaves out most
    # of the tail. If that leaves out too much, the second bound is low enough for any row.
    sample = np.sort(weights[::STRIDE])
    estimate = sample[: sample.cumsum().searchsorted(0.7 * tail / STRIDE) + 1][-1]
    certain = min(tail / len(weights), 1)
    for bound in (max(estimate, certain), certain):
        ranked = np.sort(weights.compress(weights >= bound))[::-1]
        last = int(ranked.cumsum(dtype=np.float64).searchsorted(top_p * total))
        if last < len(ranked):
            return float(ranked[last])
    return float(ranked[-1])
