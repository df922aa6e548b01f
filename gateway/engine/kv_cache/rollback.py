"""How a slot goes back to fewer tokens. No other file asks what kind of state a model has."""

import logging
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING

from gateway.backend import Feed, Runner
from gateway.decoding.arrays import CacheKeys
from gateway.engine.kv_cache.slots import Slot
from gateway.engine.prompt.fork_points import Encode, ForkPoints, end_of_history, length_of_opening
from gateway.generation import Chat
from gateway.prompt_cache.snapshot import SHORTEST_PREFIX, Checkpoint, thinned

if TYPE_CHECKING:
    from gateway.engine.kv_cache.prefix_cache import PrefixCache

logger = logging.getLogger("gateway")

MOST_CHECKPOINTS = 32
# A long prefill takes some even where no fork is expected: at intervals, and before its end, where
# a question about a long text would be.
INTERVAL, TAIL = 4096, 256
# Among tokens that may be taken back, checkpoints are at least this far apart.
DRAFT_GAP = 6
# A snapshot that can trim is found by prefixes of multiples of this.
BLOCK = 16


def choose_rollback(runner: Runner) -> "Rollback":
    needs_checkpoints = runner.capacity.can_save and not runner.capacity.trims_freely
    return CheckpointRollback(runner) if needs_checkpoints else Rollback(runner)


class Rollback:
    """Goes back by trimming, as far as the runner can."""

    def __init__(self, runner: Runner) -> None:
        self._runner, self._capacity = runner, runner.capacity
        self.allows_drafts = runner.capacity.can_roll_back
        self.reaches_every_prefix = runner.capacity.trims_freely

    def expected_forks(
        self, chat: Chat, keys: CacheKeys, scope: str, encode: Encode
    ) -> tuple[int, tuple[int, ...]]:
        """Where the next turn will leave this prompt, and where others may. For any thread."""
        opening = length_of_opening(chat, encode) if chat.add_generation_prompt else 0
        return len(keys) - opening, ()

    def free_drafts(self, pending: int, *, is_alone: bool) -> int:
        """How long a draft may be before its rejection means feeding other tokens again."""
        return sys.maxsize

    def can_trim(self, slot: Slot, length: int) -> bool:
        return length == slot.length or self._runner.can_trim_to(slot.id, length)

    def reach(self, slot: Slot, length: int) -> int:
        """The longest prefix, up to `length`, that the slot or a fork of it can go back to."""
        return length if self.can_trim(slot, length) else 0

    def reach_when_restored(self, slot: Slot) -> list[int]:
        """The lengths that its snapshot could go back to."""
        return [it for it in _trim_points(slot, slot.length) if self.can_trim(slot, it)]

    def plan(self, slot: Slot, goal: int, seen_fork: int) -> tuple[int, ...]:
        """Where a prefill up to `goal` must pause. It leaves a cached prompt at `seen_fork`."""
        return ()

    def prepare(
        self, cache: "PrefixCache", feeds: Iterable[tuple[Slot, Feed, int]], *, is_alone: bool
    ) -> None:
        """Before a pass. Each feed comes with the length beyond which tokens may be taken back."""

    def forget_pass(self) -> None:
        """Before a fork."""

    def take_back(
        self, cache: "PrefixCache", slot: Slot, length: int, *, is_last: bool = False
    ) -> bool:
        """Goes back to `length` or before it. False if it could keep nothing, and so stayed.

        With `is_last`, no more of the slot's tokens will be taken back.
        """
        reach = self.reach(slot, length)
        if reach:
            self.go_back(cache, slot, reach)
        return reach > 0

    def go_back(self, cache: "PrefixCache", slot: Slot, length: int) -> bool:
        """To a length within its reach. After a failure, it is empty and this is false."""
        is_possible = self.can_trim(slot, length)
        if is_possible:
            cache.trim(slot, length)
        else:
            cache.empty(slot)
        return is_possible


