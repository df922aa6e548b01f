"""Logits that stay on a GPU. Only chosen tokens and requested logprobs cross to the host."""

from collections.abc import Sequence
from functools import cached_property
from typing import TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gateway import Draw, GatewayError, Logits, Sample, Sampling
from gateway_common.device_sampling import damp, sample_rows, to_device

Floats: TypeAlias = NDArray[np.float32]

LOWEST_LOGPROB = -9999.0
NO_TOKEN = "The logits are all masked, or are not numbers."


def split_rows(logits: Tensor) -> list[Logits]:
    if logits.is_cpu:
        return [Logits(row) for row in logits.float().contiguous().numpy()]
    return Rows(logits).split()


@torch.inference_mode()
def sample_draws(draws: Sequence[Draw]) -> list[Sample | None]:
    """For rows from `split_rows`, wherever they lie."""
    rows = [
        it.row if isinstance(it := draw.logits, DeviceLogits) else torch.from_numpy(it.values)
        for draw in draws
    ]
    return sample_rows(torch.stack(rows), draws)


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
        self.row = rows.logits[index]
        self._known: dict[int, float] = {}

    @cached_property
    def values(self) -> Floats:
        return self.row.cpu().numpy()

    def logprob(self, token: int) -> float:
        best, peak, log_total = self._summary()
        value = peak if token == best else self._known.get(token) or self.row[token].item()
        return max(value - peak - log_total, LOWEST_LOGPROB)

    def top(self, count: int) -> list[tuple[int, float]]:
        return [(token, self.logprob(token)) for token, _ in self._fetch(count)] if count else []

    def largest(self, count: int) -> list[tuple[int, float]]:
        return [(token, value) for token, value in self._fetch(count) if value > -np.inf]

    def draw(self, sampling: Sampling, key: tuple[int, ...]) -> int:
        if (draw := Draw(self, sampling, key)).is_greedy:
            return self._summary()[0]
        if not (sample := sample_rows(self.row[None], [draw])[0]):
            raise GatewayError(NO_TOKEN)
        return sample.token

    def normalized(self) -> Logits:
        _, peak, log_total = self._summary()
        return _alone(self.row - peak - log_total)

    def shifted(self, tokens: NDArray[np.int32], amounts: Floats) -> Logits:
        row = self.row
        return _alone(row.index_add(0, to_device(tokens, row), to_device(amounts, row)))

    def damped(self, tokens: NDArray[np.int32], factor: float) -> Logits:
        indexes = to_device(tokens, self.row)
        return _alone(self.row.index_put((indexes,), damp(self.row[indexes], factor)))

    def _fetch(self, count: int) -> list[tuple[int, float]]:
        values, tokens = self.row.topk(min(count, len(self.row)))
        found = dict(zip(tokens.tolist(), values.tolist(), strict=True))
        self._known |= found
        return sorted(found.items(), key=lambda entry: (-entry[1], entry[0]))

    def _summary(self) -> tuple[int, float, float]:
        best, peak, log_total = self._rows.summaries[self._index]
        if not np.isfinite(peak):
            raise GatewayError(NO_TOKEN)
        return int(best), peak, log_total


def _alone(row: Tensor) -> Logits:
    return DeviceLogits(Rows(row[None]), 0)
