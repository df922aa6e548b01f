"""Keeps batches: the lines that are left of each, and its results."""

import secrets
import sqlite3
import time
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

from pydantic import BaseModel, Field
from pydantic_core import to_json

from gateway import BatchRequest
from gateway_batches.database import Database
from gateway_batches.files import ABANDONED_SECONDS, File, Files, add_chunk, delete_gradually

Json: TypeAlias = dict[str, Any]
NEVER = 2**62
LINES_AT_ONCE = 16
CANCELLED = {"code": "batch_cancelled", "message": "The batch was cancelled before this line ran."}


class Batch(BaseModel):
    id: str
    owner: str
    endpoint: str
    life: int
    """How long it and its results are kept once it has ended, in seconds."""
    input_file_id: str | None = None
    """None for Anthropic's, whose files are not listed either."""
    metadata: dict[str, str] | None = None
    status: Literal[
        "validating", "failed", "in_progress", "completed", "cancelling", "cancelled"
    ] = "validating"
    times: dict[str, int] = Field(default_factory=lambda: {"created": int(time.time())})
    """When it took each status."""
    models: dict[str, str | None] = {}
    """What each name in its lines meant. No server runs it on which one means another model."""
    problems: list[Json] = []
    output_file_id: str = ""
    error_file_id: str = ""
    total: int = 0
    completed: int = 0
    failed: int = 0
    cancelled: int = 0

    @property
    def has_ended(self) -> bool:
        return self.status in ("failed", "completed", "cancelled")

    def become(self, status: Any) -> None:
        self.status, self.times[status] = status, int(time.time())


class Line(NamedTuple):
    number: int
    request: BatchRequest


