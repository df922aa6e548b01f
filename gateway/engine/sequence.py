"""Keeps one job's sequences in step with the branches that its search asks about."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from gateway.backend import Feed
from gateway.decoding.branch import Branch
from gateway.decoding.logits import Logits
from gateway.engine.prefix_cache import PrefixCache, Slot
from gateway.engine.prompt import Keys, Reading, Scores, common_prefix


@dataclass(eq=False)
class Lane:
    """Tokens that one sequence must reach. Each, from `next_row` on, gives a row to `receive`."""

    branch: Branch
    prompt: Reading
    tokens: Keys
    next_row: int
    rows: list[Logits]
    slot: Slot | None = None
    scores: Scores | None = None
    """If the prompt is being scored. It then has the only lane."""

    def __post_init__(self) -> None:
        self.receive: Callable[[Logits], None] = self.rows.append

    @property
    def done(self) -> bool:
        return self.next_row == len(self.tokens)


@dataclass(frozen=True)
class Trail:
    """What a lane leaves with its branch, for the branch and its forks to go on from."""

    slot: Slot | None
    tokens: Keys
    rows: list[Logits]
    """Those that follow each of the last tokens, which were fed ahead of the branch."""

    def rows_after(self, tokens: Keys) -> list[Logits]:
        """The row that follows `tokens` and the later ones, if they went the way that was fed."""
        count = len(self.tokens) - len(tokens) + 1
        known = 0 < count <= len(self.rows) and common_prefix(tokens, self.tokens) == len(tokens)
        return self.rows[-count:] if known else []


@dataclass(frozen=True)
class Chunk:
    """A lane's part in one batch: feed it up to `end`."""

    lane: Lane
    slot: Slot
    end: int

    def feed(self) -> Feed:
        start = len(self.slot)
        rows = max(self.end - self.lane.next_row, 0)
        if (embeddings := self.lane.prompt.rows_between(start, self.end)) is not None:
            return Feed(self.slot.id, start, [0] * len(embeddings), rows, embeddings)
        return Feed(self.slot.id, start, self.lane.tokens[start : self.end].tolist(), rows)


class Lanes:
    """The lanes of a job's current step.

    Most lanes carry on in the slot that their branch, or its parent, had in the last step. The
    others are strays: a new prompt, a branch that sat out, or all of them after a preemption.
    The first stray reads their common stem, and then the rest fork from it.
    """

    def __init__(self, cache: PrefixCache, scope: str, *, can_trim: bool) -> None:
        self._scope = scope
        self._cache = cache
        self._can_trim = can_trim
        self._lanes: Sequence[Lane] = ()
        self._strays: list[Lane] = []
        self._stem = 0

    @property
    def done(self) -> bool:
        return all(lane.done for lane in self._lanes)

    @property
    def length(self) -> int:
        """Of the longest sequence."""
        return max(len(lane.tokens) for lane in self._lanes)

    @property
    def pending(self) -> int:
        """How many tokens are still to be fed."""
        followers = sum(len(lane.tokens) - self._stem for lane in self._strays[1:])
        return followers + sum(len(lane.tokens) - len(slot) for lane, slot in self._active())

    def begin(self, lanes: Sequence[Lane]) -> None:
        """Move on to the next step, and hand the last one's slots to their heirs."""
        held: dict[Slot, list[Lane]] = {lane.slot: [] for lane in self._lanes if lane.slot}
        for lane in lanes:
            if isinstance(trail := lane.branch._engine_hint, Trail) and trail.slot in held:
                held[trail.slot].append(lane)
        for lane in self._lanes:
            if lane.slot and not held[lane.slot]:
                finished = lane.branch.finish_reason is not None
                (self._cache.retire if finished else self._cache.release)(lane.slot)
        for slot, heirs in held.items():
            for rank, lane in enumerate(heirs):
                lane.slot = self._cache.fork(slot) if rank else slot
        self._lanes = lanes
        for lane in lanes:
            self._roll_back(lane)
        self._gather_strays()

    def place(self) -> None:
        """Give the strays the best start that the cache has now, others' progress included."""
        if not (scores := self._lanes[0].scores):
            return self._place_strays()
        [lane] = self._lanes
        self._cache.recall(scores, self._scope)
        if len(scores.tokens) - 1 > lane.next_row:
            lane.next_row = self._stem = len(scores.tokens) - 1
            self._strays = [lane]
        self._place_strays()
        if lane.slot:
            lane.slot.scores = scores

    def _place_strays(self) -> None:
        if not self._strays:
            return
        leader, *followers = self._strays
        leader.slot = self._cache.acquire(leader.tokens[: self._stem], self._scope, leader.slot)
        if len(leader.slot) >= self._stem:
            for lane in followers:
                lane.slot = self._cache.fork(leader.slot)
            self._strays = []

    def plan(self, tokens: int, rows: int) -> Iterator[Chunk]:
        """As much of the pending work as fits in `tokens` tokens and `rows` rows of logits."""
        for lane, slot in self._active():
            waited_for = len(self._strays) > 1 and lane is self._strays[0]
            goal = self._stem if waited_for else len(lane.tokens)
            pauses = (pause for pause in lane.prompt.pauses if pause > len(slot))
            end = min(goal, len(slot) + tokens, lane.next_row + rows, *pauses)
            if end > len(slot):
                tokens -= end - len(slot)
                rows -= max(end - lane.next_row, 0)
                yield Chunk(lane, slot, end)

    def finish_step(self) -> None:
        """Tell each branch where it lives, so that its forks know too."""
        for lane in self._lanes:
            lane.branch._engine_hint = Trail(lane.slot, lane.tokens, lane.rows[1:])

    def vacate(self, *, keep: bool) -> None:
        """Give up every slot, for the cache to `keep` or not. The step can still be resumed."""
        for lane in self._lanes:
            if lane.slot:
                (self._cache.retire if keep else self._cache.release)(lane.slot)
                lane.slot = None
        self._gather_strays()

    def _active(self) -> Iterator[tuple[Lane, Slot]]:
        return ((lane, lane.slot) for lane in self._lanes if lane.slot and not lane.done)

    def _roll_back(self, lane: Lane) -> None:
        """Drop what an inherited slot holds beyond its new branch, such as a wrong guess."""
        if not lane.slot:
            return
        length = common_prefix(lane.slot.tokens, lane.tokens[: lane.next_row])
        if self._can_trim:
            self._cache.trim(lane.slot, length)
        elif length < len(lane.slot):
            self._cache.release(lane.slot)
            lane.slot = None

    def _gather_strays(self) -> None:
        self._strays = [lane for lane in self._lanes if not lane.slot and not lane.done]
        self._stem = min(
            (
                common_prefix(self._strays[0].tokens, lane.tokens[: lane.next_row])
                for lane in self._strays
            ),
            default=0,
        )
