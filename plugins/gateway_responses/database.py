"""Opens the store's file, and brings one of an earlier format up to date."""

import json
import sqlite3
from contextlib import suppress
from pathlib import Path

from gateway import open_database
from gateway_responses.tables import SCHEMA, Tables

FORMAT_VERSION = 3
USUAL_AGE_SECONDS = 30 * 86400
FORMAT_1_PARTS = {
    "TRIGGER": ("added", "deleted"),
    "INDEX": ("responses_by_owner", "responses_by_age", "items_by_id"),
    "TABLE": ("owners",),
}


def connect(path: Path | None, max_age_seconds: float = USUAL_AGE_SECONDS) -> sqlite3.Connection:
    """Earlier formats did not record a response's life. It gets this, or the usual if longer."""
    life, found = max(max_age_seconds, USUAL_AGE_SECONDS), set[int]()

    def update(db: sqlite3.Connection, version: int) -> None:
        found.add(version)
        if version == 0:
            _create(db)
        elif version == 1:
            _migrate_from_1(db, life)
        else:
            _migrate_from_2(db, life)

    db = open_database(path, b"GWrs", FORMAT_VERSION, update)
    if 1 in found:
        with suppress(sqlite3.OperationalError):  # Without room for a copy, the space is reused.
            db.execute("VACUUM")
    return db


def _create(db: sqlite3.Connection) -> None:
    for statement in SCHEMA:
        db.execute(statement)


def _migrate_from_2(db: sqlite3.Connection, life: float) -> None:
    """There a response had its time of creation, and each server applied its own limit to that."""
    db.execute("ALTER TABLE responses RENAME COLUMN created TO expires")
    db.execute("UPDATE responses SET expires = expires + ?", (life,))


def _migrate_from_1(db: sqlite3.Connection, life: float) -> None:
    """There each response had its own copy of its conversation."""
    for kind, names in FORMAT_1_PARTS.items():
        for name in names:
            db.execute(f"DROP {kind} {name}")
    db.execute("ALTER TABLE items RENAME TO old_items")
    db.execute("ALTER TABLE responses RENAME TO old_responses")
    _create(db)
    responses = "SELECT number, owner, created, json FROM old_responses ORDER BY number"
    inputs = "SELECT id, json FROM old_items WHERE response = ? AND NOT is_output ORDER BY rowid"
    for number, owner, created, text in db.execute(responses):
        Tables(db).add(owner, db.execute(inputs, (number,)), json.loads(text), created + life)
    db.execute("DROP TABLE old_items")
    db.execute("DROP TABLE old_responses")
