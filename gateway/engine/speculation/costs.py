"""Measures what a decode pass of k tokens costs on the running model.

The curve is a staircase that depends on the model, the quantisation and the processor. A pass
also gets slower as contexts grow, or the machine gets busy. So each size is measured against
the pass just before it, and only the shape of the curve is kept.
"""

import math
from collections import deque
from statistics import median_low

import numpy as np

EXACT_SIZES = 16  # Larger ones are measured in steps of an eighth.
SAMPLES, ENOUGH_SAMPLES = 7, 2
# A size that has too few samples is taken to be cheap, so that it gets tried.
OPTIMISM = 0.85
PASSES_BETWEEN_DOUBTS = 128


class PassCosts:
    def __init__(self, largest: int) -> None:
        self.unit = 0.0
        """The seconds that a cost of 1 stands for now. It is 0 until a pass has been noted."""
        self._sizes = np.arange(largest + 1)
        self._samples: dict[int, deque[float]] = {}  # Least recently measured first.
        self._last = self._passes = 0
        self._curve: list[float] | None = None

    @property
    def curve(self) -> list[float]:
        """The cost of each size."""
        self._curve = self._curve or self._estimate()
        return self._curve

    def knows(self, size: int) -> bool:
        return len(self._samples.get(_step_of(size), ())) >= ENOUGH_SAMPLES

    def note(self, size: int, seconds: float) -> None:
        step, seconds, self._passes = _step_of(size), max(seconds, 1e-9), self._passes + 1
        if not self._samples:
            self._samples[step], self._curve = deque([1.0] * ENOUGH_SAMPLES, SAMPLES), None
        elif step != self._last or not self.knows(size):
            samples = self._samples[step] = self._samples.pop(step, deque(maxlen=SAMPLES))
            samples.append(seconds / self.unit * step / size)
            self._curve = None
        if not self._passes % PASSES_BETWEEN_DOUBTS:
            self._doubt_the_oldest(step)
        unit = seconds / (median_low(self._samples[step]) * size / step)
        # One slow pass says little of the next.
        self.unit, self._last = min(unit, self.unit * 1.1) if self.unit else unit, step

    def _doubt_the_oldest(self, current: int) -> None:
        """A size that was slow by bad luck would never be chosen again."""
        if (oldest := next(iter(self._samples))) != current:
            self._samples[oldest] = deque([min(self._samples.pop(oldest))], SAMPLES)
            self._curve = None

    def _estimate(self) -> list[float]:
        known = {step: median_low(samples) for step, samples in sorted(self._samples.items())}
        steps, costs = list(known) or [1], list(known.values()) or [1.0]
        curve = np.interp(self._sizes, steps, costs)
        # Beyond what is known, it is taken to lie between flat and proportional.
        curve *= np.sqrt(self._sizes / self._sizes.clip(steps[0], steps[-1]))
        for size in range(1, min(EXACT_SIZES + 1, len(curve))):
            if not self.knows(size):
                hoped = max(curve[size] * OPTIMISM, costs[0] if size > steps[0] else 0)
                # It may be on the same step as the size before it.
                curve[size] = min(hoped, curve[size - 1]) if self.knows(size - 1) else hoped
        return list(curve.tolist())


class FixedCosts(PassCosts):
    """For a model whose passes must not depend on time. It is a CPU's usual curve."""

    def knows(self, size: int) -> bool:
        return True

    def note(self, size: int, seconds: float) -> None:
        pass

    def _estimate(self) -> list[float]:
        return [1 + (size - 1) / 4 for size in range(len(self._sizes))]


def _step_of(size: int) -> int:
    if size <= EXACT_SIZES:
        return size
    return round(EXACT_SIZES * 1.125 ** round(math.log(size / EXACT_SIZES, 1.125)))
