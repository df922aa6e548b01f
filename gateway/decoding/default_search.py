"""The default search: independent samples."""

import secrets
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

from gateway.decoding.branch import Branch
from gateway.decoding.logits import Logits
from gateway.decoding.search import Steps
from gateway.events import Delta
from gateway.generation import Sampling


@dataclass
class _Sample:
    index: int
    branch: Branch
    logprob: float = 0.0


class SamplingSearch:
    """Steps as many samples together as `max_width` and `room` allow; the rest take turns.

    `room` is how many tokens the cache can hold beside the prompt.
    """

    def __init__(self, sampling: Sampling, *, max_width: int, room: int) -> None:
        self._sampling = sampling
        self._count = sampling.best_of or sampling.n
        self._ranked = self._count > sampling.n
        self._seed = secrets.randbits(64) if sampling.seed is None else sampling.seed % 2**64
        self._room = room
        self.width = min(self._count, max_width)

    def run(self, root: Branch, logits: Logits, emit: Callable[[Delta], None]) -> Steps:
        samples = [_Sample(index, root.fork()) for index in range(self._count)]
        for sample in samples:
            self._extend(sample, logits, emit)
        while live := [sample for sample in samples if not sample.branch.finish_reason]:
            self.width = min(self.width, len(live))
            rows = yield self._branches_that_fit(live)
            for sample, row in zip(live, rows, strict=False):
                self._extend(sample, row, emit)
        if self._ranked:
            samples.sort(key=lambda sample: -sample.logprob / len(sample.branch.output))
            for index, sample in enumerate(samples[: self._sampling.n]):
                for delta in sample.branch.deltas:
                    emit(replace(delta, index=index))

    def _branches_that_fit(self, live: Sequence[_Sample]) -> list[Branch]:
        branches = [sample.branch for sample in live[: self.width]]
        totals = list(accumulate(len(branch.output) for branch in branches))
        return branches[: bisect_right(totals, self._room)]

    def _extend(self, sample: _Sample, logits: Logits, emit: Callable[[Delta], None]) -> None:
        branch = sample.branch
        key = (self._seed, sample.index, len(branch.output))
        token = branch.process(logits).draw(self._sampling, key)
        delta = branch.append(token, logits)
        if self._ranked:
            sample.logprob += logits.logprob(token)
        elif delta:
            emit(replace(delta, index=sample.index))
