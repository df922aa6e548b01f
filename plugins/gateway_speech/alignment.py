"""Finds when each token was said, by dynamic time warping over the model's attention."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

SMOOTHING = 7


def token_starts(scores: NDArray[np.float32]) -> list[int]:
    """From (tokens, heads, frames) to the frame at which each token begins."""
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    weights /= weights.sum(-1, keepdims=True)
    standardised = (weights - weights.mean(0)) / (weights.std(0) + 1e-12)
    padded = np.pad(standardised.mean(1), ((0, 0), (SMOOTHING // 2, SMOOTHING // 2)), "edge")
    medians = np.sort(sliding_window_view(padded, SMOOTHING, 1))[..., SMOOTHING // 2]
    return warp(-medians.astype(np.float64))


def warp(costs: NDArray[np.float64]) -> list[int]:
    """The column at which the cheapest path from corner to corner enters each row."""
    above = np.full(costs.shape[1], np.inf)
    entries, totals = [], []
    for at, row in enumerate(costs):
        arriving = np.minimum(above, np.append(np.inf if at else 0, above[:-1]))
        # A path that enters at k and leaves at j costs `entries[k] + running[j]`.
        running = row.cumsum()
        entries.append(arriving - running + row)
        totals.append(above)
        above = np.minimum.accumulate(entries[-1]) + running
    starts, column = [], costs.shape[1] - 1
    for entry, before in zip(reversed(entries), reversed(totals), strict=True):
        column = int(entry[: column + 1].argmin())
        starts.append(column)
        if column and before[column - 1] <= before[column]:
            column -= 1
    return starts[::-1]