class Batches:
    def __init__(self, database: Database, files: Files) -> None:
        self._database, self._files = database, files

    async def begin(self, batch: Batch, size: int) -> None:
        """Until it ends, its output's size includes its lines', so they count for its key."""
        output = File.new(batch.owner, f"{batch.id}_output.jsonl", "batch_output", size)
        errors = File.new(batch.owner, f"{batch.id}_error.jsonl", "batch_output")
        batch.output_file_id, batch.error_file_id = output.id, errors.id

        def begin(db: sqlite3.Connection) -> None:
            self._files.require_room(db, batch.owner, size)
            output.insert(db)
            errors.insert(db)
            db.execute("INSERT INTO batches (id, owner) VALUES (?, ?)", (batch.id, batch.owner))
            _save(db, batch)

        await self._database.write(begin, adds=size)

    async def add_lines(self, batch: Batch, requests: Sequence[BatchRequest]) -> list[int]:
        """Returns the places of those whose `custom_id` it has already."""

        def add(db: sqlite3.Connection) -> list[int]:
            query = "INSERT OR IGNORE INTO lines VALUES (NULL, ?, ?, ?, ?)"
            rows = ((batch.id, it.custom_id, it.prefix_key(), to_json(it)) for it in requests)
            return [at for at, row in enumerate(rows) if not db.execute(query, row).rowcount]

        return await self._database.write(add, adds=1)

    async def finish_validating(self, batch: Batch) -> None:
        if batch.problems:
            await delete_gradually(self._database, "lines", "batch", "request", batch.id)
        batch.become("failed" if batch.problems else "in_progress")
        await self._database.write(lambda db: _save(db, batch))

    async def find(self, owner: str, id: str) -> Batch | None:
        return next(iter(await self._where("owner = ? AND id = ?", owner, id)), None)

    async def all_of(self, owner: str) -> list[Batch]:
        return await self._where("owner = ?", owner)

    async def unfinished(self) -> list[Batch]:
        return await self._where("status IN ('in_progress', 'cancelling')")

    async def pending(self, id: str) -> AsyncIterator[Line]:
        """Those that share a prefix come together."""
        query = """SELECT prefix, number, request FROM lines
            WHERE batch = ? AND (prefix, number) > (?, ?) ORDER BY prefix, number LIMIT ?"""
        prefix, number = b"", 0
        while rows := await self._database.rows(query, id, prefix, number, LINES_AT_ONCE):
            for prefix, number, text in rows:  # noqa: B007
                yield Line(number, BatchRequest.model_validate_json(text))

    async def record(self, id: str, results: Sequence[tuple[Line, Json]]) -> None:
        def record(db: sqlite3.Connection, batch: Batch) -> None:
            for line, result in results:
                _record(db, batch, line.number, line.request.custom_id, result)

        await self._change(id, record, adds=1)

    async def cancel(self, id: str) -> Batch:
        def cancel(db: sqlite3.Connection, batch: Batch) -> None:
            if batch.status == "in_progress":
                batch.become("cancelling")

        return await self._change(id, cancel)

    async def finish(self, id: str) -> None:
        """Once no line is running. Each that is left of a cancelled one gets an error."""

        def finish_some(db: sqlite3.Connection, batch: Batch) -> None:
            query = "SELECT number, custom_id FROM lines WHERE batch = ? LIMIT 256"
            left = db.execute(query, (id,)).fetchall()
            if batch.status == "cancelling":
                for number, name in left:
                    _record(db, batch, number, name, {"response": None, "error": CANCELLED})
            if not (left or batch.has_ended):
                batch.become("cancelled" if batch.status == "cancelling" else "completed")

        while (await self._change(id, finish_some)).status == "cancelling":
            pass

    async def delete(self, batch: Batch) -> None:
        await delete_gradually(self._database, "lines", "batch", "request", batch.id)
        for id in (batch.output_file_id, batch.error_file_id):
            await self._files.delete(id)
        deleting = "DELETE FROM batches WHERE id = ?"
        await self._database.write(lambda db: db.execute(deleting, (batch.id,)))

    async def purge(self) -> None:
        query = "SELECT json FROM batches WHERE expires <= ?"
        for [text] in await self._database.rows(query, time.time()):
            await self.delete(Batch.model_validate_json(text))

    async def _where(self, condition: str, *values: object) -> list[Batch]:
        visible = "status != 'validating' AND expires > ?"
        query = f"SELECT json FROM batches WHERE {condition} AND {visible} ORDER BY number"
        rows = await self._database.rows(query, *values, time.time())
        return [Batch.model_validate_json(text) for [text] in rows]

    async def _change(
        self, id: str, change: Callable[[sqlite3.Connection, Batch], None], adds: int = 0
    ) -> Batch:
        def write(db: sqlite3.Connection) -> Batch:
            [text] = db.execute("SELECT json FROM batches WHERE id = ?", (id,)).fetchone()
            batch = Batch.model_validate_json(text)
            if not batch.has_ended:
                change(db, batch)
                _save(db, batch)
            return batch

        return await self._database.write(write, adds=adds)


def _record(db: sqlite3.Connection, batch: Batch, number: int, name: str, result: Json) -> None:
    deleting = "DELETE FROM lines WHERE number = ? AND batch = ?"
    if not db.execute(deleting, (number, batch.id)).rowcount:
        return
    line = {"id": f"batch_req_{secrets.token_hex(16)}", "custom_id": name, **result}
    file = batch.error_file_id if result["error"] else batch.output_file_id
    add_chunk(db, file, to_json(line) + b"\n")
    if not result["response"]:
        batch.cancelled += 1
    elif result["error"]:
        batch.failed += 1
    else:
        batch.completed += 1


def _save(db: sqlite3.Connection, batch: Batch) -> None:
    """Its files expire with it, and are listed once it has ended, if they have lines."""
    now, files = int(time.time()), (batch.output_file_id, batch.error_file_id)
    expires = now + ABANDONED_SECONDS if batch.status == "validating" else NEVER
    if batch.has_ended:
        expires = now + batch.life
        size = "SELECT coalesce(sum(length(data)), 0) FROM chunks WHERE file = files.id"
        db.execute(
            f"UPDATE files SET size = ({size}), created = ? WHERE id IN (?, ?)", (now, *files)
        )
        if batch.input_file_id:
            db.execute("UPDATE files SET is_listed = size > 0 WHERE id IN (?, ?)", files)
    db.execute("UPDATE files SET expires = ? WHERE id IN (?, ?)", (expires, *files))
    values = batch.status, expires, batch.model_dump_json(), batch.id
    db.execute("UPDATE batches SET status = ?, expires = ?, json = ? WHERE id = ?", values)
