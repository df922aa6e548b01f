"""The contract between a search and whatever runs the model for it."""

from collections.abc import Awaitable, Callable, Generator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

from gateway.decoding.arrays import Ids
from gateway.decoding.branch import Branch
from gateway.decoding.drafts import BatchDrafter
from gateway.decoding.draws import Draw, Sample
from gateway.decoding.logits import Logits
from gateway.decoding.processors import LogitsProcessor
from gateway.events import Delta


@dataclass(slots=True)
class DrawRequest:
    """Yielded in place of branches, it has these draws made along with the rest of the batch."""

    draws: Sequence[Draw]
    samples: Sequence[Sample | None] = ()
    """Filled in before the search resumes."""


Steps: TypeAlias = Generator[Sequence[Branch] | DrawRequest | Awaitable[Any], Any, None]
Drafter: TypeAlias = Callable[[Ids, int], Sequence[int]]
"""Given the tokens so far, drafts up to so many more. It runs on the engine's thread."""


class Search(Protocol):
    """Decides which tokens make up the choices. It runs on the engine's thread.

    It may have an `equivalent`, as a logits processor may. If it samples through `Choice`s, it
    sets `draws`, and filters of a random draw then apply.
    """

    @property
    def width(self) -> int:
        """The most branches that `run` will yield at once. The engine reserves as many sequences.

        It may fall as the search goes on, which frees them.
        """

    def run(self, root: Branch, logits: Logits, emit: Callable[[Delta], None]) -> Steps:
        """Grow the choices from `root`, the bare prompt, which `logits` follow.

        Yield branches to receive the logits that follow each. Pass the branches' deltas to
        `emit`, with `index` set, for up to `n` choices. Each must end with a finish reason.
        Yield an awaitable to receive its result. Only this request waits for it.
        """


@dataclass(frozen=True)
class Decoding:
    """What the plugins supplied for one generation."""

    processors: Sequence[LogitsProcessor] = ()
    search: Search | None = None
    param: str | None = None
    """The field that asked for the first processor, or else the search. A refusal names it."""
    drafter: BatchDrafter | None = None
    """It changes nothing but speed, so a generator may pass it over."""
