"""Samples where the logits lie. Each row builds a lazy graph, and the host waits once for all."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from gateway import Draw, Logits, Sample


class MlxLogits(Logits):
    def __init__(self, row: mx.array) -> None:
        self.row = row

    @cached_property
    def values(self) -> NDArray[np.float32]:
        return np.asarray(self.row)  # The memory is shared, so this waits and does not copy.

    def shifted(self, tokens: NDArray[np.int32], amounts: NDArray[np.float32]) -> Logits:
        return MlxLogits(self.row.at[mx.array(tokens)].add(mx.array(amounts)))

    def damped(self, tokens: NDArray[np.int32], factor: float) -> Logits:
        places = mx.array(tokens)
        seen = self.row[places]
        damped = mx.where(seen > 0, seen / factor, seen * factor)
        return MlxLogits(mx.put_along_axis(self.row, places, damped, 0))


def sample_draws(draws: Sequence[Draw]) -> list[Sample | None]:
    mx.eval(graphs := list(map(_graph, draws)))
    return [_sample([each.tolist() for each in graph]) for graph in graphs]


def _row_of(logits: Logits) -> mx.array:
    return logits.row if isinstance(logits, MlxLogits) else mx.array(logits.values)


def _graph(draw: Draw) -> list[mx.array]:
    scores = _row_of(draw.penalties.apply(draw.logits) if draw.penalties else draw.logits)
    if draw.bitmask is not None:
        bits = mx.array(draw.bitmask)[:, None] >> mx.arange(8, dtype=mx.uint8) & 1
        scores = mx.where(bits.flatten()[: scores.size], scores, -math.inf)
    peak = scores.max()
    token = scores.argmax() if draw.is_greedy else _random_token(scores - peak, draw)
    if draw.logprobs is None:
        return [peak, token]
    logprobs = (row := _row_of(draw.logits)) - row.logsumexp()
    count = min(draw.logprobs, row.size)
    top = mx.argpartition(-logprobs, count - 1)[:count] if count else token[None][:0]
    return [peak, token, logprobs[token], top, logprobs[top]]


def _random_token(gaps: mx.array, draw: Draw) -> mx.array:
    sampling, size = draw.sampling, gaps.size
    weights, cutoff = mx.exp(gaps / sampling.temperature), mx.array(sampling.min_p)
    if 0 < sampling.top_k < size or sampling.top_p < 1:
        ranked = mx.sort(weights)[::-1][: sampling.top_k if sampling.top_k > 0 else size]
        sums, last = ranked.cumsum(), mx.array(ranked.size - 1)
        nucleus = (sums < sampling.top_p * sums[-1]).sum() if sampling.top_p < 1 else last
        cutoff = mx.maximum(cutoff, ranked[mx.minimum(nucleus, last)])
    for_blocks, for_tokens = (mx.array(it.astype(np.float32)) for it in draw.noise(size))
    padded = mx.pad(weights * (weights >= cutoff), (0, -size % for_tokens.size))
    blocks = padded.reshape(-1, for_tokens.size)
    block = (blocks.sum(1) / for_blocks).argmax()
    # A row that is not made of numbers must still give an id that can be looked up.
    return mx.minimum(block * for_tokens.size + (blocks[block] / for_tokens).argmax(), size - 1)


def _sample(results: list[Any]) -> Sample | None:
    peak, token, *scores = results
    if not math.isfinite(peak) or (scores and math.isnan(scores[0])):
        return None
    if not scores:
        return Sample(token)
    top = sorted(zip(*scores[1:], strict=True), key=lambda it: (-it[1], it[0]))
    return Sample(token, scores[0], top)
