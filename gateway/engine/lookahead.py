"""Jump-forward and speculation: the tokens that should follow a branch are fed along with it.

The search still asks for one row at a time, and gets those that are known without waiting.
"""

from collections.abc import Sequence

import numpy as np

from gateway.backend import Capacity
from gateway.decoding.branch import Branch
from gateway.decoding.search import Drafter
from gateway.engine.prompt import Reading, common_prefix
from gateway.engine.sequence import Lane, Trail
from gateway.engine.speculation import Speculation


class Lookahead:
    def __init__(
        self,
        prompt: Reading,
        capacity: Capacity,
        *,
        jump: bool = True,
        drafter: Drafter | None = None,
    ) -> None:
        self._prompt = prompt
        self._room = capacity.tokens - len(prompt.keys)
        self._rows = capacity.batch_logits
        self._jump = jump
        self._speculation = Speculation(drafter) if drafter and capacity.can_trim else None
        self.crowd = 1
        """How many sequences share the passes. The scheduler keeps it up to date."""

    def lanes_for(self, branches: Sequence[Branch]) -> list[Lane]:
        """The first row of each lane follows its branch."""
        room = self._room - sum(len(branch.output) for branch in branches)
        share = max(min(self._rows - len(branches), room) // len(branches), 0)
        return [self._lane_for(branch, share) for branch in branches]

    def have_room_to_grow(self, branches: Sequence[Branch]) -> bool:
        """Whether the whole cache could hold them all with one more token each."""
        outputs = [branch.output for branch in branches]
        if (excess := sum(len(output) + 1 for output in outputs) - self._room) <= 0:
            return True
        stem = min(common_prefix(outputs[0], output) for output in outputs)
        return excess <= stem * (len(outputs) - 1)

    def _lane_for(self, branch: Branch, most_ahead: int) -> Lane:
        tokens = np.concatenate((self._prompt.keys, branch.output), dtype=np.int64)
        trail = branch._engine_hint
        if isinstance(trail, Trail) and (rows := trail.rows_after(tokens)):
            if self._speculation:
                self._speculation.note_followed(branch)
            # This lane has nothing to feed. It holds the sequence until the branch catches up.
            return Lane(branch, self._prompt, trail.tokens, len(trail.tokens), rows)
        ahead = branch.forced()[:most_ahead] if most_ahead and self._jump else ()
        if self._speculation and len(branch.output):
            ahead = [*ahead, *self._speculation.draft(branch, ahead, most_ahead, self.crowd)]
        fed = np.append(tokens, ahead) if len(ahead) else tokens
        return Lane(branch, self._prompt, fed, len(tokens) - 1, [])
