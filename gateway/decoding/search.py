"""The contract between a search and whatever runs the model for it."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeAlias

from gateway.decoding.branch import Branch, LogitsProcessor
from gateway.decoding.logits import Logits
from gateway.events import Delta


@dataclass(frozen=True, slots=True)
class Step:
    """Asks for the logits that follow a branch, and those that follow each token of `ahead`."""

    branch: Branch
    ahead: Sequence[int] = ()
    """A guess at the next tokens. Append as many of them as turn out right."""


Steps: TypeAlias = Generator[Sequence[Step], list[list[Logits]], None]


class Search(Protocol):
    """Decides which tokens make up the choices. It runs on the engine's thread."""

    @property
    def width(self) -> int:
        """The most steps that `run` will yield at once. The engine reserves that many sequences.

        It may fall as the search goes on, which frees them.
        """

    def run(self, root: Branch, logits: Logits, emit: Callable[[Delta], None]) -> Steps:
        """Grow the choices from `root`, the bare prompt, which `logits` follow.

        Yield steps to receive their rows, a list for each step. Pass the branches' deltas to
        `emit`, with `index` set, for up to `n` choices. Each must end with a finish reason.
        """


@dataclass(frozen=True)
class Decoding:
    """What the plugins supplied for one generation."""

    processors: Sequence[LogitsProcessor] = ()
    search: Search | None = None
