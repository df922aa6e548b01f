"""Turns an exception from a plugin or a backend into one request's error, naming the owner."""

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


def to_gateway_error(cause: BaseException, owner: str) -> GatewayError:
    if isinstance(cause, GatewayError):
        return cause
    logger.error("%s failed", owner, exc_info=cause)
    # The exception's own text may hold paths or secrets, so only the log gets it.
    return GatewayError(f"{owner} failed with {type(cause).__name__}. See the server's log.")


@contextmanager
def attribute_errors(owner: str) -> Iterator[None]:
    try:
        yield
    except (GeneratorExit, CancelledError, KeyboardInterrupt):
        raise
    except BaseException as cause:  # A Rust library's panic is not an Exception.
        raise to_gateway_error(cause, owner) from None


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

    def __str__(self) -> str:
        return self._owner

    def apply(self, logits: Floats, branch: Branch) -> None:
        with attribute_errors(self._owner):
            result: object = self._processor.apply(logits, branch)  # type: ignore[func-returns-value]
            if result is not None and result is not logits:
                raise TypeError("`apply` must change the logits in place, and not return others.")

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


class AttributedSearch:
    def __init__(self, owner: str, search: Search) -> None:
        self._owner = owner
        self._search = search
        self.equivalent = getattr(search, "equivalent", None)

    def __str__(self) -> str:
        return self._owner

    @property
    def width(self) -> int:
        with attribute_errors(self._owner):
            return int(self._search.width)

    def run(self, root: Branch, logits: Logits, emit: Callable[[Delta], None]) -> Steps:
        with attribute_errors(self._owner):
            yield from self._search.run(root, logits, emit)


class AttributedDrafter:
    def __init__(self, owner: str, drafter: Drafter, tokenizer: Tokenizer) -> None:
        self._owner = owner
        self._drafter = drafter
        self._tokenizer = tokenizer

    def __call__(self, ids: Ids, most: int) -> Sequence[int]:
        with attribute_errors(self._owner):
            tokens = list(map(operator.index, self._drafter(ids, most)[:most]))
            if problem := self._tokenizer.unknown_id(tokens):
                raise ValueError(problem)
        return tokens
