"""Makes each change to a runner's sequences, and keeps their slots in step with it."""

from collections.abc import Iterable

from gateway.backend import Runner
from gateway.decoding.arrays import CacheKeys
from gateway.engine.kv_cache.slots import NO_TOKENS, SharedPositions, Slot
from gateway.generation import CacheScope


class SlotPool:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._capacity = runner.capacity
        self.positions = SharedPositions(self._capacity.sequences)
        self._free = list(reversed(range(self._capacity.sequences)))
        self._live: dict[int, Slot] = {}
        self._idle: dict[int, Slot] = {}  # Least recently used first.
        self.live_shrinks = 0
        """How often a request has given up tokens, which is what makes room for another."""

    @property
    def used(self) -> int:
        return self.positions.used

    def fork(self, source: Slot) -> Slot:
        slot = self._allocate(source.scope)
        if source.length:
            try:
                self._runner.fork(source.id, slot.id)
            except Exception:
                self.release(slot)
                raise
        slot.tokens, slot.length, slot.logprobs = source.tokens, source.length, source.logprobs
        slot.reuse, slot.checkpoints = source.reuse, source.checkpoints
        self.positions.fork(source, slot)
        return slot

    def extend(self, slot: Slot, tokens: CacheKeys) -> None:
        """Record that the runner has been fed, and that `slot` now holds `tokens`."""
        self.positions.used += len(tokens) - slot.length
        slot.tokens, slot.length = tokens, len(tokens)

    def trim(self, slot: Slot, length: int) -> None:
        if length < slot.length:
            self._runner.trim(slot.id, length)
            self.forget(slot, length)

    def release(self, slot: Slot) -> None:
        self.empty(slot)
        del (self._live if slot.id in self._live else self._idle)[slot.id]
        self._free.append(slot.id)

    def fits(self, tokens: int) -> bool:
        """Whether the live slots can grow by `tokens`, at the idle ones' expense if need be."""
        is_free = self.used + tokens <= self._capacity.tokens
        return is_free or tokens <= self.room_beside(self._live.values())

    def room_beside(self, slots: Iterable[Slot]) -> int:
        """How many tokens would fit if only these slots were kept."""
        return self._capacity.tokens - self.positions.held_by(slots)

    def _slots(self) -> list[Slot]:
        return [*self._idle.values(), *self._live.values()]

    def _allocate(self, scope: CacheScope) -> Slot:
        slot = Slot(self._free.pop(), NO_TOKENS, scope)
        self._live[slot.id] = slot
        return slot

    def empty(self, slot: Slot) -> None:
        self._runner.release(slot.id)
        self.forget(slot, 0)

    def forget(self, slot: Slot, length: int) -> None:
        """Record that the runner has kept only `length` of its tokens."""
        self.live_shrinks += slot.id in self._live
        self.positions.trim(slot, length)
        slot.tokens, slot.length = slot.tokens[:length], length
        if slot.checkpoints and slot.checkpoints[-1].length > length:
            slot.checkpoints = tuple(it for it in slot.checkpoints if it.length <= length)
        if slot.logprobs and length < len(slot.logprobs.keys):
            slot.logprobs = slot.logprobs.cut(length)
