"""Decides which requests run, and runs one step for them. It knows nothing of threads."""

from collections import Counter, deque

from gateway.backend import Runner
from gateway.engine.batch import Chunk, plan_batch
from gateway.engine.kv_cache_manager import KVCacheManager
from gateway.engine.request import Request
from gateway.engine.step import advance
from gateway.errors import RequestError
from gateway.plugins.attribution import to_gateway_error


class Scheduler:
    """Admits requests in order of arrival. When the KV cache is full, it preempts the newest."""

    def __init__(self, runner: Runner, *, deterministic: bool = False) -> None:
        self._runner = runner
        self._capacity = runner.capacity
        self._deterministic = deterministic
        self._manager = KVCacheManager(runner, reuse=not deterministic)
        self._cache = self._manager.cache
        self._waiting: deque[Request] = deque()
        self._running: list[Request] = []
        self._clock = 0  # Tokens fed so far.
        # The request that last found no room, and the cache's `live_shrinks` then.
        self._blocked: tuple[Request, int] | None = None

    def add(self, request: Request) -> None:
        self._waiting.append(request)
        self._advance([request])

    def cancel(self, request: Request) -> None:
        if request in self._running or request in self._waiting:
            self._remove(request)

    def gauges(self) -> dict[str, int]:
        return {
            "running": len(self._running),
            "waiting": len(self._waiting),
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
        self._admit()
        # Least work first, so that streams and short prompts pass long prompts; counted from each
        # request's last turn, so that long prompts are never starved.
        in_turn = sorted(self._running, key=lambda request: request.served_at + request.pending)
        is_decoding = any(request.is_decoding for request in in_turn)
        if batch := plan_batch(in_turn, self._capacity, is_decoding=is_decoding):
            self._advance(self._forward(batch))

    def _reserved(self) -> int:
        return sum([request.width for request in self._running])

    def _fits(self) -> bool:
        return self._cache.fits(sum([request.pending for request in self._running]))

    def _preempt(self) -> None:
        request = self._running.pop()
        self._manager.free(request, keep=True)
        self._waiting.appendleft(request)

    def _admit(self) -> None:
        while self._waiting and not (self._deterministic and self._running):
            # A request with many prompts takes turns with the others.
            shares = Counter(request.generation.request_id for request in self._running)
            request = min(self._waiting, key=lambda each: shares[each.generation.request_id])
            if self._reserved() + request.width > self._capacity.sequences:
                return
            # Placing searches the whole prefix cache, so it waits until the answer may differ.
            if self._blocked == (request, self._cache.live_shrinks):
                return
            self._blocked = None
            # Its cost depends on what it can share, which is known once it has been placed.
            self._waiting.remove(request)
            self._running.append(request)
            request.served_at = self._clock
            self._manager.place(request)
            if self._fits():
                continue
            if len(self._running) > 1:
                self._preempt()
                # A prefill may yet bring in a prefix that this request shares.
                if all(running.is_decoding for running in self._running):
                    self._blocked = request, self._cache.live_shrinks
                return
            limit = self._capacity.tokens
            message = f"The search needs more than the model's whole cache of {limit} tokens."
            request.fail(RequestError(message, code="context_length_exceeded"))
            self._remove(request)

    def _forward(self, batch: list[Chunk]) -> list[Request]:
        """Runs the model. Returns the requests that now have all the rows of their step."""
        feeds = [chunk.feed for chunk in batch]
        requests = dict.fromkeys(chunk.request for chunk in batch)
        size = sum([len(feed.tokens) for feed in feeds])
        for chunk in batch:
            if chunk.feed.position == chunk.request.prompt.checkpoint:
                self._cache.checkpoint(chunk.slot)
        self._cache.make_room(size)
        try:
            rows = list(self._runner.forward(feeds))
            if len(rows) != (wanted := sum([feed.logits for feed in feeds])):
                raise ValueError(f"It gave {len(rows)} rows of logits, and was asked for {wanted}.")
        except Exception as cause:
            error = to_gateway_error(cause, "The backend")
            for request in requests:
                self._manager.free(request, keep=False)
                request.fail(error)
                self._remove(request)
            return []
        self._clock += size
        start, batch_size = 0, self._reserved()
        for chunk in batch:
            request, sequence, feed = chunk.request, chunk.sequence, chunk.feed
            self._cache.extend(
                chunk.slot, sequence.tokens.array[: feed.position + len(feed.tokens)]
            )
            request.tokens_fed += len(feed.tokens)
            request.served_at, request.batch_size = self._clock, batch_size
            request.receive(sequence, rows[start : (start := start + feed.logits)])
        return [request for request in requests if request.is_finished or not request.pending]

    def _advance(self, requests: list[Request]) -> None:
        steps = [request.sequences for request in requests]
        advance(requests, self._runner.sample_batch)
        for request, previous in zip(requests, steps, strict=True):
            if request.is_finished:
                self._remove(request)
            else:
                self._manager.hand_over(request, previous)

    def _remove(self, request: Request) -> None:
        (self._running if request in self._running else self._waiting).remove(request)
        self._manager.free(request, keep=True)
        self._blocked = None
        request.close()
