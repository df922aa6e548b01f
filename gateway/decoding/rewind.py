"""Takes back the tokens that a processor rejects, and says which output is safe to send."""

from collections.abc import Generator, Sequence
from typing import Any, TypeAlias, TypeVar

from gateway.decoding.branch import BranchState, CoreBranch
from gateway.decoding.processors import LogitsProcessor
from gateway.errors import RequestError
from gateway.events import Token

T = TypeVar("T")
Reviewing: TypeAlias = Generator[None, None, T]
"""It pauses for as long as its branch has something `awaited`."""

# A choice may lose this many tokens, and this many more for each that it has.
MOST_LOST, MOST_LOST_FOR_A_TOKEN = 256, 4


class Rewinder:
    """One choice's output. For each token that is held, it has the branch's state before it."""

    def __init__(self) -> None:
        self._tokens: list[Token] = []
        self._held: list[tuple[BranchState, float]] = []
        self._lost = self._sent = 0

    def review(
        self, branch: CoreBranch, token: Token, cumulative_logprob: float
    ) -> Reviewing[float | None]:
        """Before `token` is appended. If the branch has gone back, returns its logprob there."""
        self._tokens.append(token)
        count, rejecter = yield from _verdict(branch, self._tokens)
        # Going back can revive a match whose start has been sent. That start stays.
        if not (count := min(count, len(self._held) + 1)):
            self._held.clear()
            return None
        self._held.append((branch.save(), cumulative_logprob))
        if not rejecter:
            del self._held[:-count]
            return None
        return self._go_back(branch, count, rejecter)

    def review_ending(self, branch: CoreBranch) -> Reviewing[float | None]:
        """Once a limit or a stop string has ended it, as if the model had. Returns as `review`."""
        if not self._held or branch.ends_with(self._tokens[-1].id):
            return None
        count, rejecter = yield from _verdict(branch, [*self._tokens, branch.report_of_an_end()])
        count = min(count - 1, len(self._held))
        return self._go_back(branch, count, rejecter) if rejecter and count else None

    def _go_back(self, branch: CoreBranch, count: int, rejecter: LogitsProcessor) -> float:
        self._lost += count
        if self._lost > MOST_LOST + MOST_LOST_FOR_A_TOKEN * branch.output_length:
            name = rejecter.request_field
            message = f"{name or rejecter}: the model keeps writing what this forbids."
            raise RequestError(message, param=name)
        earlier, cumulative_logprob = self._held[-count]
        branch.go_back(earlier, self._tokens[-count].id, rejecter)
        del self._held[-count:], self._tokens[-count:]
        return cumulative_logprob

    def settled(self, branch: CoreBranch) -> slice:
        """The branch's deltas that have become safe since the last call."""
        safe = self._held[0][0] if self._held and not branch.finish_reason else branch
        start, self._sent = self._sent, len(safe.deltas)
        return slice(start, self._sent)


def _verdict(
    branch: CoreBranch, tokens: Sequence[Token]
) -> Reviewing[tuple[int, LogitsProcessor | None]]:
    """How many tokens to hold, or how many to take back and who wants that."""
    reviewers: list[Any] = branch.reviewers
    verdicts = [each.review_tokens(tokens) for each in reviewers]

    async def await_them() -> None:
        for at, verdict in enumerate(verdicts):
            if not isinstance(verdict, tuple):
                verdicts[at] = await verdict

    while not all(isinstance(verdict, tuple) for verdict in verdicts):
        # An ending may yet be taken back, so the search must not see it.
        finish_reason = branch.finish_reason
        branch.awaited, branch.finish_reason = await_them, None
        yield
        branch.awaited, branch.finish_reason = None, finish_reason
    pairs = zip(verdicts, reviewers, strict=True)
    (count, is_rejected), reviewer = max(pairs, key=lambda pair: pair[0][::-1])
    return count, reviewer if is_rejected else None
