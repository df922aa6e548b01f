"""A second sequence that follows a branch's output, and whose row a processor is given."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from gateway.decoding.arrays import CacheKeys, Floats, Ids
from gateway.decoding.logits import Logits
from gateway.generation import Chat


class AuxiliaryModel(Protocol):
    """A second model, which runs between the passes of the first."""

    context_length: int
    can_roll_back: bool

    def rows(self, wanted: Sequence[tuple[CacheKeys, str, int]]) -> list[list[Logits]]:
        """For each list of tokens, in its cache scope, the rows after so many of its last."""

    def rows_in_one_pass(self, wanted: Sequence[tuple[CacheKeys, str]]) -> dict[int, Logits]:
        """The last rows that one pass reaches. A long prefill goes on in the next call."""


@dataclass(frozen=True)
class Companion:
    prompt: Chat | str | tuple[int, ...] | slice
    """A slice is of the request's own prompt."""
    model: AuxiliaryModel | None = None
    """None for the request's own model."""


class LogitsWithCompanions(Logits):
    """A branch's row, with those of its companions by their processors' places."""

    def __init__(self, row: Logits, companions: Mapping[int, Floats | None]) -> None:
        super().__init__(row.values)
        self.companions = companions

    def normalized(self) -> Logits:
        return LogitsWithCompanions(super().normalized(), self.companions)

    def shifted(self, tokens: Ids, amounts: Floats) -> Logits:
        return LogitsWithCompanions(super().shifted(tokens, amounts), self.companions)

    def damped(self, tokens: Ids, factor: float) -> Logits:
        return LogitsWithCompanions(super().damped(tokens, factor), self.companions)


def without_companions(values: Floats) -> Logits:
    """For a draft, which is only a guess: processors that need a companion pass it over."""
    return LogitsWithCompanions(Logits(values), defaultdict(lambda: None))
