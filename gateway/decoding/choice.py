"""One sampled continuation. Whatever samples goes through this, the default search included."""

from dataclasses import replace
from typing import cast

from gateway.decoding.branch import Branch, CoreBranch
from gateway.decoding.draws import Sample, scored
from gateway.decoding.logits import Logits
from gateway.decoding.rewind import Reviewing, Rewinder
from gateway.events import Delta


class Choice:
    """A fork of `root` with its own random numbers, from which processors may take tokens back."""

    def __init__(self, root: Branch, index: int) -> None:
        self.index = index
        self.branch = cast("CoreBranch", root).fork_choice(index)
        """The search yields this, to get its next row."""
        self._rewinder = Rewinder() if self.branch.reviewers else None
        self._under_review: tuple[int, Reviewing[list[Delta]]] | None = None
        self.cumulative_logprob = 0.0

    def draw(self, logits: Logits) -> int:
        """A token, after the penalties, the temperature, the filters and every processor."""
        if self._under_review:
            return self._under_review[0]
        processed, sampling = self.branch.for_draw(logits)
        return processed.draw(sampling, self.branch.draw_key)

    def append(self, token: int, logits: Logits) -> list[Delta]:
        """`logits` are the model's own, which score it. Returns what is now safe to emit.

        If a review must be awaited, the append is completed by the next call, after the search has
        yielded the branch. The engine does the waiting, and runs no pass for it.
        """
        row = None if self._under_review else logits
        return self.append_sample(scored(token, row, self.branch.logprobs))

    def append_sample(self, sample: Sample) -> list[Delta]:
        """The same, for a token that has been scored."""
        if not self._rewinder:
            self.cumulative_logprob += sample.logprob or 0
            delta = self.branch.append_sample(sample)
            return self._indexed([delta] if delta else [])
        token, steps = self._under_review or (sample.token, self._review(sample, self._rewinder))
        try:
            next(steps)
        except StopIteration as done:
            self._under_review = None
            return self._indexed(done.value)
        self._under_review = token, steps
        return []

    def _review(self, sample: Sample, rewinder: Rewinder) -> Reviewing[list[Delta]]:
        branch = self.branch
        token = branch.report_of(sample.token)
        earlier = yield from rewinder.review(branch, token, self.cumulative_logprob)
        if earlier is None:
            branch.append_sample(sample)
            self.cumulative_logprob += sample.logprob or 0
            if branch.finish_reason:
                earlier = yield from rewinder.review_ending(branch)
        if earlier is None:
            return branch.deltas[rewinder.settled(branch)]
        self.cumulative_logprob = earlier
        return []

    def _indexed(self, deltas: list[Delta]) -> list[Delta]:
        return [replace(each, index=self.index) for each in deltas] if self.index else deltas
