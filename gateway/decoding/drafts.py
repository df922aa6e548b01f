"""The contract between the engine and a drafter that serves a whole batch."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from gateway.decoding import sampler
from gateway.decoding.arrays import CacheKeys, Ids, fitted
from gateway.decoding.branch import CoreBranch
from gateway.decoding.companions import without_companions
from gateway.decoding.logits import Logits
from gateway.errors import GatewayError
from gateway.generation import Generation


class Draft:
    """The tokens that may follow one choice. The same object serves it in every step."""

    def __init__(self, generation: Generation, branch: CoreBranch) -> None:
        """Only the engine makes one."""
        self.generation = generation
        self.room = 0
        """How many more tokens it takes in this step."""
        self._branch = branch
        self._forced: Sequence[int] = ()
        self._tokens: list[int] = []
        self._chances: list[float] = []
        self._ahead: CoreBranch | None = None  # A fork of the branch that follows the draft.
        self._is_abandoned = False

    @property
    def ids(self) -> Ids:
        """The prompt, the reply so far, and what has been drafted."""
        return self._branch.ids_with([*self._forced, *self._tokens])

    @property
    def prompt_length(self) -> int:
        return self._branch.prompt_length

    @property
    def is_finished(self) -> bool:
        """True once its choice has ended. What was kept for it can then go."""
        return self._is_abandoned or self._branch.finish_reason is not None

    def add(self, token: int, chance: float) -> None:
        """`chance` is how likely the model is to choose it, if it chooses all that came before."""
        if not 0 <= token < self._branch.vocabulary_size or not 0 <= chance <= 1:
            raise ValueError(f"Token {token} cannot be drafted with a chance of {chance}.")
        if self._branch.ends_with(token):
            self.room = 0
        if self.room:
            self.room -= 1
            self._tokens.append(int(token))
            self._chances.append(chance)

    def add_sample(self, logits: Logits) -> None:
        """Adds what the request would draw from this row, with its grammar and random numbers.

        So a model whose row is close to the real one draws the same token.
        """
        try:
            if (ahead := self._catch_up()) is None:
                self.room = 0
                return
            row = without_companions(fitted(logits.values, ahead.vocabulary_size))
            row, sampling = ahead.for_draw(row)
            self.add(*sampler.draw_with_chance(row.values, sampling, ahead.draw_key))
        except GatewayError:  # If the reply does come this way, it will meet the error itself.
            self.room = 0

    def _catch_up(self) -> CoreBranch | None:
        """None if the draft has a token that the request forbids, or that would end it."""
        ahead = self._ahead = self._ahead or self._branch.fork()
        for token in self.ids[len(ahead.ids) :].tolist():
            if ahead.has_processors:
                blank = without_companions(np.zeros(ahead.vocabulary_size, np.float32))
                if ahead.process(blank).values[token] == -np.inf:
                    return None
            ahead.append(token, None)
            if ahead.finish_reason:
                return None
        return ahead


class CoreDraft(Draft):
    """With what only the engine may do to it. Every draft is one."""

    unfed: tuple[int, int, CacheKeys]
    """The runner's sequence, its length, and the tokens that come between that and the draft."""

    @property
    def tokens(self) -> list[int]:
        return self._tokens

    @property
    def chances(self) -> list[float]:
        return self._chances

    def begin(self, forced: Sequence[int], room: int) -> None:
        self._forced, self._tokens, self._chances, self._ahead = forced, [], [], None
        self.room = room

    def abandon(self) -> None:
        self._is_abandoned, self._ahead = True, None


class BatchDrafter(ABC):
    """Drafts for all the requests that `gateway_drafter` gave it to, on the engine's thread."""

    @abstractmethod
    def extend(self, drafts: Sequence[Draft]) -> None:
        """Add a token to each draft, or several if they cost nothing, or none to end it.

        The engine calls it again within a step, for as long as more tokens seem to pay.
        """

    def finish(self, draft: Draft) -> None:  # noqa: B027
        """Its request is complete, and its `ids` end with the whole reply."""
