"""Decides which requests run, and runs one step for them. It knows nothing of threads."""

import math
import time
from collections.abc import Sequence
from concurrent import futures
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import Any

from gateway.backend import Runner
from gateway.decoding.draws import Draw, Sample
from gateway.engine.kv_cache.prefix_cache import PrefixCache
from gateway.engine.kv_cache.rollback import Rollback
from gateway.engine.kv_cache.swapping import Swapper
from gateway.engine.request.request import Request
from gateway.engine.request.step import advance
from gateway.engine.scheduler.allocator import Allocator
from gateway.engine.scheduler.batch import Chunk, plan_batch
from gateway.engine.scheduler.fairness import FairOrder, PreemptionGuard
from gateway.engine.scheduler.flex import FlexShare
from gateway.engine.speculation.costs import FixedCosts, PassCosts
from gateway.engine.speculation.planner import DraftPlanner
from gateway.engine.waiting import Wait
from gateway.errors import RequestError
from gateway.plugins.attribution import to_gateway_error
from gateway.prompt_cache.store import SnapshotStore

# The search for a request that fits is made at every step, so it has to be short.
MOST_PASSED = 64
# A plugin's coroutine that answers within this time costs its request no pass.
QUICK_ANSWER_SECONDS = 0.002


class Scheduler:
    """Runs all the requests that fit, taken in a fair order."""

    def __init__(
        self,
        runner: Runner,
        rollback: Rollback,
        store: SnapshotStore | None = None,
        *,
        deterministic: bool = False,
        label: str = "The backend",
        stop: bytearray | None = None,
    ) -> None:
        """`label` names the runner in an error. Setting `stop` interrupts a pass of bulk work."""
        self._label = label
        self._runner, self._capacity = runner, runner.capacity
        self._deterministic = deterministic
        self._swapper = Swapper(runner, store) if store else None
        self._cache = PrefixCache(runner, rollback, reuses=not deterministic, swapper=self._swapper)
        self._allocator = Allocator(self._cache)
        self._order = FairOrder()
        self._running: dict[Request, int] = {}  # Each with the clock when it was last in a batch.
        self._waiting: dict[Request, None] = {}  # Those that have `waits`, running or not.
        self._just_asked: list[Future[Any]] = []
        self._guard = PreemptionGuard()
        self._interrupt = stop if self._capacity.can_interrupt and not deterministic else None
        self._flex = FlexShare(self._capacity.batch_tokens, can_interrupt=bool(self._interrupt))
        self._widest = min(self._capacity.batch_tokens, self._capacity.batch_logits)
        self._costs = (FixedCosts if deterministic else PassCosts)(self._widest)
        self._planner = DraftPlanner(self._costs, runner.clock, rollback)
        self._timed: tuple[int, float] | None = None  # A decode pass's size, and when it began.
        self._clock = 0  # Tokens fed so far.
        # The request that last found no room, and the cache's `live_shrinks` then.
        self._blocked: tuple[Request, int] | None = None

    def add(self, request: Request) -> None:
        self._order.add(request)
        self._flex.add(request, self._runner.clock())
        self._advance([request])

    def cancel(self, request: Request) -> None:
        if request in self._order:
            self._remove(request)

    def swap_out_newest(self) -> bool:
        """For when the model is about to go. Says whether a prompt was left in the KV cache."""
        return self._cache.swap_out_newest()

    def hold(self, request: Request, wait: Wait) -> None:
        """The request takes no step until this is over."""
        request.wait_for(wait)
        self._waiting[request] = None
        self._order.reorder()

    def sleep(self, until: Future[None]) -> None:
        """Or until a request's wait is over."""
        waits = [wait for request in self._waiting for wait in request.waits]
        seconds = min((wait.deadline for wait in waits), default=math.inf) - time.monotonic()
        timeout = None if seconds == math.inf else seconds
        futures.wait([until, *(wait.future for wait in waits)], timeout, futures.FIRST_COMPLETED)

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

    def step(self) -> bool:
        """Plans a batch, runs it and samples it. False if there is nothing to do but `sleep`."""
        if self._waiting:
            self._end_waits()
        if self._flex.requests and self._flex.promote_one(self._runner.clock()):
            self._order.reorder()
        for request in self._running:
            if request.unallocated or request.state == "prefilling":
                self._allocator.allocate(request)
        self._preempt_to_fit()
        if len(self._running) < len(self._order):
            self._admit()
        if self._cache.swaps:
            self._swap_in()
        ready = [request for request in self._running if not request.waits]
        has_run = self._share_pass(ready) if self._flex.requests else self._pass(ready)
        return has_run or not all(request.waits for request in self._running or self._order)

    def _share_pass(self, ready: list[Request]) -> bool:
        began, fed = self._runner.clock(), self._clock
        chosen, tokens = self._flex.choose(ready, began)
        is_flex = bool(chosen) and chosen[0].is_flex
        # The size of a pass could change a deterministic model's bits.
        is_short = tokens < self._capacity.batch_tokens and not self._deterministic
        # A pass that is their share beside interactive requests must run to its end.
        stop = self._interrupt if is_flex and len(chosen) == len(ready) else None
        has_run = is_short and self._pass(chosen, tokens, stop)
        has_run = has_run or self._pass(chosen, None, stop)  # A tile may not fit a short one.
        if stop and stop[0] and self._clock == fed:
            return True
        if not has_run and len(chosen) < len(ready):
            is_flex = not is_flex
            has_run = self._pass([request for request in ready if request.is_flex == is_flex])
        self._flex.note_pass(self._clock - fed, began, self._runner.clock(), is_flex=is_flex)
        return has_run

    def _pass(
        self, requests: list[Request], most_tokens: int | None = None, stop: bytearray | None = None
    ) -> bool:
        """Says whether any of them had something to feed."""
        if self._runner.vision or self._runner.hearing:
            self._encode_one_tile(requests)
            requests = [it for it in requests if it in self._running and not it.waits]
        decoding, capacity = [it for it in requests if it.state == "decoding"], self._capacity
        if most_tokens:
            capacity = replace(capacity, batch_tokens=most_tokens)
        elif self._add_drafts(decoding):
            stop = None  # A request takes only one draft for a step.
        # Least work first, so that streams and short prompts pass long prompts; counted from each
        # request's last turn, so that long prompts are never starved.
        requests.sort(key=lambda request: self._running[request] + request.pending)
        if batch := plan_batch(requests, capacity, is_decoding=bool(decoding and not most_tokens)):
            self._advance(self._forward(batch, stop))
        return bool(batch)

    def _end_waits(self) -> None:
        futures.wait(self._just_asked, QUICK_ANSWER_SECONDS)
        self._just_asked = []
        ready = [request for request in self._waiting if request.is_done_waiting()]
        for request in ready:
            del self._waiting[request]
            self._order.reorder()
        self._advance([request for request in ready if not request.pending])

    def _swap_in(self) -> None:
        for request in [it for it in self._running if it.unallocated and not it.waits]:
            for slot in filter(None, [sequence.slot for sequence in request.sequences]):
                if reading := self._cache.swap_in(slot, self._pending()):
                    self.hold(request, reading)
            self._allocator.allocate(request)
        self._preempt_to_fit()  # One that failed has lost the prefix that it shared.

    def _encode_one_tile(self, requests: list[Request]) -> None:
        """So that no stream waits for more than one."""
        is_spent = False
        for request in [it for it in requests if it in self._running]:
            reached = (it.prompt.tile_at(it.slot.length) for it in request.sequences if it.slot)
            for tile in filter(None, reached):
                if tile.encoder.recall(tile) or is_spent:
                    continue
                try:
                    decoding = tile.encoder.encode(tile)
                except Exception as cause:
                    request.fail(to_gateway_error(cause, self._label))
                    return self._remove(request)
                if decoding:
                    self.hold(request, decoding)
                is_spent = not decoding
        return None

    def _add_drafts(self, decoding: list[Request]) -> bool:
        if self._planner.is_resting() or not any(it.driver.drafts for it in decoding):
            return False
        size = sum([request.pending for request in decoding])
        room, pending = self._widest - size, self._pending()
        while room > 0 and not self._cache.fits(pending + room):
            room //= 2
        self._planner.add_drafts(decoding, size, room)
        return sum([request.pending for request in decoding]) > size

    def _reserved(self) -> int:
        return sum([request.driver.width for request in self._running])

    def _fits(self) -> bool:
        return self._cache.fits(self._pending())

    def _pending(self) -> int:
        return sum([request.pending for request in self._running])

    def _preempt_to_fit(self) -> None:
        while not self._fits():
            self._preempt()

    def _preempt(self) -> Request:
        """Stops the least deserving running request. The prefix cache keeps what it can of it."""
        running = [request for request in self._order if request in self._running]
        self._stop(victim := max(reversed(running), key=lambda request: request.gives_way))
        return victim

    def _admit(self) -> None:
        """A request starts if it fits beside those ahead of it. Those behind it give way."""
        ahead: list[Request] = []
        sequences, room, passed, is_first_without_room = self._capacity.sequences, None, 0, True
        for request in self._order:
            if not sequences or passed == MOST_PASSED or (self._deterministic and self._running):
                return
            if request.gives_way:
                continue
            kept_free = bool(ahead) and self._guard.is_kept_from(request, self._clock)
            if request not in self._running and request.driver.width + kept_free <= sequences:
                room = self._room_beside(ahead) if room is None else room
                if request.uncached <= room:
                    self._start_by_preempting(request)
                elif not ahead:
                    self._refuse(request)
                elif is_first_without_room:
                    is_first_without_room = self._start_by_sharing(request)
            if request in self._running:
                ahead.append(request)
                sequences, room = sequences - request.driver.width, None
            else:
                passed += 1

    def _room_beside(self, requests: list[Request]) -> int:
        slots = (each.slot for request in requests for each in request.sequences if each.slot)
        return self._cache.room_beside(slots) - sum([request.pending for request in requests])

    def _start_by_preempting(self, request: Request) -> None:
        while self._reserved() + request.driver.width > self._capacity.sequences:
            self._guard.note(self._preempt(), request, self._clock)
        self._start(request)
        self._preempt_to_fit()

    def _start_by_sharing(self, request: Request) -> bool:
        """It may fit after all if it shares a prefix, which is known once it has slots."""
        # Allocating searches the whole prefix cache, so it waits until the answer may differ.
        is_hopeless = self._blocked == (request, self._cache.live_shrinks)
        if is_hopeless or self._reserved() + request.driver.width > self._capacity.sequences:
            return False
        self._start(request)
        if self._fits():
            return True
        self._stop(request)
        # A prefill may yet bring in a prefix that this request shares.
        if all(running.state == "decoding" for running in self._running):
            self._blocked = request, self._cache.live_shrinks
        return False

    def _start(self, request: Request) -> None:
        self._running[request] = self._clock
        request.prefill.note_admission(partial(self._cache.divergence, scope=request.scope))
        self._allocator.allocate(request)

    def _stop(self, request: Request) -> None:
        del self._running[request]
        self._allocator.suspend(request)

    def _refuse(self, request: Request) -> None:
        limit = self._capacity.tokens
        message = f"The search needs more than the model's whole cache of {limit} tokens."
        request.fail(RequestError(message, code="context_length_exceeded"))
        self._remove(request)

    def _forward(self, batch: list[Chunk], stop: bytearray | None) -> list[Request]:
        """Runs the model. Returns the requests that now have all the rows of their step."""
        feeds = [chunk.feed for chunk in batch]
        requests = dict.fromkeys(chunk.request for chunk in batch)
        size = sum([len(feed.tokens) for feed in feeds])
        self._cache.make_room(size)
        prefilling = [request for request in requests if request.state == "prefilling"]
        for request in prefilling:
            request.prefill.note_pass()
        began = self._runner.clock()
        first = batch[0].request
        is_alone = len(batch) == 1 and first.pending == size and not first.driver.may_wait
        fed = ((chunk.slot, chunk.feed, chunk.sequence.certain) for chunk in batch)
        self._cache.rollback.prepare(self._cache, fed, is_alone=is_alone)
        is_decode = size <= self._widest and not prefilling
        self._timed = (size, began) if is_decode else None
        try:
            given = self._runner.try_forward(feeds, stop) if stop else self._runner.forward(feeds)
            if given is None and stop:
                self._timed = None
                return []
            rows = list(given or ())
            if len(rows) != (wanted := sum([feed.logits for feed in feeds])):
                raise ValueError(f"It gave {len(rows)} rows of logits, and was asked for {wanted}.")
        except Exception as cause:
            error, self._timed = to_gateway_error(cause, self._label), None
            for request in requests:
                self._allocator.free(request, keep=False)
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
            self._running[request] = self._clock
            request.receive(sequence, len(feed.tokens), rows[start : start + feed.logits])
            start += feed.logits
        for request in prefilling:
            request.report_progress()
        return [it for it in requests if it.state == "finished" or not it.pending]

    def _advance(self, requests: list[Request]) -> None:
        steps = [request.sequences for request in requests]
        advance(requests, self._sample)
        if self._timed and any(request.driver.drafts for request in requests):
            self._note_cost()  # Processors that edit floats have drawn by themselves.
        self._timed = None
        for request, previous in zip(requests, steps, strict=True):
            if request.state == "finished":
                self._remove(request)
            elif not request.waits:
                self._allocator.hand_over(request, previous)
            else:
                [asked] = request.waits
                self.hold(request, asked)
                self._just_asked.append(asked.future)
                # It must let others run, and its bits must not depend on whether any do.
                if self._deterministic and request in self._running:
                    self._stop(request)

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
        self._flex.remove(request, self._runner.clock())
        self._running.pop(request, None)
        self._waiting.pop(request, None)
        self._allocator.free(request, keep=True)
        self._blocked = None
        request.close()
