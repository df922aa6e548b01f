"""Decides which jobs run and what goes into each batch. It knows nothing of threads."""

from collections import Counter, deque
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice

from gateway.backend import Feed, Runner
from gateway.decoding.logits import Logits
from gateway.engine.prefix_cache import PrefixCache
from gateway.engine.request import Job
from gateway.engine.sequence import Chunk, Lane, Lanes
from gateway.errors import GatewayError, RequestError
from gateway.plugins.attribution import to_gateway_error

BITES_IN_A_BATCH = 4


@dataclass(eq=False)
class _Task:
    job: Job
    steps: Generator[Sequence[Lane], None, None]
    lanes: Lanes
    served_at: int = 0


class Scheduler:
    """Admits jobs in order of arrival. When the cache is full, the newest waits again."""

    def __init__(self, runner: Runner, *, deterministic: bool = False) -> None:
        self._runner = runner
        self._capacity = runner.capacity
        self._deterministic = deterministic
        self._cache = PrefixCache(runner, reuse=not deterministic)
        self._waiting: deque[_Task] = deque()
        self._running: list[_Task] = []
        self._clock = 0  # Tokens fed so far.

    def add(self, job: Job) -> None:
        lanes = Lanes(self._cache, job.generation.cache_scope, can_trim=self._capacity.can_trim)
        task = _Task(job, job.steps(), lanes)
        self._waiting.append(task)
        self._advance(task, [], iter(()))

    def cancel(self, job: Job) -> None:
        for task in (*self._running, *self._waiting):
            if task.job is job:
                self._remove(task)

    def gauges(self) -> dict[str, int]:
        return {
            "running": len(self._running),
            "waiting": len(self._waiting),
            "cache_tokens": self._cache.used,
            "cache_capacity": self._capacity.tokens,
        }

    def step(self) -> None:
        """Run one batch. Its events and errors go to the jobs' outboxes."""
        for task in self._running:
            task.lanes.place()
        while not self._fits():
            self._preempt()
        self._admit()
        if batch := self._plan():
            self._run(batch)

    def _fits(self) -> bool:
        return self._cache.fits(sum(task.lanes.pending for task in self._running))

    def _preempt(self) -> None:
        task = self._running.pop()
        task.lanes.vacate(keep=True)
        self._waiting.appendleft(task)

    def _admit(self) -> None:
        while self._waiting and not (self._deterministic and self._running):
            # A request with many prompts takes turns with the others.
            shares = Counter(task.job.generation.request_id for task in self._running)
            task = min(self._waiting, key=lambda task: shares[task.job.generation.request_id])
            reserved = sum(running.job.width for running in self._running)
            if reserved + task.job.width > self._capacity.sequences:
                return
            # Its cost depends on what it can share, which is known once it has been placed.
            self._waiting.remove(task)
            self._running.append(task)
            task.served_at = self._clock
            task.lanes.place()
            if self._fits():
                continue
            if len(self._running) > 1:
                self._preempt()
                return
            limit = self._capacity.tokens
            message = f"The search needs more than the model's whole cache of {limit} tokens."
            self._remove(task, RequestError(message, code="context_length_exceeded"))

    def _plan(self) -> dict[_Task, list[tuple[Chunk, Feed]]]:
        tokens, rows = self._capacity.batch_tokens, self._capacity.batch_logits
        # A reply gets one token from each pass, so beside one, long prompts take smaller bites.
        is_replying = any(task.job.is_replying for task in self._running)
        bite = max(tokens // BITES_IN_A_BATCH, 1) if is_replying else tokens
        batch: dict[_Task, list[tuple[Chunk, Feed]]] = {}
        # Least work first, so that streams and short prompts pass long prompts; counted from each
        # job's last turn, so that long prompts are never starved.
        for task in sorted(self._running, key=lambda task: task.served_at + task.lanes.pending):
            is_long = not task.job.is_replying and task.lanes.length > self._capacity.batch_tokens
            for chunk in task.lanes.plan(min(tokens, bite) if is_long else tokens, rows):
                feed = chunk.feed()
                bite -= len(feed.tokens) if is_long else 0
                tokens -= len(feed.tokens)
                rows -= feed.logits
                batch.setdefault(task, []).append((chunk, feed))
        return batch

    def _run(self, batch: dict[_Task, list[tuple[Chunk, Feed]]]) -> None:
        feeds = [feed for work in batch.values() for _, feed in work]
        size = sum(len(feed.tokens) for feed in feeds)
        for chunk, feed in chain(*batch.values()):
            if feed.position == chunk.lane.prompt.checkpoint:
                self._cache.checkpoint(chunk.slot)
        self._cache.make_room(size)
        try:
            rows = iter(self._runner.forward(feeds))
        except Exception as cause:
            error = to_gateway_error(cause, "The backend")
            for task in batch:
                task.lanes.vacate(keep=False)
                self._remove(task, error)
            return
        self._clock += size
        crowd = sum(task.job.width for task in self._running)
        for task, work in batch.items():
            for chunk, feed in work:
                self._cache.extend(chunk.slot, chunk.lane.tokens[: chunk.end])
                task.job.tokens_fed += len(feed.tokens)
            task.served_at, task.job.lookahead.crowd = self._clock, crowd
        for task, work in batch.items():
            own = list(islice(rows, sum(feed.logits for _, feed in work)))
            self._advance(task, work, iter(own))

    def _advance(self, task: _Task, work: list[tuple[Chunk, Feed]], rows: Iterator[Logits]) -> None:
        try:
            for chunk, feed in work:
                for _ in range(feed.logits):
                    chunk.lane.receive(next(rows))
                chunk.lane.next_row += feed.logits
            if not task.lanes.done:
                return
            task.lanes.finish_step()
            lanes = next(task.steps, None)
        except Exception as cause:
            self._remove(task, to_gateway_error(cause, "The engine"))
            return
        if lanes is None:
            self._remove(task)
        else:
            task.lanes.begin(lanes)

    def _remove(self, task: _Task, error: GatewayError | None = None) -> None:
        (self._running if task in self._running else self._waiting).remove(task)
        task.lanes.vacate(keep=True)
        if error:
            task.job.outbox.append(error)
