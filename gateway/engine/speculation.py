"""Decides how many draft tokens are worth feeding, by how many of a request's were accepted.

A draft is only fed ahead, as forced tokens are. The search draws as it would have, and a draft that
it does not draw is rolled back. So no drafter can change a reply.
"""

import math
from collections.abc import Sequence

from gateway.decoding.branch import CoreBranch
from gateway.decoding.search import Drafter

# The budget is in draft tokens, each of which adds up to a quarter of a pass on a CPU.
FIRST_BUDGET, LARGEST_BUDGET = 2.0, 30.0
EARNED_BY_A_PASS = 0.05
EARNED_BY_ACCEPTANCE = 3.0
LONGEST_DRAFT = 15


class Speculation:
    def __init__(self, drafter: Drafter) -> None:
        self._drafter = drafter
        self._budget = FIRST_BUDGET
        self._drafted_from: dict[CoreBranch, int] = {}

    def draft(
        self, branch: CoreBranch, forced: Sequence[int], most: int, batch_size: int
    ) -> Sequence[int]:
        """What may follow the forced tokens. A large batch has little time to spare for drafts."""
        if not (longest := LONGEST_DRAFT // batch_size**2):
            return ()
        self._earn(EARNED_BY_A_PASS)
        self._drafted_from[branch] = len(branch.ids) + len(forced)
        room = min(most, branch.tokens_left - 1) - len(forced)
        if (count := min(room, int(self._budget), longest)) <= 0:
            return ()
        tokens = self._drafter(branch.ids_with(forced), count)
        self._budget -= len(tokens)
        return tokens

    def note_accepted(self, branch: CoreBranch) -> None:
        """Its last token is the one that was fed ahead."""
        if len(branch.ids) > self._drafted_from.get(branch, math.inf):
            self._earn(EARNED_BY_ACCEPTANCE)

    def _earn(self, tokens: float) -> None:
        self._budget = min(self._budget + tokens, LARGEST_BUDGET)
