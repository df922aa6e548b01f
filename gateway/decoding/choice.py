"""One sampled continuation. Whatever samples goes through this, the default search included."""

from dataclasses import replace
from typing import cast

from gateway.decoding.branch import Branch, CoreBranch
from gateway.decoding.draws import Sample, scored
from gateway.decoding.logits import Logits
from gateway.decoding.rewind import Rewinder
from gateway.events import Delta


class Choice:
    """A fork of `root` with its own random numbers, from which processors may take tokens back."""

    def __init__(self, root: Branch, index: int) -> None:
        self.index = index
        self.branch = cast("CoreBranch", root).fork_choice(index)
        """The search yields this, to get its next row."""
        self._rewinder = Rewinder() if self.branch.has_reviewers else None
        self.cumulative_logprob = 0.0

    def draw(self, logits: Logits) -> int:
        """A token, after the penalties, the temperature, the filters and every processor."""
        processed, sampling = self.branch.for_draw(logits)
        return processed.draw(sampling, self.branch.draw_key)

    def append(self, token: int, logits: Logits) -> list[Delta]:
        """`logits` are the model's own, which score it. Returns what is now safe to emit."""
        return self.append_sample(scored(token, logits, self.branch.logprobs))

    def append_sample(self, sample: Sample) -> list[Delta]:
        """The same, for a token that has been scored."""
        branch, rewinder = self.branch, self._rewinder
        if rewinder:
            earlier = rewinder.review(
                branch, branch.report_of(sample.token), self.cumulative_logprob
            )
            if earlier is not None:
                self.cumulative_logprob = earlier
                return []
        delta = branch.append_sample(sample)
        self.cumulative_logprob += sample.logprob or 0
        earlier = rewinder.review_ending(branch) if rewinder and branch.finish_reason else None
        if earlier is not None:
            self.cumulative_logprob = earlier
            return []
        deltas = branch.deltas[rewinder.settled(branch)] if rewinder else [delta] if delta else []
        return [replace(each, index=self.index) for each in deltas] if self.index else deltas
