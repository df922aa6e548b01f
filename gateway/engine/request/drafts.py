"""One request's drafts, and how far its drafter can be believed.

A draft is only fed ahead, as forced tokens are. The search draws as it would have, and a draft that
it does not draw is rolled back. So no drafter can change a reply.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import cast

from gateway.backend import Feed, Runner
from gateway.decoding.branch import CoreBranch
from gateway.decoding.drafts import BatchDrafter, CoreDraft, Draft
from gateway.decoding.logits import Logits
from gateway.events import Usage
from gateway.generation import Generation

FIRST_CHANCE = 0.75
# The bias is added to the log odds that the drafter claims.
FIRST_LEARNING_RATE, LEARNING_RATE = 1.5, 0.25
BACK_OFF, LEAST_ODDS = 0.6, 1e-6
RECOVERY = 0.004  # Of the bias in each step, so that a drafter that missed gets another try.


class RequestDrafts:
    def __init__(self, drafter: BatchDrafter, generation: Generation) -> None:
        self.drafter: BatchDrafter | None = drafter
        """None once it has failed."""
        self.drafted = self.accepted = 0
        self.usual_chance = FIRST_CHANCE
        """What the drafter tends to claim."""
        self._generation = generation
        self._drafts: dict[CoreBranch, CoreDraft] = {}
        # For each branch: where its last draft began, and the tokens and chances that were fed.
        self._fed: dict[CoreBranch, tuple[int, list[int], list[float]]] = {}
        self._odds = 1.0
        self._rate = FIRST_LEARNING_RATE
        self._misses = 0  # In a row.

    def chance(self, claimed: float) -> float:
        """The drafter's claim, corrected by this request's hits and misses."""
        claimed = min(claimed, 0.99)
        return claimed * self._odds / (claimed * self._odds + 1 - claimed)

    def begin(self, branch: CoreBranch, forced: Sequence[int], room: int) -> CoreDraft:
        self._settle(branch)
        self._odds **= 1 - RECOVERY
        self.usual_chance += (FIRST_CHANCE - self.usual_chance) * 0.05
        if branch not in self._drafts:
            self._drafts[branch] = CoreDraft(self._generation, branch)
        self._drafts[branch].begin(forced, room)
        return self._drafts[branch]

    def note_fed(self, branch: CoreBranch, start: int, count: int) -> None:
        draft = self._drafts[branch]
        for chance in draft.chances[:4]:
            self.usual_chance += (chance - self.usual_chance) * 0.1
        if count:
            self._fed[branch] = start, draft.tokens[:count], draft.chances[:count]

    def finish(self, usage: Usage) -> Usage:
        """Tells the drafter what each choice came to, and adds the drafts to `usage`."""
        for draft in self._drafts.values() if self.drafter else ():
            draft.begin((), 0)
            cast("BatchDrafter", self.drafter).finish(draft)
        self.close()
        return replace(usage, draft_tokens=self.drafted, accepted_draft_tokens=self.accepted)

    def close(self) -> None:
        for branch, draft in self._drafts.items():
            self._settle(branch)
            draft.abandon()
        self._drafts = {}

    def _settle(self, branch: CoreBranch) -> None:
        if branch not in self._fed:
            return
        start, tokens, chances = self._fed.pop(branch)
        self.drafted += len(tokens)
        drawn = branch.ids[start : start + len(tokens)].tolist()
        for token, actual, claimed in zip(tokens, drawn, chances, strict=False):
            self._odds *= math.exp(self._rate * ((token == actual) - self.chance(claimed)))
            self._rate = max(self._rate * 0.9, LEARNING_RATE)
            self._misses = 0 if token == actual else self._misses + 1
            if self._misses:
                self._odds = max(self._odds * BACK_OFF ** max(self._misses - 3, 0), LEAST_ODDS)
                return
            self.accepted += 1


def predict(runner: Runner, drafts: Sequence[Draft]) -> dict[int, Logits]:
    feeds = []
    for draft in cast("Sequence[CoreDraft]", drafts):
        sequence, position, pending = draft.unfed
        feeds.append(Feed(sequence, position, [*pending.tolist(), *draft.tokens], 1))
    return {at: row for at, row in enumerate(runner.predict(feeds)) if row}
