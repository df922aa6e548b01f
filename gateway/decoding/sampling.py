"""The default search: independent samples."""

import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from gateway.decoding.branch import Branch
from gateway.decoding.logits import Logits
from gateway.decoding.search import Step, Steps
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
            self._extend(sample, [logits], (), emit)
        while live := [sample for sample in samples if not sample.branch.finish_reason]:
            self.width = min(self.width, len(live))
            steps = self._steps_that_fit(live)
            answers = yield steps
            for sample, step, rows in zip(live, steps, answers, strict=False):
                self._extend(sample, rows, step.ahead, emit)
        if self._ranked:
            samples.sort(key=lambda sample: -sample.logprob / len(sample.branch.output))
            for index, sample in enumerate(samples[: self._sampling.n]):
                for delta in sample.branch.deltas:
                    emit(replace(delta, index=index))

    def _steps_that_fit(self, live: Sequence[_Sample]) -> list[Step]:
        steps = []
        room = self._room
        for sample in live[: self.width]:
            step = Step(sample.branch, sample.branch.forced())
            room -= len(step.branch.output) + len(step.ahead)
            if room < 0:
                break
            steps.append(step)
        return steps

    def _extend(
        self,
        sample: _Sample,
        rows: Sequence[Logits],
        ahead: Sequence[int],
        emit: Callable[[Delta], None],
    ) -> None:
        branch = sample.branch
        for logits, guess in zip(rows, [*ahead, None], strict=True):
            key = (self._seed, sample.index, len(branch.output))
            token = branch.process(logits).draw(self._sampling, key)
            delta = branch.append(token, logits)
            if self._ranked:
                sample.logprob += logits.logprob(token)
            elif delta:
                emit(replace(delta, index=sample.index))
            if branch.finish_reason or token != guess:
                return
