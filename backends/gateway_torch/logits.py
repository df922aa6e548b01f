"""Logits that stay on a GPU. Only chosen tokens and requested logprobs cross to the host."""

from functools import cached_property
from typing import TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gateway import GatewayError, Logits, Sampling

Floats: TypeAlias = NDArray[np.float32]

# As in the core's sampler, so that a seed means the same on every device.
BLOCK = 256
GREEDY_BELOW = 1e-5
LOWEST_LOGPROB = -9999.0


def split_rows(logits: Tensor) -> list[Logits]:
    if logits.is_cpu:
        return [Logits(row) for row in logits.float().contiguous().numpy()]
    return Rows(logits).split()


class Rows:
    """One batch's rows. Each wait for the device is slow, so they are summed up together."""

    def __init__(self, logits: Tensor) -> None:
        self.logits = logits.float()

    def split(self) -> list[Logits]:
        return [DeviceLogits(self, index) for index in range(len(self.logits))]

    @cached_property
    def summaries(self) -> list[list[float]]:
        """For each row: its best token, that token's logit, and the log of its total."""
        peaks, best = self.logits.max(-1)
        totals = (self.logits - peaks[:, None]).exp().sum(-1).log()
        return torch.stack((best.float(), peaks, totals), 1).tolist()


class DeviceLogits(Logits):
    def __init__(self, rows: Rows, index: int) -> None:
        self._rows = rows
        self._index = index
        self._row = rows.logits[index]
        self._known: dict[int, float] = {}

    @cached_property
    def values(self) -> Floats:
        return self._row.cpu().numpy()

    def logprob(self, token: int) -> float:
        best, peak, log_total = self._summary()
        value = peak if token == best else self._known.get(token) or self._row[token].item()
        return max(value - peak - log_total, LOWEST_LOGPROB)

    def top(self, count: int) -> list[tuple[int, float]]:
        return [(token, self.logprob(token)) for token, _ in self._fetch(count)] if count else []

    def largest(self, count: int) -> list[tuple[int, float]]:
        return [(token, value) for token, value in self._fetch(count) if value > -np.inf]

    def draw(self, sampling: Sampling, key: tuple[int, ...]) -> int:
        best, peak, _ = self._summary()
        if sampling.temperature < GREEDY_BELOW or sampling.top_k == 1:
            return best
        weights = _filtered(((self._row - peak) / sampling.temperature).exp(), sampling)
        blocks = torch.nn.functional.pad(weights, (0, -len(weights) % BLOCK)).view(-1, BLOCK)
        clocks = np.random.default_rng(key).standard_exponential(len(blocks) + BLOCK)
        between, within = self._sent(clocks.astype(np.float32)).tensor_split([len(blocks)])
        block = (blocks.sum(1) / between).argmax(0, keepdim=True)
        return int(block * BLOCK + (blocks[block] / within).argmax())

    def normalized(self) -> Logits:
        _, peak, log_total = self._summary()
        return _alone(self._row - peak - log_total)

    def shifted(self, tokens: NDArray[np.int32], amounts: Floats) -> Logits:
        return _alone(self._row.index_add(0, self._sent(tokens), self._sent(amounts)))

    def damped(self, tokens: NDArray[np.int32], factor: float) -> Logits:
        indexes = self._sent(tokens)
        seen = self._row[indexes]
        scaled = torch.where(seen > 0, seen / factor, seen * factor)
        return _alone(self._row.index_put((indexes,), scaled))

    def _fetch(self, count: int) -> list[tuple[int, float]]:
        values, tokens = self._row.topk(min(count, len(self._row)))
        found = dict(zip(tokens.tolist(), values.tolist(), strict=True))
        self._known |= found
        return sorted(found.items(), key=lambda entry: (-entry[1], entry[0]))

    def _summary(self) -> tuple[int, float, float]:
        best, peak, log_total = self._rows.summaries[self._index]
        if not np.isfinite(peak):
            raise GatewayError("The logits are all masked, or are not numbers.")
        return int(best), peak, log_total

    def _sent(self, values: NDArray[np.int32] | Floats) -> Tensor:
        return torch.tensor(values, device=self._row.device)


def _alone(row: Tensor) -> Logits:
    return DeviceLogits(Rows(row[None]), 0)


def _filtered(weights: Tensor, sampling: Sampling) -> Tensor:
    """Zeroes what the filters drop, in transformers' order. The largest weight is 1."""
    cutoff = weights.new_tensor(max(sampling.min_p, 1e-30))
    count = sampling.top_k if 0 < sampling.top_k < len(weights) else len(weights)
    if count < len(weights) or sampling.top_p < 1:
        ranked = weights.topk(count).values
        sums = ranked.cumsum(0)
        kept = (sums[:-1] < sampling.top_p * sums[-1]).sum() if sampling.top_p < 1 else count - 1
        cutoff = cutoff.maximum(ranked[kept])
    return weights * (weights >= cutoff)
