"""The disk tier: a folder of snapshots for each model, under one limit. Servers may share it."""

import hashlib
import logging
import os
import shutil
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from uuid import uuid4

from gateway.prompt_cache.files import (
    FORMAT_VERSION,
    Deadline,
    read_index,
    read_snapshot,
    write_snapshot,
)
from gateway.prompt_cache.snapshot import Index, Snapshot
from gateway.settings.schema import PromptCacheSettings

logger = logging.getLogger("gateway")

MOST_FILES = 2048
SHARE_OF_DISK = 1 / 4
# A write that has added nothing for this long was killed.
ABANDONED_SECONDS = 60
# How long a running server may still have a deleted request's state in memory.
FORGOTTEN_SECONDS = 90 * 86400


@dataclass(frozen=True, eq=False)
class SnapshotFile:
    index: Index
    size: int
    path: Path


class Disk:
    def __init__(self, settings: PromptCacheSettings) -> None:
        self.root = settings.parent_directory() / f"prompts-v{FORMAT_VERSION}"
        self._settings = settings

    def claim(self) -> None:
        """Makes the folder, for its owner's eyes only. Raises `OSError` if that cannot be."""
        self.root.mkdir(0o700, parents=True, exist_ok=True)
        if (status := self.root.stat()).st_uid != os.geteuid():
            raise PermissionError("another user owns the folder")
        if status.st_mode & 0o077:
            self.root.chmod(0o700)
        # The first format's files need no secret, and nothing else would delete them.
        shutil.rmtree(self.root.with_name("prompts-v1"), ignore_errors=True)

    def forget(self, request_id: str) -> None:
        """Deletes a request's files. Its mark keeps every process from writing more of them."""
        self.claim()
        (mark := self.mark_of(request_id)).parent.mkdir(0o700, exist_ok=True)
        mark.touch(0o600)
        for path in self.root.glob(f"*/{mark.stem}-*.state"):
            path.unlink(missing_ok=True)

    def mark_of(self, request_id: str) -> Path:
        name = hashlib.sha256(request_id.encode()).hexdigest()[:16]
        return self.root / "deleted" / f"{name}.mark"

    def sweep(self, incoming: int = 0) -> bool:
        """Deletes what has expired, and the oldest until `incoming` bytes fit. Says if they do."""
        now, files = time.time(), []
        for path in (*self.root.glob("*/*.state"), *self.root.glob("*/*.partial")):
            with suppress(FileNotFoundError):  # Another server may be sweeping too.
                status, is_whole = path.stat(), path.suffix == ".state"
                oldest = self._settings.max_age_seconds if is_whole else ABANDONED_SECONDS
                if now - status.st_mtime > oldest:
                    path.unlink()
                else:
                    files.append((status.st_mtime, status.st_size, path))
        for mark in self.root.glob("deleted/*.mark"):
            with suppress(FileNotFoundError):
                if now - mark.stat().st_mtime > FORGOTTEN_SECONDS:
                    mark.unlink()
        for folder in self.root.iterdir():
            with suppress(OSError):  # It is not empty.
                if now - folder.stat().st_mtime > ABANDONED_SECONDS:
                    folder.rmdir()
        used = sum(size for _, size, _ in files)
        share = (shutil.disk_usage(self.root).free + used) * SHARE_OF_DISK
        limit = min(self._settings.disk_bytes, share)
        if incoming > limit:
            return False
        files.sort(reverse=True)
        while used + incoming > limit or len(files) >= MOST_FILES:
            _, size, path = files.pop()
            path.unlink(missing_ok=True)
            used -= size
        return True


class Folder:
    """One model's files. `files` is replaced and never changed, so any thread may read it."""

    def __init__(self, disk: Disk, name: str) -> None:
        self.files: dict[Path, SnapshotFile] = {}
        self.deadline = Deadline()
        self._disk, self._path = disk, disk.root / name
        self._is_failing = False

    def scan(self) -> None:
        """Finds what earlier runs and other servers have written, and forgets what has gone."""
        found = {}
        for path in self._path.glob("*.state"):
            with suppress(OSError):
                try:
                    known = self.files.get(path)
                    found[path] = known or SnapshotFile(read_index(path), path.stat().st_size, path)
                except ValueError as error:
                    self.discard(path, error)
        self.files = found

    def write(self, snapshot: Snapshot, request_id: str, outdated: list[Path]) -> None:
        """A failure loses only this snapshot."""
        mark = self._disk.mark_of(request_id)
        partial = self._path / f"{mark.stem}-{uuid4().hex}.partial"
        try:
            if mark.exists():
                return
            self._disk.claim()
            if not self._disk.sweep(snapshot.size):
                raise OSError("it is larger than the room that the disk has for prompts")
            self._path.mkdir(0o700, exist_ok=True)
            with os.fdopen(os.open(partial, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
                write_snapshot(file, snapshot, self.deadline)
            whole = partial.rename(partial.with_suffix(".state"))
            if mark.exists():  # It was deleted meanwhile.
                whole.unlink(missing_ok=True)
            for path in outdated:
                path.unlink(missing_ok=True)
            self._is_failing = False
        except OSError as error:
            level = logging.DEBUG if self._is_failing else logging.WARNING
            logger.log(level, "A prompt was not saved in %s: %s", self._disk.root, error)
            self._is_failing = True
            with suppress(OSError):
                partial.unlink()
        self.scan()

    def read(self, file: SnapshotFile, secret: bytes) -> Snapshot | None:
        try:
            snapshot = read_snapshot(file.path, secret)
        except (FileNotFoundError, MemoryError):
            return None
        except (OSError, ValueError) as error:
            self.discard(file.path, error)
            return None
        with suppress(OSError):
            os.utime(file.path)  # Its age counts from its last use.
        return snapshot

    def discard(self, path: Path, reason: Exception) -> None:
        logger.warning("The saved prompt %s is not used: %s", path, reason)
        with suppress(OSError):
            path.unlink()
