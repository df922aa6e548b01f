"""A branch as the engine feeds it: its tokens, and how far the model has come with them."""

import sys
from collections import abc
from dataclasses import dataclass

import numpy as np

from gateway.decoding.branch import CoreBranch
from gateway.decoding.logits import Logits
from gateway.decoding.token_list import TokenList
from gateway.engine.kv_cache.slots import Slot
from gateway.engine.prompt.encoded import EncodedPrompt


@dataclass(slots=True, eq=False)
class Sequence:
    """One branch in one step of its search."""

    branch: CoreBranch | None
    """None on an auxiliary model, which is only asked for rows."""
    prompt: EncodedPrompt
    """The request's, or a companion's."""
    tokens: TokenList[np.int64]
    """The branch's, and then any forced or drafted tokens that are fed ahead of it."""
    length: int
    next_row: int
    """Each token from this position on still has to give a row of logits."""
    rows: list[Logits]
    """The first follows the branch, and the others follow the tokens that were fed ahead."""
    slot: Slot | None = None
    """Its length is the number of these tokens that are in the KV cache."""
    reusable: int = 0
    """How many tokens of an inherited slot are still right."""
    is_fresh: bool = False
    """True until its first pass is planned, when it may get a draft."""
    common_prefix: int = 0
    """While it is unallocated: what it shares with the others of its prompt that are."""
    companions: tuple["Sequence", ...] = ()
    ahead: int = 0
    """How many of its tokens are forced or drafted."""
    certain: int = sys.maxsize
    """The length beyond which its tokens may be taken back."""

    @property
    def done(self) -> bool:
        return self.next_row == self.length

    def feed_ahead(self, tokens: abc.Sequence[int], *, is_draft: bool = False) -> None:
        for each in (self, *self.companions):
            if is_draft:
                each.certain = each.length - each.ahead
            each.tokens = each.tokens.extended(tokens)
            each.length += len(tokens)
            each.ahead += len(tokens)

    def inherit(self, parent: "Sequence") -> None:
        """Claims the slot that its branch had in the last step. Siblings claim the same one."""
        self.slot = parent.slot
        self.reusable = min(parent.tokens.common_prefix(self.tokens), self.next_row)

    def rows_after(self, tokens: TokenList[np.int64]) -> list[Logits]:
        """The rows from the end of `tokens` on, if they went the way that was fed ahead."""
        if len(self.rows) < 2:
            return []
        length = len(tokens.array)
        count = self.length - length + 1
        known = 0 < count < len(self.rows) and self.tokens.common_prefix(tokens) == length
        return self.rows[-count:] if known else []
