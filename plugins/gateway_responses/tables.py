"""The store's tables. A conversation is a path in a tree of links, so each item is kept once."""

import hashlib
import json
import sqlite3
from collections.abc import Iterable
from typing import TypeAlias

from pydantic_core import to_json

from gateway_responses.items import Json

Item: TypeAlias = tuple[str, bytes]
"""Its id and its JSON."""

# A row's ids, and its entries in the indexes.
ROW_BYTES, LINK_BYTES = 200, 50
SCHEMA = [
    # Its last link is that of its last output item, and its JSON has no output.
    """CREATE TABLE responses (
        number INTEGER PRIMARY KEY, id TEXT UNIQUE, owner TEXT, expires REAL,
        last INTEGER, outputs INTEGER, json BLOB
    )""",
    "CREATE INDEX responses_by_owner ON responses (owner)",
    "CREATE INDEX responses_by_age ON responses (expires)",
    "CREATE INDEX responses_by_last ON responses (last)",
    # The parent of a conversation's first link is 0.
    """CREATE TABLE links (
        number INTEGER PRIMARY KEY, parent INTEGER, item INTEGER, UNIQUE (parent, item)
    )""",
    "CREATE INDEX links_by_item ON links (item)",
    # Clients may give two items one id. The higher rank was then used last.
    """CREATE TABLE items (
        number INTEGER PRIMARY KEY, owner TEXT, id TEXT, digest BLOB UNIQUE, rank INTEGER, json BLOB
    )""",
    "CREATE INDEX items_by_id ON items (owner, id, rank)",
    "CREATE TABLE owners (owner TEXT PRIMARY KEY, size INTEGER)",
]
PATH = """WITH RECURSIVE path (parent, item, depth) AS (
    SELECT parent, item, 1 FROM links WHERE number = ?1
    UNION ALL
    SELECT links.parent, links.item, depth + 1 FROM links JOIN path ON number = path.parent
    WHERE depth != ?2
) SELECT id, json FROM path JOIN items ON number = item ORDER BY depth DESC"""
LATEST = "FROM items WHERE owner = ? AND id = ? ORDER BY rank DESC LIMIT 1"
UNUSED_LINK = """SELECT parent, item FROM links WHERE number = ?1
    AND NOT EXISTS (SELECT 1 FROM links WHERE parent = ?1)
    AND NOT EXISTS (SELECT 1 FROM responses WHERE last = ?1)"""
UNUSED_ITEM = """SELECT length(json) FROM items WHERE number = ?1
    AND NOT EXISTS (SELECT 1 FROM links WHERE item = ?1)"""
# The key that has the most loses its oldest, so that no key can push out another's few.
NEXT_TO_EVICT = """number = (
    SELECT min(number) FROM responses
    WHERE owner = (SELECT owner FROM owners ORDER BY size DESC LIMIT 1)
)"""


class Tables:
    """Its callers hold the transaction."""

    def __init__(self, db: sqlite3.Connection) -> None:
        self._run = db.execute

    def add(self, owner: str, inputs: Iterable[Item], response: Json, expires: float) -> None:
        outputs = [(item["id"], to_json(item)) for item in response["output"]]
        last = 0
        for item in (*inputs, *outputs):
            last = self._link(owner, last, self._item(owner, *item))
        text = to_json(response | {"output": None})
        values = response["id"], owner, expires, last, len(outputs), text
        self._run("INSERT INTO responses VALUES (NULL, ?, ?, ?, ?, ?, ?)", values)
        self._charge(owner, len(text) + ROW_BYTES)

    def response(self, owner: str, id: str) -> Json | None:
        query = "SELECT last, outputs, json FROM responses WHERE owner = ? AND id = ?"
        for last, outputs, text in self._run(query, (owner, id)).fetchall():
            items = self._run(PATH, (last, outputs)).fetchall() if outputs else []
            return {**json.loads(text), "output": [json.loads(it) for _, it in items]}
        return None

    def conversation(self, owner: str, id: str, *, with_output: bool) -> list[Item] | None:
        query = "SELECT last, outputs FROM responses WHERE owner = ? AND id = ?"
        for last, outputs in self._run(query, (owner, id)).fetchall():
            items = self._run(PATH, (last, 0)).fetchall()
            return items if with_output else items[: len(items) - outputs]
        return None

    def latest_item(self, owner: str, id: str) -> bytes | None:
        row = self._run(f"SELECT json {LATEST}", (owner, id)).fetchone()
        return row[0] if row else None

    def delete(self, owner: str, id: str) -> bool:
        return self._delete("owner = ? AND id = ?", owner, id)

    def expire(self, now: float) -> None:
        self._delete("expires <= ?", now)

    def shrink_to(self, max_bytes: int) -> None:
        while self._run("SELECT total(size) FROM owners").fetchone()[0] > max_bytes:
            if not self._delete(NEXT_TO_EVICT):
                return

    def _item(self, owner: str, id: str, text: bytes) -> int:
        digest = hashlib.sha256(owner.encode() + text).digest()[:16]
        query = f"SELECT number, rank, digest {LATEST}"
        number, rank, latest = self._run(query, (owner, id)).fetchone() or (0, 0, None)
        if latest == digest:
            return int(number)
        if not self._run("UPDATE items SET rank = ? WHERE digest = ?", (rank + 1, digest)).rowcount:
            values = owner, id, digest, rank + 1, text
            self._run("INSERT INTO items VALUES (NULL, ?, ?, ?, ?, ?)", values)
            self._charge(owner, len(text) + ROW_BYTES)
        return int(self._run(query, (owner, id)).fetchone()[0])

    def _link(self, owner: str, parent: int, item: int) -> int:
        if self._run("INSERT OR IGNORE INTO links VALUES (NULL, ?, ?)", (parent, item)).rowcount:
            self._charge(owner, LINK_BYTES)
        query = "SELECT number FROM links WHERE parent = ? AND item = ?"
        return int(self._run(query, (parent, item)).fetchone()[0])

    def _delete(self, condition: str, *values: object) -> bool:
        """With the links and items that no other response has."""
        query = f"SELECT number, owner, last, length(json) FROM responses WHERE {condition}"
        for number, owner, link, size in (found := self._run(query, values).fetchall()):
            self._run("DELETE FROM responses WHERE number = ?", (number,))
            freed, at = size + ROW_BYTES, link
            while unused := self._run(UNUSED_LINK, (at,)).fetchone():
                self._run("DELETE FROM links WHERE number = ?", (at,))
                at, item = unused
                freed += LINK_BYTES
                for (length,) in self._run(UNUSED_ITEM, (item,)).fetchall():
                    self._run("DELETE FROM items WHERE number = ?", (item,))
                    freed += length + ROW_BYTES
            self._charge(owner, -freed)
        return bool(found)

    def _charge(self, owner: str, size: int) -> None:
        self._run(
            "INSERT INTO owners VALUES (?1, ?2) ON CONFLICT (owner) DO UPDATE SET size = size + ?2",
            (owner, size),
        )
