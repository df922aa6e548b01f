"""Keeps responses in SQLite. Each has its own copy of its conversation, so any one can go."""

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

from gateway import GatewayError, StartupError
from gateway_responses.items import Json, as_listed

T = TypeVar("T")
logger = logging.getLogger("gateway")

APPLICATION_ID = int.from_bytes(b"GWrs")
FORMAT_VERSION = 1
MOST_RECALLED_BYTES = 2**24
ROW_BYTES = 200  # Its ids and its entries in the indexes.
PURGE_SECONDS = 60
SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE responses (
    number INTEGER PRIMARY KEY, id TEXT UNIQUE, owner TEXT, created REAL, size INTEGER, json BLOB
);
CREATE INDEX responses_by_owner ON responses (owner);
CREATE INDEX responses_by_age ON responses (created);
CREATE TABLE items (
    response INTEGER REFERENCES responses ON DELETE CASCADE,
    owner TEXT, id TEXT, is_output INTEGER, json BLOB
);
CREATE INDEX items_by_response ON items (response);
CREATE INDEX items_by_id ON items (owner, id, response);
CREATE TABLE owners (owner TEXT PRIMARY KEY, size INTEGER);
CREATE TRIGGER added AFTER INSERT ON responses BEGIN
    INSERT INTO owners VALUES (new.owner, new.size)
    ON CONFLICT (owner) DO UPDATE SET size = size + new.size;
END;
CREATE TRIGGER deleted AFTER DELETE ON responses BEGIN
    UPDATE owners SET size = size - old.size WHERE owner = old.owner;
END;
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""
ONE = "FROM responses WHERE owner = ? AND id = ? AND created > ?"
# The key that has the most loses its oldest, so that no key can push out another's few.
EVICT = """DELETE FROM responses WHERE number = (
    SELECT min(number) FROM responses
    WHERE owner = (SELECT owner FROM owners ORDER BY size DESC LIMIT 1)
)"""
LATEST_ITEM = """SELECT items.json FROM items JOIN responses ON number = response
    WHERE items.owner = ? AND items.id = ? AND created > ? ORDER BY response DESC LIMIT 1"""


class Store:
    """Methods that return items raise `OverflowError` past `MOST_RECALLED_BYTES`."""

    def __init__(self, path: str | None, max_age_seconds: float, max_bytes: int) -> None:
        self._path = Path(os.path.expanduser(path)).absolute() if path else None
        self._max_age_seconds, self._max_bytes = max_age_seconds, max_bytes

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[None]:
        with ThreadPoolExecutor(1, "responses") as self._thread:
            try:
                self._db = await asyncio.wrap_future(self._thread.submit(_connect, self._path))
            except (OSError, sqlite3.Error) as error:
                raise StartupError(f"its `path`, {self._path}, cannot be used: {error}") from None
            purging = asyncio.create_task(self._keep_purging())
            try:
                yield
            finally:
                purging.cancel()
                self._thread.submit(self._db.close)

    async def add(self, owner: str, inputs: list[Json], response: Json) -> bool:
        """On disk when it returns. False if it is larger than its share of the store."""

        def add() -> bool:
            groups = (as_listed(inputs), response["output"])
            rows = [(it["id"], at, to_json(it)) for at, items in enumerate(groups) for it in items]
            whole = to_json(response)
            size = len(whole) + ROW_BYTES + sum(len(row[2]) + ROW_BYTES for row in rows)
            self._expire()
            values = response["id"], owner, time.time(), size, whole
            insert = "INSERT INTO responses VALUES (NULL, ?, ?, ?, ?, ?)"
            number = self._db.execute(insert, values).lastrowid
            insert = "INSERT INTO items VALUES (?, ?, ?, ?, ?)"
            self._db.executemany(insert, ((number, owner, *row) for row in rows))
            self._evict()
            if not self._db.execute(f"SELECT 1 {ONE}", (owner, response["id"], 0)).fetchone():
                self._db.rollback()  # So that it costs nothing of what was there.
                return False
            return True

        return await self._transaction(add)

    async def get(self, owner: str, id: str) -> Json | None:
        def get() -> Json | None:
            row = self._db.execute(f"SELECT json {ONE}", (owner, id, self._oldest)).fetchone()
            return json.loads(row[0]) if row else None

        return await self._transaction(get)

    async def delete(self, owner: str, id: str) -> bool:
        values = owner, id, self._oldest
        return await self._transaction(
            lambda: self._db.execute(f"DELETE {ONE}", values).rowcount > 0
        )

    async def items_of(
        self, owner: str, id: str, *, with_output: bool
    ) -> list[tuple[str, bytes]] | None:
        """The id and the JSON of each."""

        def read() -> list[tuple[str, bytes]] | None:
            row = self._db.execute(f"SELECT number {ONE}", (owner, id, self._oldest)).fetchone()
            if not row:
                return None
            query = (
                "SELECT id, json FROM items WHERE response = ? AND is_output <= ? ORDER BY rowid"
            )
            items = self._db.execute(query, (row[0], with_output)).fetchall()
            if with_output and sum(len(text) for _, text in items) > MOST_RECALLED_BYTES:
                raise OverflowError
            return items

        return await self._transaction(read)

    async def find_items(self, owner: str, ids: list[str]) -> dict[str, Json]:
        def find() -> dict[str, Json]:
            found, size = {}, 0
            for id in ids:
                if row := self._db.execute(LATEST_ITEM, (owner, id, self._oldest)).fetchone():
                    if (size := size + len(row[0])) > MOST_RECALLED_BYTES:
                        raise OverflowError
                    found[id] = json.loads(row[0])
            return found

        return await self._transaction(find)

    @property
    def _oldest(self) -> float:
        return time.time() - self._max_age_seconds

    def _expire(self) -> None:
        self._db.execute("DELETE FROM responses WHERE created <= ?", (self._oldest,))

    def _evict(self) -> None:
        total = "SELECT total(size) FROM owners"
        while self._db.execute(total).fetchone()[0] > self._max_bytes:
            self._db.execute(EVICT)

    async def _keep_purging(self) -> None:
        while True:
            with suppress(GatewayError):
                await self._transaction(self._expire)
            await asyncio.sleep(PURGE_SECONDS)

    async def _transaction(self, work: Callable[[], T]) -> T:
        def run() -> T:
            with self._db:
                return work()

        try:
            return await asyncio.wrap_future(self._thread.submit(run))
        except sqlite3.Error as error:
            logger.error("The store of responses failed: %s", error)
            raise GatewayError("The store of responses failed. See the server's log.") from None


def _connect(path: Path | None) -> sqlite3.Connection:
    if path and not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(0o600)
    db = sqlite3.connect(path or ":memory:")
    try:
        if not db.execute("SELECT 1 FROM sqlite_master").fetchone():
            db.executescript(SCHEMA)
        kind, version = (
            db.execute(f"PRAGMA {it}").fetchone()[0] for it in ("application_id", "user_version")
        )
        if kind != APPLICATION_ID:
            raise sqlite3.DatabaseError("it is another program's database")
        if version != FORMAT_VERSION:
            raise sqlite3.DatabaseError(f"it has format {version}, which needs a newer release")
        for pragma in (
            "journal_mode = WAL",
            "synchronous = FULL",
            "foreign_keys = ON",
            "secure_delete = ON",
        ):
            db.execute(f"PRAGMA {pragma}")
    except sqlite3.Error:
        db.close()
        raise
    return db
