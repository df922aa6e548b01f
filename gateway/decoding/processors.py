"""What plugins derive from to steer a branch."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from gateway.decoding.arrays import Bitmask, Floats

if TYPE_CHECKING:
    from gateway.decoding.branch import Branch


class LogitsProcessor:
    """Steers one branch. Its methods run on the engine's thread, so they must be quick."""

    constrains = False
    """True for a grammar. A search should then count the ways to spell one text as one."""
    equivalent: Mapping[str, Any] | None = None
    """What it does, as data. An engine that has exactly that feature may use its own instead."""

    def apply(self, logits: Floats, branch: "Branch") -> None:
        """Change the next token's logits in place. `-inf` forbids a token."""

    def advance(self, token: int) -> None:
        """Note the token that was appended."""

    def forced(self) -> Sequence[int]:
        """The tokens that `apply` will insist on next, so that one pass can feed them all."""
        return ()

    def allows(self, tokens: Sequence[int]) -> bool:
        """Whether these could come next. Needed of what `gateway_compile` returns."""
        raise NotImplementedError

    def fork(self) -> Self:
        """An independent copy. Override this where a deep copy is slow or wrong."""
        return copy.deepcopy(self)


class MaskProcessor(LogitsProcessor, ABC):
    """A processor that only forbids tokens. Its rows are sampled with the batch, where they lie."""

    @abstractmethod
    def bitmask(self, branch: "Branch") -> Bitmask | None:
        """The tokens that may come next, or None for all. It may be asked twice for one token."""

    def apply(self, logits: Floats, branch: "Branch") -> None:
        if (bitmask := self.bitmask(branch)) is not None:
            forbidden = np.unpackbits(~bitmask, count=len(logits), bitorder="little")
            np.putmask(logits, forbidden.view(bool), -np.inf)