class CheckpointRollback(Rollback):
    """For a recurrent state or a sliding window, which is copied where it may be needed again."""

    def __init__(self, runner: Runner) -> None:
        super().__init__(runner)
        # Until its window is full, a sequence has lost nothing. So it needs no checkpoint until
        # then, and the one that it then takes serves every shorter length.
        self._whole = (self._capacity.window or 0) if self._capacity.can_trim else 0
        self._fork_points = ForkPoints()
        self._undoable: Slot | None = None  # The runner can take back most of its last feed.
        self._undo_floor = 0

    def expected_forks(
        self, chat: Chat, keys: CacheKeys, scope: str, encode: Encode
    ) -> tuple[int, tuple[int, ...]]:
        history = end_of_history(chat, keys, encode) if chat.add_generation_prompt else len(keys)
        return history, self._fork_points.of(chat, keys, scope, encode)

    def free_drafts(self, pending: int, *, is_alone: bool) -> int:
        if self._capacity.can_trim:
            return sys.maxsize
        return self._capacity.undo_tokens + 1 - pending if is_alone else 0

    def reach(self, slot: Slot, length: int) -> int:
        if self.can_trim(slot, length):
            return length
        closest = self._closest(slot, length)
        return min(closest.length, length) if closest else 0

    def reach_when_restored(self, slot: Slot) -> list[int]:
        """A saved window has nothing to spare, so it trims only while it is not full."""
        trims = slot.length if slot.length <= self._whole else 0
        if first := self._closest(slot, 0):
            trims = max(trims, first.length)
        lengths = {*_trim_points(slot, trims), *(it.length for it in slot.checkpoints), slot.length}
        return sorted(lengths - {0})

    def plan(self, slot: Slot, goal: int, seen_fork: int) -> tuple[int, ...]:
        start, stable = slot.length, slot.reuse.stable_length
        wanted = [*sorted([*slot.reuse.forks, seen_fork]), *range(INTERVAL, goal, INTERVAL)]
        if goal - start > 2 * TAIL:
            wanted.append(goal - TAIL)
        planned = {stable} if stable > self._whole else set()
        if start < self._whole <= goal:
            planned.add(self._whole)
        existing = {self._whole, *(each.length for each in slot.checkpoints)}
        for length in (it for it in wanted if it >= max(start, self._whole)):
            if length - max(it for it in existing | planned if it <= length) >= SHORTEST_PREFIX:
                planned.add(length)
        return tuple(sorted(planned))

    def prepare(
        self, cache: "PrefixCache", feeds: Iterable[tuple[Slot, Feed, int]], *, is_alone: bool
    ) -> None:
        self._undoable = None
        for slot, feed, certain in feeds:
            start, end = slot.length, slot.length + len(feed.tokens)
            is_due = start in slot.planned or 0 < start <= self._whole < end
            if is_due and cache.reuses and not feed.tile_offset and _since_checkpoint(slot):
                self._take(slot, is_for_drafts=False)
                cache.limit_checkpoints()
            if self._capacity.can_trim or end <= certain:
                _drop_for_drafts(slot, before=end)
            elif is_alone and start < certain and end - start <= self._capacity.undo_tokens + 1:
                _drop_for_drafts(slot, before=end)
                self._undoable, self._undo_floor = slot, start + 1
            else:
                if _since_checkpoint(slot) >= (1 if start <= certain else DRAFT_GAP):
                    self._take(slot, is_for_drafts=True)
                needed = self._closest(slot, certain)
                _drop_for_drafts(slot, before=needed.length if needed else 0)

    def forget_pass(self) -> None:
        self._undoable = None

    def take_back(
        self, cache: "PrefixCache", slot: Slot, length: int, *, is_last: bool = False
    ) -> bool:
        is_kept = slot is self._undoable and length >= self._undo_floor
        if slot is self._undoable:
            self._undoable = None
        if is_kept:
            cache.trim(slot, length)
        else:
            is_kept = super().take_back(cache, slot, length)
        if is_last:
            _drop_for_drafts(slot, before=sys.maxsize)
        return is_kept

    def go_back(self, cache: "PrefixCache", slot: Slot, length: int) -> bool:
        """It also ends up empty if the KV cache has no room for its own copy of the window."""
        closest = None if self.can_trim(slot, length) else self._closest(slot, length)
        if closest:
            # A window that comes from a checkpoint is shared with no other sequence.
            window = max(closest.length - (self._capacity.window or 0), 0)
            copied = min(cache.positions.shared_from(slot, window), closest.length - window)
            if not cache.fits(copied):
                cache.empty(slot)
                return True
            cache.make_room(copied)
            try:
                self._runner.roll_back(slot.id, closest.length, closest.state)
            except Exception:
                logger.warning("The backend failed to roll back to a checkpoint.", exc_info=True)
                cache.empty(slot)
                return False
            cache.forget(slot, closest.length)
            cache.positions.unshare(slot, window)
        return super().go_back(cache, slot, length)

    def _closest(self, slot: Slot, length: int) -> Checkpoint | None:
        usable = (it for it in reversed(slot.checkpoints) if it.length <= max(length, self._whole))
        return next(usable, None)

    def _take(self, slot: Slot, *, is_for_drafts: bool) -> None:
        try:
            state = self._runner.checkpoint(slot.id)
        except Exception:
            logger.warning("The backend failed to take a checkpoint.", exc_info=True)
            return
        slot.checkpoints += (Checkpoint(slot.length, state, is_for_drafts),)
        if len(slot.checkpoints) > MOST_CHECKPOINTS:
            slot.checkpoints = thinned(slot.checkpoints, slot.reuse.forks)


def _since_checkpoint(slot: Slot) -> int:
    return slot.length - (slot.checkpoints[-1].length if slot.checkpoints else 0)


def _drop_for_drafts(slot: Slot, before: int) -> None:
    kept = (it for it in slot.checkpoints if not it.is_for_drafts or it.length >= before)
    slot.checkpoints = tuple(kept)


def _trim_points(slot: Slot, most: int) -> list[int]:
    return sorted({*range(BLOCK, most, BLOCK), min(slot.reuse.stable_length, most), most} - {0})
