"""Counts tokens by key, model and day, and holds each key to its `tokens_per_day`."""

import asyncio
import logging
import sqlite3
import time
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from datetime import UTC, date, datetime
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from gateway.context import Caller
from gateway.errors import GatewayError, RequestError, StartupError
from gateway.events import Usage
from gateway.utils.database import open_database, transaction

T = TypeVar("T")
logger = logging.getLogger("gateway")

FORMAT_VERSION = 1
WRITE_SECONDS, DAY_SECONDS = 1, 86400
SCHEMA = """CREATE TABLE usage (
    day TEXT, owner TEXT, model TEXT, key TEXT,
    prompt_tokens INTEGER, cached_tokens INTEGER, completion_tokens INTEGER,
    PRIMARY KEY (day, owner, model)
) WITHOUT ROWID"""
ADD = """INSERT INTO usage VALUES (:day, :owner, :model, :key, :prompt, :cached, :completion)
ON CONFLICT DO UPDATE SET key = :key, prompt_tokens = prompt_tokens + :prompt,
    cached_tokens = cached_tokens + :cached, completion_tokens = completion_tokens + :completion"""
SPENT = "SELECT owner, sum(prompt_tokens + completion_tokens) FROM usage WHERE day = ? GROUP BY 1"
REPORT = """SELECT day, key, model, prompt_tokens, cached_tokens, completion_tokens FROM usage
WHERE day >= :since AND (:owner IS NULL OR owner = :owner) ORDER BY day, key, model"""


class Entry(NamedTuple):
    day: str
    owner: str
    """The key's digest."""
    model: str
    key: str | None


def today() -> date:
    return datetime.now(UTC).date()


class Ledger:
    """Only a server opens it. Counts go to its file each second, where other servers see them."""

    def __init__(self) -> None:
        self._db: sqlite3.Connection | None = None
        self._unwritten = defaultdict[Entry, Counter[str]](Counter)
        self._spent = Counter[tuple[str, str]]()  # By day and owner, written or not.
        self._writing = asyncio.Lock()

    @asynccontextmanager
    async def opened(self, path: Path, *, has_budgets: bool) -> AsyncIterator[None]:
        with ThreadPoolExecutor(1, "usage") as self._thread:
            self._db = db = await self._run(lambda: _connect(path, has_budgets=has_budgets))
            await self._write()
            writing = asyncio.create_task(self._keep_writing())
            try:
                yield
            finally:
                async with self._writing:
                    writing.cancel()
                await self._write()
                self._db = None
                self._thread.submit(db.close)

    def add(self, caller: Caller, model: str, usage: Usage) -> None:
        if self._db:
            entry = Entry(str(today()), caller.digest, model, caller.name)
            prompt, completion = max(usage.prompt_tokens, 0), max(usage.completion_tokens, 0)
            cached = max(usage.cached_tokens, 0)
            self._unwritten[entry].update(prompt=prompt, cached=cached, completion=completion)
            self._spent[entry.day, entry.owner] += prompt + completion

    def spent_today(self, caller: Caller) -> int:
        return self._spent[str(today()), caller.digest]

    def require_budget(self, caller: Caller, budget: int) -> None:
        if self.spent_today(caller) >= budget:
            message = f"This key has used its tokens_per_day of {budget}. A day ends at 00:00 UTC."
            left = DAY_SECONDS - time.time() % DAY_SECONDS
            raise RequestError(message, code="insufficient_quota", status=429, retry_after=left)

    async def report(self, since: date, owner: str | None) -> list[dict[str, Any]]:
        """Of one key's digest, or of all."""

        def read() -> list[dict[str, Any]]:
            assert self._db
            rows = self._db.execute(REPORT, {"since": str(since), "owner": owner})
            return [dict(zip((it[0] for it in rows.description), row, strict=True)) for row in rows]

        if not self._db:
            return []
        if not await self._write():
            raise GatewayError("The record of usage cannot be written. See the server's log.")
        return await self._run(read)

    async def _keep_writing(self) -> None:
        while True:
            is_written = await self._write()
            await asyncio.sleep(WRITE_SECONDS if is_written else 30 * WRITE_SECONDS)

    async def _write(self) -> bool:
        """What cannot be written, as on a full disk, is kept for the next time."""

        def write() -> Counter[tuple[str, str]]:
            assert self._db
            with transaction(self._db, "IMMEDIATE" if taken else "DEFERRED"):
                self._db.executemany(ADD, ({**it._asdict(), **taken[it]} for it in taken))
                return Counter({(day, it): n for it, n in self._db.execute(SPENT, (day,))})

        async with self._writing:
            day, taken, self._unwritten = str(today()), self._unwritten, defaultdict(Counter)
            try:
                self._spent = await self._run(write)
            except sqlite3.Error as error:
                logger.warning("The record of usage cannot be written: %s", error)
                for entry, counts in taken.items():
                    self._unwritten[entry].update(counts)
                return False
            for entry, counts in self._unwritten.items():
                self._spent[entry.day, entry.owner] += counts["prompt"] + counts["completion"]
            return True

    async def _run(self, work: Callable[[], T]) -> T:
        return await asyncio.wrap_future(self._thread.submit(work))


def _connect(path: Path | None, *, has_budgets: bool) -> sqlite3.Connection:
    def create(db: sqlite3.Connection, version: int) -> None:
        db.execute(SCHEMA)

    try:
        return open_database(path, b"GWus", FORMAT_VERSION, create)
    except (OSError, sqlite3.Error) as error:
        if has_budgets:
            raise StartupError(f"tokens_per_day needs the file {path}: {error}.") from None
        logger.warning("Usage will be counted only until the server stops. %s: %s", path, error)
    return _connect(None, has_budgets=False)
