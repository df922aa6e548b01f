"""Runs the unfinished batches, each as its key."""

import asyncio
import fcntl
import logging
import math
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NoReturn

from gateway import BatchClient, Gateway, GatewayError, RequestError, current_caller
from gateway_batches.files import Files
from gateway_batches.store import Batch, Batches, Json, Line
from gateway_batches.validation import model_meant

logger = logging.getLogger("gateway")

LOOK_SECONDS, PURGE_SECONDS = 2, 60
RETRY_SECONDS, OUTAGE_SECONDS = 5, 300
BATCHES_PER_KEY = 4


class BatchRunner:
    def __init__(
        self, gateway: Gateway, batches: Batches, files: Files, locks: Path, lines_at_once: int
    ) -> None:
        self._gateway, self._batches, self._files = gateway, batches, files
        self._locks, self._lines_at_once = locks, lines_at_once
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._cancelling: set[str] = set()
        self._held_back: set[str] = set()
        self._changed = asyncio.Event()

    def wake(self) -> None:
        self._changed.set()

    async def run(self) -> NoReturn:
        """It looks at the store now and then, since another server may share that."""
        purged_at = -math.inf
        try:
            while True:
                self._changed.clear()
                try:
                    await self._look()
                    if time.monotonic() - purged_at > PURGE_SECONDS:
                        purged_at = time.monotonic()
                        await self._batches.purge()
                        await self._files.purge()
                except GatewayError:  # It is in the log, or the disk is full.
                    await asyncio.sleep(RETRY_SECONDS)
                with suppress(TimeoutError):
                    async with asyncio.timeout(LOOK_SECONDS):
                        await self._changed.wait()
        finally:
            await _cancel(list(self._tasks.values()))

    async def _look(self) -> None:
        unfinished = await self._batches.unfinished()
        if not self._tasks:  # Half of a model's queue is left for other requests.
            queues = (model.settings.max_requests // 2 for model in self._gateway.models)
            self._width = max(min(self._lines_at_once, *queues), 1)
            self._turns = asyncio.Semaphore(self._width)
        running = Counter(batch.owner for batch in unfinished if batch.id in self._tasks)
        for batch in unfinished:
            is_cancelling, task = batch.status == "cancelling", self._tasks.get(batch.id)
            if task:
                if is_cancelling and batch.id not in self._cancelling:
                    task.cancel()
                continue
            if is_cancelling:
                self._cancelling.add(batch.id)
            elif running[batch.owner] >= BATCHES_PER_KEY or not self._suits(batch):
                continue
            running[batch.owner] += 1
            self._tasks[batch.id] = task = asyncio.create_task(self._run(batch), name=batch.id)
            task.add_done_callback(self._forget)

    def _forget(self, task: asyncio.Task[None]) -> None:
        del self._tasks[task.get_name()]
        self._cancelling.discard(task.get_name())
        if task.cancelled():
            self.wake()
        elif error := task.exception():
            logger.error("The batch %s failed, and will go on.", task.get_name(), exc_info=error)

    def _suits(self, batch: Batch) -> bool:
        """Otherwise it waits for a server, or a reload, that has its key, route and models."""
        is_served = False
        with self._gateway.acting_as(batch.owner), suppress(RequestError):
            meant = {name: model_meant(self._gateway, name) for name in batch.models}
            has_key = bool(current_caller().name or not batch.owner)
            has_route = batch.endpoint in self._gateway.batch_routes
            is_served = has_key and has_route and meant == batch.models
        if is_served:
            self._held_back.discard(batch.id)
        elif batch.id not in self._held_back:
            self._held_back.add(batch.id)
            logger.warning(
                "The batch %s waits, since this server lacks its key or model.", batch.id
            )
        return is_served

    async def _run(self, batch: Batch) -> None:
        with _locked(self._locks / batch.id) as is_ours, self._gateway.acting_as(batch.owner):
            if is_ours:
                if batch.status == "in_progress":
                    await self._answer_all(batch)
                await self._batches.finish(batch.id)
                self.wake()

    async def _answer_all(self, batch: Batch) -> None:
        """It stops early if a reload has taken away what the batch needs."""
        client = BatchClient(
            self._gateway, math.inf, OUTAGE_SECONDS, is_flex=True, turns=self._turns
        )
        lines, running = self._batches.pending(batch.id), dict[asyncio.Task[Json], Line]()
        try:
            while self._suits(batch):
                while len(running) < self._width and (line := await anext(lines, None)):
                    running[asyncio.create_task(client.answer(line.request))] = line
                if not running:
                    return
                done, _ = await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
                results = [(running.pop(task), task.result()) for task in done]
                if self._suits(batch):
                    await self._record(batch, results)
        finally:
            await _cancel(list(running))

    async def _record(self, batch: Batch, results: list[tuple[Line, Json]]) -> None:
        """On a full disk, the results wait in memory, and no more lines start."""
        is_logged = False
        while True:
            try:
                return await self._batches.record(batch.id, results)
            except GatewayError as error:
                if not is_logged:
                    logger.warning("The batch %s is paused: %s", batch.id, error)
                is_logged = True
                await asyncio.sleep(RETRY_SECONDS)


async def _cancel(tasks: list[asyncio.Task[None]] | list[asyncio.Task[Json]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


@contextmanager
def _locked(path: Path) -> Iterator[bool]:
    """Whether no other server is running the batch. It saves work; the store keeps it right."""
    path.parent.mkdir(0o700, exist_ok=True)
    with path.open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            yield False
            return
        try:
            yield True
        finally:
            path.unlink(missing_ok=True)
