"""Opens the store's file, and brings one of an earlier format up to date."""

import json
import os
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from gateway_responses.tables import SCHEMA, Tables

APPLICATION_ID = int.from_bytes(b"GWrs")
FORMAT_VERSION = 3
USUAL_AGE_SECONDS = 30 * 86400
FORMAT_1_PARTS = {
    "TRIGGER": ("added", "deleted"),
    "INDEX": ("responses_by_owner", "responses_by_age", "items_by_id"),
    "TABLE": ("owners",),
}


def default_path() -> Path:
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return Path(state) / "gateway" / "responses.db"


def connect(path: Path | None, max_age_seconds: float = USUAL_AGE_SECONDS) -> sqlite3.Connection:
    """Earlier formats did not record a response's life. It gets this, or the usual if longer."""
    if path and not path.exists():
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        path.touch(0o600)
    db = sqlite3.connect(path or ":memory:", isolation_level=None)
    try:
        db.execute("PRAGMA secure_delete = ON")
        if _version(db) != FORMAT_VERSION:
            _update(db, max(max_age_seconds, USUAL_AGE_SECONDS))
    except BaseException:
        db.close()
        raise
    return db


@contextmanager
def transaction(db: sqlite3.Connection, kind: str = "IMMEDIATE") -> Iterator[None]:
    """One that writes takes the lock at once, since several servers may share the file."""
    with db:
        db.execute(f"BEGIN {kind}")
        yield


def _version(db: sqlite3.Connection) -> int:
    if not db.execute("SELECT 1 FROM sqlite_master").fetchone():
        return 0
    if db.execute("PRAGMA application_id").fetchone()[0] != APPLICATION_ID:
        raise sqlite3.DatabaseError("it is another program's database")
    if (version := int(db.execute("PRAGMA user_version").fetchone()[0])) > FORMAT_VERSION:
        raise sqlite3.DatabaseError(f"it has format {version}, which needs a newer release")
    return version


def _update(db: sqlite3.Connection, life: float) -> None:
    """In one transaction, so that a kill leaves the file as it was."""
    # Format 1 had a write-ahead log, which keeps deleted text and does not work over NFS.
    db.execute("PRAGMA journal_mode = DELETE")
    with transaction(db):
        if (version := _version(db)) == 0:
            _create(db)
        elif version == 1:
            _migrate_from_1(db, life)
        elif version == 2:
            _migrate_from_2(db, life)
    if version == 1:
        with suppress(sqlite3.OperationalError):  # Without room for a copy, the space is reused.
            db.execute("VACUUM")


def _create(db: sqlite3.Connection) -> None:
    for statement in SCHEMA:
        db.execute(statement)
    db.execute(f"PRAGMA application_id = {APPLICATION_ID}")
    db.execute(f"PRAGMA user_version = {FORMAT_VERSION}")


def _migrate_from_2(db: sqlite3.Connection, life: float) -> None:
    """There a response had its time of creation, and each server applied its own limit to that."""
    db.execute("ALTER TABLE responses RENAME COLUMN created TO expires")
    db.execute("UPDATE responses SET expires = expires + ?", (life,))
    db.execute(f"PRAGMA user_version = {FORMAT_VERSION}")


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
