"""All models' snapshots under one limit on memory, and the thread that moves them to disk."""

import logging
import re
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from hashlib import sha256

from gateway.prompt_cache.disk import Disk, Folder
from gateway.prompt_cache.secret import read_secret
from gateway.prompt_cache.store import SnapshotStore
from gateway.settings.schema import PromptCacheSettings
from gateway.utils.free_memory import host_memory

logger = logging.getLogger("gateway")

SHARE_OF_MEMORY = 1 / 4
# Saved state leaves this much memory free, and waits for the disk with at most this much.
MARGIN_BYTES, BACKLOG_BYTES = 2**29, 2**31
POLL_SECONDS, SWEEP_SECONDS = 2, 60


class SnapshotCache:
    def __init__(self, settings: PromptCacheSettings) -> None:
        usual = int(host_memory().total * SHARE_OF_MEMORY)
        self._limit = usual if settings.memory_bytes is None else settings.memory_bytes
        self._disk = Disk(settings) if settings.disk else None
        self._stores: tuple[SnapshotStore, ...] = ()
        self._opening = threading.Lock()
        self._changed = threading.Event()
        self._thread: threading.Thread | None = None

    @contextmanager
    def open(self, name: str, fingerprint: str | None) -> Iterator[SnapshotStore]:
        """A loaded model's store. Without a fingerprint, it has no files."""
        secret = self._claim_disk(name) if fingerprint else None
        seed = repr((fingerprint, secret))
        store = SnapshotStore(self, seed, self._folder(name, seed) if secret else None)
        with self._opening:
            self._stores += (store,)
            if not self._thread:
                self._thread = threading.Thread(target=self._run, name="gateway-disk", daemon=True)
                self._thread.start()
        try:
            yield store
        finally:
            with self._opening:
                self._stores = tuple(each for each in self._stores if each is not store)
                ending = None if self._stores else self._thread
            self.note_change()
            if ending:
                ending.join(POLL_SECONDS)  # It goes on if another model has opened meanwhile.

    def has_room(self, size: int) -> bool:
        """For a new snapshot. If memory is short, older ones make way for it."""
        if self._used() > self._limit + BACKLOG_BYTES:
            return False
        lacking = size - self._spare()
        if lacking > sum(store.size for store in self._stores):
            return False
        while lacking > 0 and (store := self._with_the_oldest()):
            lacking -= store.drop_oldest()
        return lacking <= 0

    def checkpoint_allowance(self, store: SnapshotStore) -> int:
        """The checkpoints in all KV caches may take half of the limit."""
        others = sum(each.checkpoint_bytes for each in self._stores if each is not store)
        return min(self._limit // 2 - others, store.checkpoint_bytes + self._spare())

    def make_way(self) -> None:
        """For a model that is about to load, and whose size is not known."""
        self._shrink(host_memory().total // 2)

    def forget(self, request_id: str) -> None:
        if self._disk:
            self._disk.forget(request_id)

    def note_change(self) -> None:
        self._changed.set()

    def _shrink(self, wanted: int) -> None:
        """Moves the oldest snapshots to disk until the limit holds, and `wanted` bytes are free."""
        while store := self._with_the_oldest():
            if self._used() <= self._limit and self._spare() >= wanted:
                return
            store.spill_oldest()

    def _claim_disk(self, name: str) -> str | None:
        """Returns the secret of its files."""
        if not (disk := self._disk):
            return None
        try:
            disk.claim()
            secret = read_secret()
        except OSError as error:
            logger.warning("Prompts are not saved in %s: %s", disk.root, error)
            return None
        logger.info(
            "%s saves prompts in %s. To turn this off, set prompt_cache.disk to false.",
            *(name, disk.root),
        )
        return secret

    def _folder(self, name: str, fingerprint: str) -> Folder:
        assert self._disk
        disk = self._disk
        label = re.sub(r"[^\w.-]+", "-", name, flags=re.ASCII).strip(".-")[-64:] or "model"
        folder = Folder(disk, f"{label}-{sha256(fingerprint.encode()).hexdigest()[:12]}")
        with suppress(OSError):
            disk.sweep()
        folder.scan()
        return folder

    def _run(self) -> None:
        swept_at = time.monotonic()
        while True:
            self._changed.wait(POLL_SECONDS)
            self._changed.clear()
            with self._opening:
                if not self._stores:
                    self._thread = None
                    return
            self._shrink(MARGIN_BYTES)
            with suppress(OSError):  # The folder has been deleted. The next write makes it again.
                if self._disk and time.monotonic() - swept_at > SWEEP_SECONDS:
                    swept_at = time.monotonic()
                    self._disk.sweep()
                for store in self._stores:
                    store.scan()

    def _used(self) -> int:
        return sum(store.size + store.checkpoint_bytes for store in self._stores)

    def _spare(self) -> int:
        return host_memory().spare - MARGIN_BYTES

    def _with_the_oldest(self) -> SnapshotStore | None:
        ages = {store: at for store in self._stores if (at := store.oldest_use()) is not None}
        return min(ages, key=ages.__getitem__, default=None)
