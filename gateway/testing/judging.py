"""How a check passes, fails or stands aside."""

from collections.abc import Sequence

TEXT = (
    "The ferry left the harbour at six, when the lamps were still on. Its captain, who had kept "
    "bees before she kept boats, counted 41 passengers and 3 dogs. Nobody spoke until the island "
    "came into view. Then a boy asked why the sea is salty, and his father said that rivers carry "
    "salt down from the hills. The captain thought of her bees, and of the lamps in the harbour. "
)


class BreachError(Exception):
    """The backend breaks the contract."""


class NotApplicableError(Exception):
    """The backend does not claim what the check is about."""


def require(condition: object, breach: str) -> None:
    if not condition:
        raise BreachError(breach)


class Judge:
    """Compares logprobs, and remembers the largest difference that it saw."""

    def __init__(self, tolerance: float) -> None:
        self.tolerance = tolerance
        self.largest: float | None = None

    def same(self, found: Sequence[float], expected: Sequence[float], what: str) -> None:
        require(len(found) == len(expected), f"{what}: {len(found)} logprobs, not {len(expected)}")
        for mine, theirs in zip(found, expected, strict=True):
            gap = abs(mine - theirs)
            require(gap <= self.tolerance, f"{what}: a logprob is {mine:.4f}, not {theirs:.4f}")
            self.largest = max(gap, self.largest or 0)
