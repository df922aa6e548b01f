"""Turns an exception from a plugin or a backend into one request's error, naming its owner."""

import logging
import operator
from asyncio import CancelledError
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from traceback import walk_stack
from types import FrameType
from typing import Any, Self, cast

import numpy as np

from gateway.decoding import bitmasks
from gateway.decoding.arrays import Bitmask, Floats, Ids
from gateway.decoding.branch import Branch, CoreBranch
from gateway.decoding.drafts import BatchDrafter, Draft
from gateway.decoding.logits import Logits
from gateway.decoding.processors import (
    Annotator,
    Finisher,
    LogitsProcessor,
    MaskProcessor,
    Reopener,
    Reviewer,
    Verdict,
)
from gateway.decoding.search import Drafter, Search, Steps
from gateway.decoding.stages import STAGES
from gateway.errors import GatewayError
from gateway.events import Delta, Event, Token, Transform
from gateway.utils.concurrency import outcome_of

logger = logging.getLogger("gateway")

# How many tokens a drafter that is a function is asked for, and the chance that each is given.
MOST_ASKED, FUNCTIONS_CHANCE = 15, 0.7


def to_gateway_error(cause: BaseException, owner: str) -> GatewayError:
    if isinstance(cause, GatewayError):
        return cause
    logger.error("%s failed", owner, exc_info=cause)
    # The exception's own text may hold paths or secrets, so only the log gets it.
    return GatewayError(f"{owner} failed with {type(cause).__name__}. See the server's log.")


class attribute_errors:  # noqa: N801
    """A class, since it is entered for each token and a generator would cost ten times as much."""

    __slots__ = ("_owner",)

    def __init__(self, owner: str) -> None:
        self._owner = owner

    def __enter__(self) -> None:
        pass

    def __exit__(self, _kind: object, cause: BaseException | None, _traceback: object) -> None:
        # It takes every `BaseException` but these, since a Rust library's panic is one.
        passing = (GatewayError, GeneratorExit, CancelledError, KeyboardInterrupt)
        if cause is not None and not isinstance(cause, passing):
            raise to_gateway_error(cause, self._owner) from None


def owner_of(frame: FrameType) -> str | None:
    """The label of the plugin whose processor, search or drafter a thread is inside."""
    for caller, _ in walk_stack(frame):
        is_wrapper = caller.f_globals is globals()
        if is_wrapper and (owner := getattr(caller.f_locals.get("self"), "_owner", None)):
            return str(owner)
    return None


async def attributed_events(
    owner: str, events: AsyncIterator[Event], transform: Transform | None = None
) -> AsyncGenerator[Event, None]:
    with attribute_errors(owner):
        if transform is None:
            async for event in events:
                yield event
            return
        async with aclosing(transform(events)) as transformed:
            async for event in transformed:
                yield event


class AttributedProcessor(LogitsProcessor):
    def __init__(self, owner: str, processor: LogitsProcessor) -> None:
        self._owner = owner
        self._processor = processor
        with attribute_errors(owner):
            self.constrains = processor.constrains
            self.equivalent = processor.equivalent
            self.runs_at = processor.runs_at
            self.request_field = processor.request_field
            self.masks_instead = processor.masks_instead
            self.companion = processor.companion
            if self.runs_at not in STAGES:
                raise ValueError(f"`runs_at` must be one of {STAGES}.")

    def __str__(self) -> str:
        return self._owner

    def apply(self, logits: Floats, branch: Branch) -> None:
        with attribute_errors(self._owner):
            result: object = self._processor.apply(logits, branch)  # type: ignore[func-returns-value]
            if result is not None and result is not logits:
                raise TypeError("`apply` must change the logits in place, and not return others.")

    def combine(self, logits: Floats, companion: Floats, branch: Branch) -> None:
        with attribute_errors(self._owner):
            self._processor.combine(logits, companion, branch)

    def reopen_prompt(self, ids: Ids) -> int:
        with attribute_errors(self._owner):
            own = self._processor
            count = operator.index(own.reopen_prompt(ids)) if isinstance(own, Reopener) else 0
            return min(max(count, 0), len(ids) - 1)

    def annotate(self, token: int) -> Mapping[str, Any] | None:
        # `isinstance` on a protocol would take 20 times as long, for every token.
        if not hasattr(self._processor, "annotate"):
            return None
        with attribute_errors(self._owner):
            return dict(cast("Annotator", self._processor).annotate(token) or {})

    def finish_reason(self, token: int) -> str | None:
        if not hasattr(self._processor, "finish_reason"):
            return None
        with attribute_errors(self._owner):
            return cast("Finisher", self._processor).finish_reason(token)

    def advance(self, token: int) -> None:
        with attribute_errors(self._owner):
            self._processor.advance(token)

    def forced(self) -> Sequence[int]:
        with attribute_errors(self._owner):
            return list(map(operator.index, self._processor.forced()))

    def allows(self, tokens: Sequence[int]) -> bool:
        with attribute_errors(self._owner):
            return self._processor.allows(tokens)

    def fork(self) -> Self:
        with attribute_errors(self._owner):
            return type(self)(self._owner, self._processor.fork())


