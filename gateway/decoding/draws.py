"""What a runner is asked of each row when it samples a batch, and how the host answers."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from gateway.decoding import bitmasks, sampler
from gateway.decoding.arrays import Bitmask
from gateway.decoding.logits import Logits
from gateway.decoding.penalties import Penalties
from gateway.generation import Sampling


@dataclass(slots=True, eq=False)
class Draw:
    """One token to sample: apply the penalties, the bitmask, the temperature and the filters."""

    logits: Logits
    """A row from this runner's `forward`, perhaps from an earlier pass. Draws may share a row."""
    sampling: Sampling
    """Only its `temperature`, `top_k`, `top_p` and `min_p` apply here."""
    key: tuple[int, ...]
    """The random numbers depend on this alone."""
    penalties: Penalties | None = None
    bitmask: Bitmask | None = None
    logprobs: int | None = None
    """Score the token on the unchanged row, along with this many of the likeliest."""

    @property
    def is_greedy(self) -> bool:
        return sampler.is_greedy(self.sampling)

    def noise(self, vocabulary: int) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """The key's random numbers, as `(for_blocks, for_tokens)`.

        Cut the row's probabilities into blocks of `len(for_tokens)`. Take the block with the
        largest `sum / for_blocks`, and in it the token with the largest `probability / for_tokens`.
        A seed then means the same on every backend.
        """
        return sampler.noise(self.key, vocabulary)


@dataclass(slots=True)
class Sample:
    """The answer to a `Draw`. It has logprobs only if the draw asked for them."""

    token: int
    logprob: float | None = None
    top: Sequence[tuple[int, float]] = ()
    """Tokens and their logprobs, best first."""


def sample_on_host(draws: Sequence[Draw]) -> list[Sample | None]:
    """Row by row, since a row fits in the processor's cache and a batch does not."""
    samples: list[Sample | None] = []
    for draw in draws:
        try:
            samples.append(scored(_choose(draw), draw.logits, draw.logprobs))
        except Exception:  # The row's own request draws again, and gets the error.
            samples.append(None)
    return samples


def scored(token: int, logits: Logits | None, top: int | None) -> Sample:
    if logits is None or top is None:
        return Sample(token)
    likeliest = logits.top(top)  # First, since a row on a device may keep what this fetches.
    return Sample(token, logits.logprob(token), likeliest)


def _choose(draw: Draw) -> int:
    row = draw.penalties.apply(draw.logits) if draw.penalties else draw.logits
    if draw.bitmask is not None:
        row = Logits(row.values)
        # A model usually obeys the mask by itself, and a greedy draw then need not apply it.
        if draw.is_greedy and bitmasks.allows(draw.bitmask, best := row.draw(draw.sampling, ())):
            return best
        row = Logits(bitmasks.masked(row.values, draw.bitmask))
    return row.draw(draw.sampling, draw.key)
