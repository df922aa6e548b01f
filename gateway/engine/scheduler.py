"""Decides which requests run, and runs one step for them. It knows nothing of threads."""

import time
from collections.abc import Sequence

from gateway.backend import Runner
from gateway.decoding.draws import Draw, Sample
from gateway.engine.batch import Chunk, plan_batch
from gateway.engine.draft_planner import DraftPlanner
from gateway.engine.fairness import FairOrder, SpareSequence
from gateway.engine.kv_cache_manager import KVCacheManager
from gateway.engine.pass_costs import FixedCosts, PassCosts
from gateway.engine.request import Request
from gateway.engine.step import advance
from gateway.engine.swapping import Swapper
from gateway.errors import RequestError
from gateway.plugins.attribution import to_gateway_error
from gateway.prompt_cache.store import SnapshotStore

# The search for a request that fits is made at every step, so it has to be short.
MOST_PASSED = 64
FILE_POLL_SECONDS = 0.005


class Scheduler:
    """Runs all the requests that fit, taken in a fair order."""

    def __init__(
        self, runner: Runner, store: SnapshotStore | None = None, *, deterministic: bool = False
    ) -> None:
        self._runner = runner
        self._capacity = runner.capacity
        self._deterministic = deterministic
        self._swapper = Swapper(runner, store) if store else None
        self._manager = KVCacheManager(runner, reuse=not deterministic, swapper=self._swapper)
        self._cache = self._manager.cache
        self._order = FairOrder()
        self._running: dict[Request, None] = {}  # In order of admission.
        self._spare = SpareSequence()
        self._widest = min(self._capacity.batch_tokens, self._capacity.batch_logits)
        self._costs = (FixedCosts if deterministic else PassCosts)(self._widest)
        self._planner = DraftPlanner(self._costs, runner.clock, self._capacity)
        self._timed: tuple[int, float] | None = None  # A decode pass's size, and when it began.
        self._clock = 0  # Tokens fed so far.
        # The request that last found no room, and the cache's `live_shrinks` then.
        self._blocked: tuple[Request, int] | None = None

    def add(self, request: Request) -> None:
        self._order.add(request)
        self._advance([request])

    def cancel(self, request: Request) -> None:
        if request in self._order:
            self._remove(request)

    def swap_out_newest(self) -> bool:
        """For when the model is about to go. Says whether a prompt was left in the KV cache."""
        return self._cache.swap_out_newest()

    def set_paused(self, request: Request, is_paused: bool) -> None:
        if request.is_paused != is_paused:
            request.is_paused = is_paused
            self._order.reorder()

    def gauges(self) -> dict[str, int]:
        capacity, saved = self._capacity, self._swapper.store.gauges() if self._swapper else {}
        sizes = {
            "cache_bytes": capacity.bytes_for(self._cache.used, self._cache.count),
            "cache_capacity_bytes": capacity.bytes_for(capacity.tokens, capacity.sequences),
        }
        return {
            **(sizes if sizes["cache_capacity_bytes"] else {}),
            **saved,
            "running": len(self._running),
            "waiting": max(len(self._order) - len(self._running), 0),
            "cache_tokens": self._cache.used,
            "cache_capacity": self._capacity.tokens,
        }

    def step(self) -> None:
        """Plans a batch, runs it and samples it. Events and errors go to the requests' outboxes."""
        for request in self._running:
            if request.unplaced or not request.is_decoding:
                self._manager.place(request)
        while not self._fits():
            self._preempt()
        if len(self._running) < len(self._order):
            self._admit()
        reading = self._swap_in() if self._cache.swaps else set()
        # Least work first, so that streams and short prompts pass long prompts; counted from each
        # request's last turn, so that long prompts are never starved.
        in_turn = [it for it in self._running if not (it.is_paused or it in reading)]
        decoding = [request for request in in_turn if request.is_decoding]
        self._add_drafts(decoding)
        in_turn.sort(key=lambda request: request.served_at + request.pending)
        awaits_file = bool(self._runner.vision) and self._encode_one_tile(in_turn)
        if batch := plan_batch(in_turn, self._capacity, is_decoding=bool(decoding)):
            self._advance(self._forward(batch))
        elif awaits_file or reading:
            time.sleep(FILE_POLL_SECONDS)

    def _swap_in(self) -> set[Request]:
        """Returns the requests that are waiting for the disk."""
        placing = [request for request in self._running if request.unplaced]
        waiting = {it for it in placing if self._manager.swap_in(it, self._pending())}
        while not self._fits():  # One that failed has lost the prefix that it shared.
            self._preempt()
        return waiting

    def _encode_one_tile(self, in_turn: list[Request]) -> bool:
        """So that no stream waits for more than one. Says whether a file is still being decoded."""
        is_spent = awaits_file = False
        for request in list(in_turn):
            placed = (
                (it.prompt, it.slot) for it in request.sequences if it.slot and it.prompt.tiles
            )
            for tile in filter(None, (prompt.tile_at(slot.length) for prompt, slot in placed)):
                if tile.rows is None:
                    tile.rows = tile.encoder.known_rows(tile)
                if tile.rows is None and not is_spent:
                    try:
                        tile.rows = tile.encoder.encode(tile)
                    except Exception as cause:
                        request.fail(to_gateway_error(cause, "The backend"))
                        in_turn.remove(request)
                        self._remove(request)
                        return False
                    is_spent = tile.rows is not None
                    awaits_file |= not is_spent
        return awaits_file

    def _add_drafts(self, decoding: list[Request]) -> None:
        if self._planner.is_resting() or not any(request.speculation for request in decoding):
            return
        size = sum([request.pending for request in decoding])
        room, pending = self._widest - size, self._pending()
        while room > 0 and not self._cache.fits(pending + room):
            room //= 2
        self._planner.add_drafts(decoding, size, room)

    def _reserved(self) -> int:
        return sum([request.width for request in self._running])

    def _fits(self) -> bool:
        return self._cache.fits(self._pending())

    def _pending(self) -> int:
        return sum([request.pending for request in self._running])

    def _preempt(self) -> Request:
        """Stops the least deserving running request. The prefix cache keeps what it can of it."""
        running = [request for request in self._order if request in self._running]
        self._stop(victim := max(reversed(running), key=lambda request: request.is_paused))
        return victim

    def _admit(self) -> None:
        """A request starts if it fits beside those ahead of it. Those behind it give way."""
        ahead: list[Request] = []
        sequences, room, passed, is_first_without_room = self._capacity.sequences, None, 0, True
        for request in self._order:
            if not sequences or passed == MOST_PASSED or (self._deterministic and self._running):
                return
            if request.is_paused:
                continue
            spare = bool(ahead) and self._spare.is_kept_from(request, self._clock)
            if request not in self._running and request.width + spare <= sequences:
                room = self._room_beside(ahead) if room is None else room
                if request.uncached <= room:
                    self._start_by_preempting(request)
                elif not ahead:
                    self._refuse(request)
                elif is_first_without_room:
                    is_first_without_room = self._start_by_sharing(request)
            if request in self._running:
                ahead.append(request)
                sequences, room = sequences - request.width, None
            else:
                passed += 1

    def _room_beside(self, requests: list[Request]) -> int:
        slots = (each.slot for request in requests for each in request.sequences if each.slot)
        return self._cache.room_beside(slots) - sum([request.pending for request in requests])

    def _start_by_preempting(self, request: Request) -> None:
        while self._reserved() + request.width > self._capacity.sequences:
            self._spare.note(self._preempt(), request, self._clock)
        self._start(request)
        while not self._fits():
            self._preempt()

    def _start_by_sharing(self, request: Request) -> bool:
        """It may fit after all if it shares a prefix, which is known once it has been placed."""
        # Placing searches the whole prefix cache, so it waits until the answer may differ.
        is_hopeless = self._blocked == (request, self._cache.live_shrinks)
        if is_hopeless or self._reserved() + request.width > self._capacity.sequences:
            return False
        self._start(request)
        if self._fits():
            return True
        self._stop(request)
        # A prefill may yet bring in a prefix that this request shares.
        if all(running.is_decoding for running in self._running):
            self._blocked = request, self._cache.live_shrinks
        return False

    def _start(self, request: Request) -> None:
        self._running[request] = None
        request.served_at = self._clock
        if not request.tokens_fed and request.diverged_at is None:
            scope = request.generation.cache_scope
            request.diverged_at = self._cache.divergence(request.prompt.keys, scope)
        self._manager.place(request)

    def _stop(self, request: Request) -> None:
        del self._running[request]
        self._manager.suspend(request)

    def _refuse(self, request: Request) -> None:
        limit = self._capacity.tokens
        message = f"The search needs more than the model's whole cache of {limit} tokens."
        request.fail(RequestError(message, code="context_length_exceeded"))
        self._remove(request)

    def _forward(self, batch: list[Chunk]) -> list[Request]:
        """Runs the model. Returns the requests that now have all the rows of their step."""
        feeds = [chunk.feed for chunk in batch]
        requests = dict.fromkeys(chunk.request for chunk in batch)
        size = sum([len(feed.tokens) for feed in feeds])
        for chunk in () if self._capacity.trims_freely else batch:
            if not chunk.feed.tile_offset:  # No sequence rolls back to within an image.
                self._cache.checkpoint(chunk.slot, len(chunk.feed.tokens))
        self._cache.make_room(size)
        is_decode = size <= self._widest and all(each.is_decoding for each in requests)
        for request in () if is_decode else requests:
            if not request.tokens_fed:
                request.started_at = time.monotonic()
        began = self._runner.clock()
        for chunk in () if self._capacity.can_trim else batch:
            self._prepare_to_undo(chunk, is_alone=len(batch) == len(chunk.request.sequences) == 1)
        self._timed = (size, began) if is_decode else None
        try:
            rows = list(self._runner.forward(feeds))
            if len(rows) != (wanted := sum([feed.logits for feed in feeds])):
                raise ValueError(f"It gave {len(rows)} rows of logits, and was asked for {wanted}.")
        except Exception as cause:
            error, self._timed = to_gateway_error(cause, "The backend"), None
            for request in requests:
                self._manager.free(request, keep=False)
                request.fail(error)
                self._remove(request)
            return []
        if self._swapper and size == self._capacity.batch_tokens:
            self._swapper.note_prefill(size, self._runner.clock() - began)
        self._clock += size
        start = 0
        for chunk in batch:
            request, sequence, feed = chunk.request, chunk.sequence, chunk.feed
            self._cache.extend(
                chunk.slot, sequence.tokens.array[: feed.position + len(feed.tokens)]
            )
            request.tokens_fed += len(feed.tokens) if sequence.prompt is request.prompt else 0
            request.served_at = self._clock
            request.receive(sequence, rows[start : (start := start + feed.logits)])
        for request in () if is_decode else requests:
            if not (request.is_decoding or request.is_finished):
                request.report_progress()
        return [request for request in requests if request.is_finished or not request.pending]

    def _prepare_to_undo(self, chunk: Chunk, *, is_alone: bool) -> None:
        slot, count = chunk.slot, len(chunk.feed.tokens)
        slot.undoable, certain = 0, chunk.sequence.length - chunk.sequence.ahead
        if slot.length + count <= certain or not chunk.request.speculation:
            slot.undo = None
        elif slot.length <= certain:
            is_whole = slot.length < certain and slot.length + count == chunk.sequence.length
            self._cache.expect_drafts(slot, count, is_alone=is_alone and is_whole)

    def _advance(self, requests: list[Request]) -> None:
        steps = [request.sequences for request in requests]
        advance(requests, self._sample)
        if self._timed and any(request.speculation for request in requests):
            self._note_cost()  # Processors that edit floats have drawn by themselves.
        self._timed = None
        for request, previous in zip(requests, steps, strict=True):
            if request.is_finished:
                self._remove(request)
            else:
                self._manager.hand_over(request, previous)

    def _sample(self, draws: Sequence[Draw]) -> Sequence[Sample | None]:
        samples = self._runner.sample_batch(draws)
        self._note_cost()  # On a device, a pass has ended only once its first samples are here.
        return samples

    def _note_cost(self) -> None:
        if self._timed:
            (size, began), self._timed = self._timed, None
            self._costs.note(size, self._runner.clock() - began)

    def _remove(self, request: Request) -> None:
        self._order.remove(request)
        self._running.pop(request, None)
        self._manager.free(request, keep=True)
        self._blocked = None
        request.close()
