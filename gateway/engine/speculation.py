"""Decides how many drafted tokens are worth feeding, by how a request's drafts have fared.

A draft is only fed ahead, as forced tokens are. The search draws as it would have, and a draft that
it does not draw is rolled back. So no drafter can change a reply.
"""

import math
from collections.abc import Sequence

import numpy as np

from gateway.decoding.branch import Branch
from gateway.decoding.search import Drafter

# In drafted tokens, each of which adds up to a quarter of a pass on a CPU.
FIRST_CREDIT, MOST_CREDIT = 2.0, 30.0
CREDIT_FOR_A_TOKEN = 0.05
CREDIT_FOR_A_HIT = 3.0
LONGEST_DRAFT = 15


class Speculation:
    def __init__(self, drafter: Drafter) -> None:
        self._drafter = drafter
        self._credit = FIRST_CREDIT
        self._drafted_from: dict[Branch, int] = {}

    def draft(self, branch: Branch, forced: Sequence[int], most: int, crowd: int) -> Sequence[int]:
        """What may follow the forced tokens. A pass for a `crowd` has little time to spare."""
        self._earn(CREDIT_FOR_A_TOKEN)
        self._drafted_from[branch] = len(branch.ids) + len(forced)
        room = min(most, branch.tokens_left - 1) - len(forced)
        if (count := min(room, int(self._credit), LONGEST_DRAFT // crowd**2)) <= 0:
            return ()
        ids = np.append(branch.ids, forced).astype(np.int32) if len(forced) else branch.ids
        tokens = self._drafter(ids, count)
        self._credit -= len(tokens)
        return tokens

    def note_followed(self, branch: Branch) -> None:
        """Its last token is the one that was fed ahead."""
        if len(branch.ids) > self._drafted_from.get(branch, math.inf):
            self._earn(CREDIT_FOR_A_HIT)

    def _earn(self, credit: float) -> None:
        self._credit = min(self._credit + credit, MOST_CREDIT)
