"""Aaronson's watermark: a Gumbel draw whose random numbers come from a secret and the last tokens.

To anyone without the secret, that is an ordinary draw. With it, the tokens that were drawn are seen
to have had large numbers.
"""

import hmac
import math
from collections.abc import Sequence
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from gateway import Branch, LogitsProcessor

CONTEXT = 3
# Some tokens are drawn as usual. Otherwise two replies that began alike would stay alike.
UNMARKED_SHARE = 0.2
LEAST_WEIGHT = 1e-5  # Of the best token's. Making numbers for all the others would be slow.


def seed_of(secret: bytes, context: Sequence[int]) -> int:
    """Texts that were marked depend on this and on `uniform`. Neither may change."""
    message = b"gateway watermark 1" + np.array(context, "<i4").tobytes()
    return int.from_bytes(hmac.digest(secret, message, "sha256")[:8])


def uniform(seeds: ArrayLike, tokens: ArrayLike) -> NDArray[np.float64]:
    """Between 0 and 1, by SplitMix64."""
    state = np.array(seeds, np.uint64) + np.array(tokens, np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        state = (state ^ state >> np.uint64(shift)) * np.uint64(factor)
    return ((state >> np.uint64(12)) + 0.5) / 2**52


class Marker(LogitsProcessor):
    runs_at = "after_filters"
    request_field = "watermark"

    def __init__(self, secret: bytes) -> None:
        self._secret = secret

    def apply(self, logits: NDArray[np.float32], branch: Branch) -> None:
        skipped, place = branch.random("watermark").random(2)
        if skipped < UNMARKED_SHARE or not _ends_in_a_new_context(branch.output):
            return
        weights = np.exp(np.maximum(logits - logits.max(), -80))
        likely = np.flatnonzero(weights >= LEAST_WEIGHT)
        rare_share = 1 - weights[likely].sum(dtype=np.float64) / weights.sum(dtype=np.float64)
        if rare_share > 1e-12 and place < rare_share:
            logits[likely] = -np.inf
            return
        seed = seed_of(self._secret, branch.output[-CONTEXT:].tolist())
        winner = likely[(np.log(uniform([seed], likely)) / weights[likely]).argmax()]
        logits.fill(-np.inf)
        logits[winner] = 0

    def fork(self) -> Self:
        return self


def _ends_in_a_new_context(output: NDArray[np.int32]) -> bool:
    """The same numbers twice in a reply would bias it, and could make it loop."""
    if len(output) < CONTEXT:
        return False
    ends = np.flatnonzero(output[CONTEXT - 1 : -1] == output[-1]) + CONTEXT - 1
    for back in range(1, CONTEXT):
        ends = ends[output[ends - back] == output[-1 - back]]
    return not len(ends)


def p_value(secret: bytes, tokens: Sequence[int]) -> tuple[float, int]:
    """The chance that unmarked text scores as high, and how many tokens were scored.

    Each context counts once, so the scores are independent however repetitive the text is.
    """
    firsts: dict[tuple[int, ...], int] = {}
    for at in range(CONTEXT, len(tokens)):
        firsts.setdefault(tuple(tokens[at - CONTEXT : at]), tokens[at])
    if not firsts:
        return 1.0, 0
    seeds = [seed_of(secret, context) for context in firsts]
    score = float(-np.log1p(-uniform(seeds, [*firsts.values()])).sum())
    # The tail of a gamma distribution, as a Poisson sum.
    terms = np.concatenate(([0], np.log(score / np.arange(1, len(firsts))).cumsum())) - score
    return min(math.exp(np.logaddexp.reduce(terms)), 1), len(firsts)
