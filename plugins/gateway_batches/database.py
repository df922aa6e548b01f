"""The one SQLite file that holds files and batches, on a thread of its own."""

import asyncio
import logging
import shutil
import sqlite3
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any, TypeVar

from gateway import GatewayError, open_database, transaction

T = TypeVar("T")
logger = logging.getLogger("gateway")

FORMAT_VERSION = 1
RESERVE_BYTES = 2**26  # Left free on the disk, since even a deletion needs room for a journal.
# A file's content is its chunks, in order. A batch's result is one chunk, added in the transaction
# that deletes its line, so each line is answered once whenever the server dies.
SCHEMA = (
    """CREATE TABLE files (
        number INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT UNIQUE, owner TEXT, name TEXT,
        purpose TEXT, size INTEGER, created INTEGER, expires INTEGER, is_listed INTEGER)""",
    "CREATE INDEX files_by_owner ON files (owner)",
    "CREATE TABLE chunks (number INTEGER PRIMARY KEY, file TEXT, data BLOB)",
    "CREATE INDEX chunks_by_file ON chunks (file)",
    """CREATE TABLE batches (
        number INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT UNIQUE, owner TEXT, status TEXT,
        expires INTEGER, json TEXT)""",
    "CREATE INDEX batches_by_owner ON batches (owner)",
    "CREATE INDEX batches_by_status ON batches (status)",
    """CREATE TABLE lines (
        number INTEGER PRIMARY KEY, batch TEXT, custom_id TEXT, prefix BLOB, request BLOB,
        UNIQUE (batch, custom_id))""",
    "CREATE INDEX lines_by_prefix ON lines (batch, prefix)",
)


class Database:
    """The file is made when something is first stored."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._db: sqlite3.Connection | None = None

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[None]:
        with ThreadPoolExecutor(1, "batches") as self._thread:
            try:
                yield
            finally:
                if self._db:
                    self._thread.submit(self._db.close)

    async def rows(self, query: str, *values: object) -> list[Any]:
        if not self.path.exists():
            return []
        return await self._run(lambda db: db.execute(query, values).fetchall())

    async def write(self, work: Callable[[sqlite3.Connection], T], *, adds: int = 0) -> T:
        """In one transaction. It is refused if the disk has no room for what it `adds`."""

        def write(db: sqlite3.Connection) -> T:
            if adds and shutil.disk_usage(self.path).free < adds + RESERVE_BYTES:
                raise _full()
            with transaction(db):
                return work(db)

        return await self._run(write)

    async def shrink(self) -> None:
        """Gives the space of what was deleted back to the disk, a little at a time."""
        while await self.rows("SELECT 1 FROM pragma_freelist_count WHERE freelist_count"):
            await self._run(lambda db: db.executescript("PRAGMA incremental_vacuum(1024)"))

    async def _run(self, work: Callable[[sqlite3.Connection], T]) -> T:
        def run() -> T:
            self._db = self._db or open_database(self.path, b"GWfb", FORMAT_VERSION, _create)
            return work(self._db)

        try:
            return await asyncio.wrap_future(self._thread.submit(run))
        except (OSError, sqlite3.Error) as error:
            if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_FULL:
                raise _full() from None
            logger.error("The store of files and batches, %s, failed: %s", self.path, error)
            raise GatewayError("The store of files failed. See the server's log.") from None


def _create(db: sqlite3.Connection, version: int) -> None:
    for statement in SCHEMA:
        db.execute(statement)


def _full() -> GatewayError:
    message = "The server's disk is full. Nothing has been lost. Delete files, or try again later."
    return GatewayError(message, code="storage_full", status=507)