class AttributedMask(AttributedProcessor, MaskProcessor):
    _processor: MaskProcessor

    def bitmask(self, branch: Branch) -> Bitmask | None:
        """Checked, since a bad one could fail a batch. Copied, since a buffer may be reused."""
        with attribute_errors(self._owner):
            if (bitmask := self._processor.bitmask(branch)) is None:
                return None
            assert isinstance(branch, CoreBranch)
            size = bitmasks.size_for(branch.vocabulary_size)
            if bitmask.dtype != np.uint8 or bitmask.ndim != 1 or len(bitmask) < size:
                raise TypeError(f"`bitmask` must return an array of at least {size} uint8.")
            return bitmask[:size].copy()


class AttributedReviewer(AttributedProcessor):
    def review_tokens(self, tokens: Sequence[Token]) -> Verdict | Awaitable[Verdict]:
        with attribute_errors(self._owner):
            verdict = cast("Reviewer", self._processor).review_tokens(tokens)
            if isinstance(verdict, Awaitable):
                return self._awaiting(verdict, len(tokens))
            return _checked(verdict, len(tokens))

    async def _awaiting(self, verdict: Awaitable[Verdict], most: int) -> Verdict:
        answer, error = await outcome_of(verdict)
        with attribute_errors(self._owner):
            if error:
                raise error
            return _checked(cast("Verdict", answer), most)


def _checked(verdict: Verdict, most: int) -> Verdict:
    count, is_rejected = verdict
    if not bool(is_rejected) <= operator.index(count) <= most:
        raise ValueError(f"It cannot take back {count} of {most} tokens.")
    return count, bool(is_rejected)


class AttributedReviewingMask(AttributedReviewer, AttributedMask):
    pass


def attributed_processor(owner: str, processor: LogitsProcessor) -> AttributedProcessor:
    is_mask = isinstance(processor, MaskProcessor)
    if isinstance(processor, Reviewer):
        return (AttributedReviewingMask if is_mask else AttributedReviewer)(owner, processor)
    return (AttributedMask if is_mask else AttributedProcessor)(owner, processor)


class AttributedSearch:
    def __init__(self, owner: str, search: Search) -> None:
        self._owner = owner
        self._search = search
        self.equivalent = getattr(search, "equivalent", None)
        self.draws = bool(getattr(search, "draws", False))

    def __str__(self) -> str:
        return self._owner

    @property
    def width(self) -> int:
        with attribute_errors(self._owner):
            return int(self._search.width)

    def run(self, root: Branch, logits: Logits, emit: Callable[[Delta], None]) -> Steps:
        with attribute_errors(self._owner):
            yield from self._search.run(root, logits, emit)


@dataclass(frozen=True, eq=False)
class AttributedDrafter(BatchDrafter):
    """A `Drafter`, which says nothing of its chances, as a `BatchDrafter`."""

    _owner: str
    _drafter: Drafter

    def extend(self, drafts: Sequence[Draft]) -> None:
        with attribute_errors(self._owner):
            for draft in drafts:
                most = min(draft.room, MOST_ASKED)
                for token in self._drafter(draft.ids, most)[:most]:
                    draft.add(operator.index(token), FUNCTIONS_CHANCE)
                draft.room = 0


@dataclass(frozen=True)
class AttributedBatchDrafter(BatchDrafter):
    """Equal for equal drafters, so that their requests are batched."""

    _owner: str
    _drafter: BatchDrafter

    def extend(self, drafts: Sequence[Draft]) -> None:
        with attribute_errors(self._owner):
            self._drafter.extend(drafts)

    def finish(self, draft: Draft) -> None:
        with attribute_errors(self._owner):
            self._drafter.finish(draft)
