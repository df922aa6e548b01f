"""Opens one of the server's SQLite files."""

import sqlite3
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path


def open_database(
    path: Path | None, kind: bytes, version: int, update: Callable[[sqlite3.Connection, int], None]
) -> sqlite3.Connection:
    """Only its owner can read it. Without a path, it is in memory.

    `kind` is four bytes that mark it. `update` gets the version that it has, which is 0 when it is
    new. That runs in one transaction, so a kill leaves the file as it was.
    """
    if path and not path.exists():
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        path.touch(0o600)
    db, mark = sqlite3.connect(path or ":memory:", isolation_level=None), int.from_bytes(kind)
    try:
        db.execute("PRAGMA secure_delete = ON")
        if _version(db, mark, version) != version:
            # A write-ahead log would keep deleted text, and does not work over NFS.
            db.execute("PRAGMA journal_mode = DELETE")
            db.execute("PRAGMA auto_vacuum = INCREMENTAL")
            with transaction(db):
                if (found := _version(db, mark, version)) != version:
                    update(db, found)
                    db.execute(f"PRAGMA application_id = {mark}")
                    db.execute(f"PRAGMA user_version = {version}")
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


def _version(db: sqlite3.Connection, mark: int, newest: int) -> int:
    if not db.execute("SELECT 1 FROM sqlite_master").fetchone():
        return 0
    if db.execute("PRAGMA application_id").fetchone()[0] != mark:
        raise sqlite3.DatabaseError("it is another program's database")
    if (version := int(db.execute("PRAGMA user_version").fetchone()[0])) > newest:
        raise sqlite3.DatabaseError(f"it has format {version}, which needs a newer release")
    return version
