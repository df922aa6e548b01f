"""The beams that have ended, and how much of the reply they and the live ones have settled."""

from bisect import insort
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from gateway import Branch, Delta, RequestError


@dataclass(frozen=True)
class Result:
    score: float
    branch: Branch
    text: tuple[str, ...]


class Results:
    """Keeps the best `width`, and reports the best `count`. If `distinct`, a text counts once."""

    def __init__(
        self, width: int, count: int, emit: Callable[[Delta], None], *, distinct: bool
    ) -> None:
        self._width = width
        self._emit = emit
        self._distinct = distinct
        self._best: list[Result] = []
        self._settled = 0  # Every choice begins with this many common deltas.
        self._sent = [0] * count
        self.dead_end: RequestError | None = None
        """Why the last beam that had no token to go on with had none."""

    @property
    def full(self) -> bool:
        return len(self._best) == self._width

    @property
    def worst_score(self) -> float:
        return self._best[-1].score

    def add(self, score: float, branch: Branch) -> None:
        [whole] = Delta.join(branch.deltas)
        text = (whole.text, *whole.parts.values())
        insort(self._best, Result(score, branch, text), key=lambda result: -result.score)
        if self._distinct and (worse := [each for each in self._best if each.text == text][1:]):
            self._best.remove(*worse)
        del self._best[self._width :]

    def stream(self, live: Sequence[Branch]) -> None:
        """Send the beginning that every choice will have, however the search goes on."""
        ended = [result.branch for result in self._best[: len(self._sent)]]
        # Forks share the deltas that they inherit.
        for column in zip(
            *(each.deltas[self._settled :] for each in (*live, *ended)), strict=False
        ):
            if any(delta is not column[0] for delta in column):
                break
            self._settled += 1
        # A choice cannot be taken back, and beams that count once may make fewer than `count`.
        certain = max(len(ended), 1) if self._distinct else len(ended) + len(live)
        for index in range(min(certain, len(self._sent))):
            self._send(index, live[0].deltas[self._sent[index] : self._settled])

    def finish(self) -> None:
        if not self._best or any(self._sent[len(self._best) :]):
            if self.dead_end and self.dead_end.param:
                raise self.dead_end
            raise RequestError(
                "use_beam_search: the logits processors left the beams no token to go on with.",
                param="use_beam_search",
            )
        for index, result in enumerate(self._best[: len(self._sent)]):
            *rest, last = result.branch.deltas[self._sent[index] :]
            self._send(index, [*rest, replace(last, extra={"beam_score": result.score})])

    def _send(self, index: int, deltas: Sequence[Delta]) -> None:
        self._sent[index] += len(deltas)
        for delta in deltas:
            self._emit(replace(delta, index=index))
