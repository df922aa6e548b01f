"""One model's snapshots, in memory and on disk. The engine's thread never waits for the disk."""

import threading
import time
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias
from weakref import WeakSet, WeakValueDictionary

from gateway.decoding.arrays import CacheKeys
from gateway.generation import CacheScope
from gateway.prompt_cache.disk import Folder, SnapshotFile
from gateway.prompt_cache.snapshot import Index, PrefixHasher, Snapshot

if TYPE_CHECKING:
    from gateway.prompt_cache.cache import SnapshotCache

SAVING_SECONDS = 10
"""How long an unload or an exit may spend on writing snapshots."""
MOST_IN_MEMORY = 512
MOST_CHECKPOINTS_IN_A_FILE = 6


@dataclass(eq=False)
class SnapshotInMemory:
    snapshot: Snapshot
    written_as: str | None
    outdated: list[Path]
    """The files of its conversation's earlier turns, which go once it is written."""
    used_at: float = field(default_factory=time.monotonic)

    @property
    def index(self) -> Index:
        return self.snapshot.index

    @property
    def size(self) -> int:
        return self.snapshot.size


Entry: TypeAlias = SnapshotInMemory | SnapshotFile


class SnapshotStore:
    def __init__(self, cache: "SnapshotCache", fingerprint: str, folder: Folder | None) -> None:
        self.cache = cache
        self.checkpoint_bytes = 0
        """What the checkpoints in its model's KV cache take."""
        self._fingerprint, self._folder = fingerprint, folder
        self._in_memory: tuple[SnapshotInMemory, ...] = ()  # Replaced, so reading needs no lock.
        self._changing, self._writing = threading.Lock(), threading.RLock()
        self._reads = WeakValueDictionary[Path, Future[Snapshot | None]]()
        self._unusable = WeakSet[Entry]()

    @property
    def size(self) -> int:
        return sum(each.size for each in self._in_memory)

    def gauges(self) -> dict[str, int]:
        return {
            "saved_memory_bytes": self.size + self.checkpoint_bytes,
            "saved_disk_bytes": sum(file.size for file in self._files()),
        }

    def hasher(self, tokens: CacheKeys, scope: CacheScope) -> PrefixHasher:
        return PrefixHasher(tokens, scope, self._fingerprint)

    def find(self, hasher: PrefixHasher, longer_than: int) -> tuple[Entry, int] | None:
        """The entry that serves the longest prefix, and that length. Memory wins a tie."""
        best = None
        for entry in list[Entry]([*self._in_memory, *self._files()]):
            if (length := entry.index.match(hasher, longer_than)) and entry not in self._unusable:
                best, longer_than = (entry, length), length
        return best

    def add(self, snapshot: Snapshot, hasher: PrefixHasher, *, written_as: str | None) -> None:
        def is_an_earlier_turn(entry: Entry) -> bool:
            stable_length = entry.index.stable_length
            return (
                stable_length <= snapshot.index.stable_length
                and entry.index.match(hasher, stable_length - 1) > 0
            )

        outdated = [file.path for file in self._files() if is_an_earlier_turn(file)]
        with self._changing:
            others = [each for each in self._in_memory if not is_an_earlier_turn(each)]
            entry = SnapshotInMemory(snapshot, written_as, outdated)
            self._in_memory = (*others, entry)[-2 * MOST_IN_MEMORY :]
        self.cache.note_change()

    def fetch(self, entry: Entry, hasher: PrefixHasher) -> Future[Snapshot | None]:
        """A file is read on another thread, once for all who want it. None is a miss."""
        future = Future[Snapshot | None]()
        if isinstance(entry, SnapshotInMemory):
            entry.used_at = time.monotonic()
            future.set_result(entry.snapshot)
        elif under_way := self._reads.get(entry.path):
            return under_way
        elif self.cache.has_room(entry.size):
            self._reads[entry.path] = future
            arguments = entry, hasher.secret(), future
            threading.Thread(target=self._read, args=arguments, daemon=True).start()
        else:
            future.set_result(None)
        return future

    def reject(self, entry: Entry) -> None:
        """It is not offered again."""
        self._unusable.add(entry)

    def oldest_use(self) -> float | None:
        return min((each.used_at for each in self._in_memory), default=None)

    def drop_oldest(self) -> int:
        """Returns the bytes that this frees."""
        if not (oldest := self._oldest()):
            return 0
        self._remove(oldest)
        return oldest.size

    def spill_oldest(self) -> None:
        with self._writing:
            if oldest := self._oldest():
                self._spill(oldest)

    def scan(self) -> None:
        with self._writing:
            while len(self._in_memory) > MOST_IN_MEMORY:
                self.spill_oldest()
            if self._folder:
                self._folder.scan()

    def stop_writing_after(self, seconds: float) -> None:
        if self._folder:
            self._folder.deadline.at = time.monotonic() + seconds

    @property
    def can_write(self) -> bool:
        return self._folder is not None and not self._folder.deadline.has_passed

    def spill_newest(self) -> bool:
        """Says whether there was one."""
        with self._writing:
            newest = max(self._in_memory, key=lambda each: each.used_at, default=None)
            if newest:
                self._spill(newest)
        return newest is not None

    def _spill(self, entry: SnapshotInMemory) -> None:
        """It stays in memory until its file can be found."""
        if self._folder and self.can_write and entry.written_as is not None:
            snapshot = entry.snapshot.with_at_most(MOST_CHECKPOINTS_IN_A_FILE)
            self._folder.write(snapshot, entry.written_as, entry.outdated)
        self._remove(entry)

    def _read(self, file: SnapshotFile, secret: bytes, future: Future[Snapshot | None]) -> None:
        future.set_result(self._folder.read(file, secret) if self._folder else None)

    def _files(self) -> list[SnapshotFile]:
        return list(self._folder.files.values()) if self._folder else []

    def _oldest(self) -> SnapshotInMemory | None:
        return min(self._in_memory, key=lambda each: each.used_at, default=None)

    def _remove(self, entry: SnapshotInMemory) -> None:
        with self._changing:
            self._in_memory = tuple(each for each in self._in_memory if each is not entry)
