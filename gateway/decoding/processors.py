"""What plugins derive from to steer a branch."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, Protocol, Self, TypeAlias, runtime_checkable

import numpy as np

from gateway.decoding.arrays import Bitmask, Floats, Ids
from gateway.decoding.companions import Companion
from gateway.events import Token

if TYPE_CHECKING:
    from gateway.decoding.branch import Branch

Stage: TypeAlias = Literal["before_penalties", "with_masks", "after_masks", "after_filters"]
Verdict: TypeAlias = tuple[int, bool]


class LogitsProcessor:
    """Steers one branch. Its methods run on the engine's thread, so they must be quick."""

    constrains = False
    """True for a grammar. A search should then count the ways to spell one text as one."""
    equivalent: Mapping[str, Any] | None = None
    """What it does, as data. An engine that has exactly that feature may use its own instead."""
    runs_at: Stage = "with_masks"
    """Its stage. Only at the last has the row met the temperature, top-k, top-p and min-p."""
    request_field: str | None = None
    """The field that asked for it. Errors name it."""
    masks_instead = False
    """For one with `review_tokens`: whether it masks tokens where they cannot be taken back."""
    companion: Companion | None = None
    """With one, it gets `combine` in place of `apply`."""

    def apply(self, logits: Floats, branch: "Branch") -> None:
        """Change the next token's logits in place. `-inf` forbids a token."""

    def combine(self, logits: Floats, companion: Floats, branch: "Branch") -> None:
        """As `apply`, given the logits that follow its companion. Do not change those."""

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


@runtime_checkable
class Reviewer(Protocol):
    """A processor that has this method may take tokens back. See `Branch.can_rewind`."""

    def review_tokens(self, tokens: Sequence[Token]) -> Verdict | Awaitable[Verdict]:
        """How many of the last of these to hold back from the client, and whether to reject them.

        They are the output and a new token. If they are rejected, the branch goes back as far as
        it has held them, and may not choose the same token there.

        An awaitable runs on the request's event loop, and only that request waits for it.
        """


@runtime_checkable
class Reopener(Protocol):
    """A processor that has this method may have the prompt's end written again."""

    def reopen_prompt(self, ids: Ids) -> int:
        """How many of the prompt's last tokens to take off. See `Branch.reopened`."""


@runtime_checkable
class Annotator(Protocol):
    """A processor that has this method may send data along with a token, to its transform."""

    def annotate(self, token: int) -> Mapping[str, Any] | None:
        """For the `notes` of the token that is about to be appended."""


@runtime_checkable
class Finisher(Protocol):
    """A processor that has this method may end a branch."""

    def finish_reason(self, token: int) -> str | None:
        """If the token that is about to be appended should be the last, why."""
