"""Turns an exception from a plugin or a backend into one request's error, naming the culprit."""

import logging
import operator
from asyncio import CancelledError
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator, Sequence
from contextlib import aclosing, contextmanager
from typing import Self

from gateway.decoding.branch import Branch, LogitsProcessor
from gateway.decoding.logits import Logits
from gateway.decoding.sampler import Floats, Ids
from gateway.decoding.search import Drafter, Search, Steps
from gateway.errors import GatewayError
from gateway.events import Delta, Event, Transform
from gateway.text.tokenizer import Tokenizer

logger = logging.getLogger("gateway")


def to_gateway_error(cause: BaseException, culprit: str) -> GatewayError:
    if isinstance(cause, GatewayError):
        return cause
    logger.error("%s failed", culprit, exc_info=cause)
    # The exception's own text may hold paths or secrets, so only the log gets it.
    return GatewayError(f"{culprit} failed with {type(cause).__name__}. See the server's log.")


@contextmanager
def blame(culprit: str) -> Iterator[None]:
    try:
        yield
    except (GeneratorExit, CancelledError, KeyboardInterrupt):
        raise
    except BaseException as cause:  # A Rust library's panic is not an Exception.
        raise to_gateway_error(cause, culprit) from None


async def blamed_events(
    culprit: str, events: AsyncIterator[Event], transform: Transform | None = None
) -> AsyncGenerator[Event, None]:
    with blame(culprit):
        if transform is None:
            async for event in events:
                yield event
            return
        async with aclosing(transform(events)) as transformed:
            async for event in transformed:
                yield event


class BlamedProcessor(LogitsProcessor):
    def __init__(self, culprit: str, processor: LogitsProcessor) -> None:
        self._culprit = culprit
        self._processor = processor
        with blame(culprit):
            self.constrains = processor.constrains
            self.equivalent = processor.equivalent

    def __str__(self) -> str:
        return self._culprit

    def apply(self, logits: Floats, branch: Branch) -> None:
        with blame(self._culprit):
            result: object = self._processor.apply(logits, branch)  # type: ignore[func-returns-value]
            if result is not None and result is not logits:
                raise TypeError("`apply` must change the logits in place, and not return others.")

    def advance(self, token: int) -> None:
        with blame(self._culprit):
            self._processor.advance(token)

    def forced(self) -> Sequence[int]:
        with blame(self._culprit):
            return list(map(operator.index, self._processor.forced()))

    def allows(self, tokens: Sequence[int]) -> bool:
        with blame(self._culprit):
            return self._processor.allows(tokens)

    def fork(self) -> Self:
        with blame(self._culprit):
            return type(self)(self._culprit, self._processor.fork())


class BlamedSearch:
    def __init__(self, culprit: str, search: Search) -> None:
        self._culprit = culprit
        self._search = search
        self.equivalent = getattr(search, "equivalent", None)

    def __str__(self) -> str:
        return self._culprit

    @property
    def width(self) -> int:
        with blame(self._culprit):
            return int(self._search.width)

    def run(self, root: Branch, logits: Logits, emit: Callable[[Delta], None]) -> Steps:
        with blame(self._culprit):
            yield from self._search.run(root, logits, emit)


class BlamedDrafter:
    def __init__(self, culprit: str, drafter: Drafter, tokenizer: Tokenizer) -> None:
        self._culprit = culprit
        self._drafter = drafter
        self._tokenizer = tokenizer

    def __call__(self, ids: Ids, most: int) -> Sequence[int]:
        with blame(self._culprit):
            tokens = list(map(operator.index, self._drafter(ids, most)[:most]))
            if problem := self._tokenizer.unknown_id(tokens):
                raise ValueError(problem)
        return tokens
