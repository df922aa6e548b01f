"""Keeps each key's files, within its share and until they expire."""

import asyncio
import secrets
import sqlite3
import time
from collections.abc import AsyncIterator
from typing import IO, NamedTuple

from gateway import RequestError
from gateway_batches.database import Database

CHUNK_BYTES = 2**20
MOST_FILES = 10_000
# What a request was still storing when its server died is deleted after this long.
ABANDONED_SECONDS = 3600
COLUMNS = "id, owner, name, purpose, size, created, expires, is_listed"
VISIBLE = "owner = ? AND is_listed AND expires > ?"


class File(NamedTuple):
    id: str
    owner: str
    name: str
    purpose: str
    size: int
    created: int
    expires: int
    is_listed: bool = False

    @classmethod
    def new(cls, owner: str, name: str, purpose: str, size: int = 0) -> "File":
        """It is not listed yet."""
        now = int(time.time())
        id = f"file-{secrets.token_hex(16)}"
        return cls(id, owner, name, purpose, size, now, now + ABANDONED_SECONDS)

    def insert(self, db: sqlite3.Connection) -> None:
        db.execute(f"INSERT INTO files ({COLUMNS}) VALUES (?, ?, ?, ?, ?, ?, ?, ?)", self)


class Files:
    def __init__(self, database: Database, bytes_per_key: int) -> None:
        self._database, self._bytes_per_key = database, bytes_per_key

    def require_room(self, db: sqlite3.Connection, owner: str, size: int) -> None:
        query = "SELECT count(*), total(size) FROM files WHERE owner = ? AND size AND expires > ?"
        count, used = db.execute(query, (owner, time.time())).fetchone()
        if used + size > self._bytes_per_key:
            limit = f"plugins.batches.bytes_per_key of {self._bytes_per_key}"
        elif count >= MOST_FILES:
            limit = f"limit of {MOST_FILES} files"
        else:
            return
        message = f"With this, the key's files would be over this server's {limit}. Delete some."
        raise RequestError(message, code="limit_exceeded")

    async def add(self, file: File, content: IO[bytes], seconds: int) -> File:
        """A chunk at a time, so that it holds up nothing else."""

        def begin(db: sqlite3.Connection) -> None:
            self.require_room(db, file.owner, file.size)
            file.insert(db)

        expires = file.created + seconds
        try:
            await self._database.write(begin, adds=file.size)
            while data := await asyncio.to_thread(content.read, CHUNK_BYTES):
                await self._database.write(lambda db: add_chunk(db, file.id, data), adds=len(data))
            listing = "UPDATE files SET is_listed = 1, expires = ? WHERE id = ?"
            await self._database.write(lambda db: db.execute(listing, (expires, file.id)))
        except BaseException:
            await asyncio.shield(self.delete(file.id))
            raise
        return file._replace(expires=expires, is_listed=True)

    async def find(self, owner: str, id: str) -> File | None:
        query = f"SELECT {COLUMNS} FROM files WHERE {VISIBLE} AND id = ?"
        rows = await self._database.rows(query, owner, time.time(), id)
        return File(*rows[0]) if rows else None

    async def all_of(self, owner: str) -> list[File]:
        query = f"SELECT {COLUMNS} FROM files WHERE {VISIBLE} ORDER BY number"
        return [File(*row) for row in await self._database.rows(query, owner, time.time())]

    async def chunks(self, id: str) -> AsyncIterator[list[bytes]]:
        """About a megabyte at a time."""
        later = "FROM chunks WHERE file = ? AND number > ?"
        sizes = f"SELECT number, length(data) {later} ORDER BY number LIMIT 1024"
        contents = f"SELECT data {later} AND number <= ? ORDER BY number"
        after = 0
        while rows := await self._database.rows(sizes, id, after):
            last = last_within_a_chunk(rows)
            yield [data for [data] in await self._database.rows(contents, id, after, last)]
            after = last
        if not await self._database.rows("SELECT 1 FROM files WHERE id = ? AND expires", id):
            raise RequestError("The file was deleted while it was being read.", status=404)

    async def content(self, id: str) -> AsyncIterator[bytes]:
        async for chunks in self.chunks(id):
            yield b"".join(chunks)

    async def delete(self, id: str) -> None:
        """It is gone at once. If the server dies here, the next purge frees the rest."""
        expiring = "UPDATE files SET expires = 0 WHERE id = ?"
        await self._database.write(lambda db: db.execute(expiring, (id,)))
        await delete_gradually(self._database, "chunks", "file", "data", id)
        await self._database.write(lambda db: db.execute("DELETE FROM files WHERE id = ?", (id,)))
        await self._database.shrink()

    async def purge(self) -> None:
        for [id] in await self._database.rows(
            "SELECT id FROM files WHERE expires <= ?", time.time()
        ):
            await self.delete(id)


def add_chunk(db: sqlite3.Connection, file: str, data: bytes) -> None:
    db.execute("INSERT INTO chunks (file, data) VALUES (?, ?)", (file, data))


def last_within_a_chunk(rows: list[tuple[int, int]]) -> int:
    """From numbers with their sizes, the number at which they reach a chunk's size."""
    total = 0
    for number, size in rows:
        if (total := total + size) >= CHUNK_BYTES:
            return number
    return rows[-1][0]


async def delete_gradually(database: Database, table: str, key: str, data: str, id: str) -> None:
    """Each transaction is small, so that its journal fits on a disk that is nearly full."""

    def delete_some(db: sqlite3.Connection) -> bool:
        query = f"SELECT number, length({data}) FROM {table} WHERE {key} = ? LIMIT 1024"
        if rows := sorted(db.execute(query, (id,))):
            last = last_within_a_chunk(rows)
            numbers = ((number,) for number, _ in rows if number <= last)
            db.executemany(f"DELETE FROM {table} WHERE number = ?", numbers)
        return bool(rows)

    while await database.write(delete_some):
        pass
