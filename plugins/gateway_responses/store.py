"""Keeps responses within their age and size, on a thread of its own."""

import asyncio
import json
import logging
import os
import sqlite3
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import TypeVar

from pydantic_core import to_json

from gateway import GatewayError, StartupError, state_directory, transaction
from gateway_responses.database import connect
from gateway_responses.items import Json, as_listed
from gateway_responses.tables import Item, Tables

T = TypeVar("T")
logger = logging.getLogger("gateway")

MOST_RECALLED_BYTES = 2**24
PURGE_SECONDS = 60
RESERVE_BYTES = 2**22


class Store:
    """Methods that return items raise `OverflowError` past `MOST_RECALLED_BYTES`."""

    def __init__(self, path: str | None, max_age_seconds: float, max_bytes: int) -> None:
        self._is_default = not path
        given = os.path.expanduser(path or state_directory() / "responses.db")
        self._path: Path | None = Path(given).absolute()
        if path == ":memory:" or not (path or max_bytes):
            self._path = None
        self._max_age_seconds, self._max_bytes = max_age_seconds, max_bytes

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[None]:
        with ThreadPoolExecutor(1, "responses") as self._thread:
            self._db = await asyncio.wrap_future(self._thread.submit(self._connect))
            self._tables = Tables(self._db)
            purging = asyncio.create_task(self._keep_purging())
            try:
                yield
            finally:
                purging.cancel()
                self._thread.submit(self._db.close)

    async def add(self, owner: str, inputs: list[Json], response: Json) -> bool:
        """On disk when it returns. False if its share of the store, or the disk, has no room."""

        def add() -> bool:
            self._keep_reserve()
            items = ((item["id"], to_json(item)) for item in as_listed(inputs))
            with transaction(self._db):
                self._tables.add(owner, items, response, time.time() + self._max_age_seconds)
                self._tables.shrink_to(self._max_bytes)
                if not (is_kept := bool(self._tables.response(owner, response["id"]))):
                    self._db.rollback()  # So that it costs nothing of what was there.
            return is_kept

        with suppress(GatewayError):
            return await self._run(add)
        return False

    async def get(self, owner: str, id: str) -> Json | None:
        return await self._read(lambda: self._tables.response(owner, id))

    async def delete(self, owner: str, id: str) -> bool:
        return await self._run(lambda: self._delete(lambda: self._tables.delete(owner, id)))

    async def items_of(self, owner: str, id: str, *, with_output: bool) -> list[Item] | None:
        def read() -> list[Item] | None:
            items = self._tables.conversation(owner, id, with_output=with_output)
            if with_output and sum(len(text) for _, text in items or ()) > MOST_RECALLED_BYTES:
                raise OverflowError
            return items

        return await self._read(read)

    async def find_items(self, owner: str, ids: list[str]) -> dict[str, Json]:
        def find() -> dict[str, Json]:
            found, size = {}, 0
            for id in ids:
                if text := self._tables.latest_item(owner, id):
                    if (size := size + len(text)) > MOST_RECALLED_BYTES:
                        raise OverflowError
                    found[id] = json.loads(text)
            return found

        return await self._read(find)

    def _connect(self) -> sqlite3.Connection:
        try:
            return connect(self._path, self._max_age_seconds)
        except (OSError, sqlite3.Error) as error:
            if not self._is_default:
                raise StartupError(f"its `path`, {self._path}, cannot be used: {error}") from None
            message = "No response will be stored in %s: %s. Set plugins.responses.path."
            logger.warning(message, self._path, error)
        self._path, self._max_bytes = None, 0
        return connect(None)

    async def _keep_purging(self) -> None:
        while True:
            with suppress(GatewayError):
                await self._run(lambda: None)
            await asyncio.sleep(PURGE_SECONDS)

    async def _read(self, work: Callable[[], T]) -> T:
        def read() -> T:
            with transaction(self._db, "DEFERRED"):
                return work()

        return await self._run(read)

    async def _run(self, work: Callable[[], T]) -> T:
        def run() -> T:
            with suppress(sqlite3.OperationalError):  # A file that is read-only can still be read.
                self._delete(lambda: self._tables.expire(time.time()))
            return work()

        try:
            return await asyncio.wrap_future(self._thread.submit(run))
        except (OSError, sqlite3.Error) as error:
            logger.error("The store of responses failed: %s", error)
            raise GatewayError("The store of responses failed. See the server's log.") from None

    def _delete(self, work: Callable[[], T]) -> T:
        """Even that needs room for a journal, which the reserve makes on a full disk."""
        try:
            with transaction(self._db):
                return work()
        except sqlite3.OperationalError:
            if not self._path:
                raise
            Path(f"{self._path}-reserve").unlink(missing_ok=True)
        with transaction(self._db):
            return work()

    def _keep_reserve(self) -> None:
        if not self._path:
            return
        reserve = Path(f"{self._path}-reserve")
        if not reserve.exists() or reserve.stat().st_size < RESERVE_BYTES:
            reserve.touch(0o600)
            reserve.write_bytes(os.urandom(RESERVE_BYTES))  # A file system may compress zeros.
