"""The models on this machine's disk: downloads from the hub, and conversions."""

import os
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from huggingface_hub import HFCacheInfo


@dataclass(frozen=True)
class Stored:
    name: str
    kind: str
    size: int
    delete: Callable[[], object]

    def __str__(self) -> str:
        return f"{spell_size(self.size):>9}  {self.kind:10}  {self.name}"


def stored_models() -> list[Stored]:
    return sorted([*_downloads(), *_conversions()], key=lambda it: it.name.split("/")[-1].lower())


def spell_size(size: int) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"


def _downloads() -> Iterator[Stored]:
    from huggingface_hub import CacheNotFound, scan_cache_dir  # It is slow to import.

    with suppress(CacheNotFound):
        scan = scan_cache_dir()
        for each in scan.repos:
            if each.repo_type == "model":
                # The hub deletes by commit, and a copy of a repository has the same commits.
                delete = partial(_delete_download, replace(scan, repos=frozenset({each})))
                yield Stored(each.repo_id, "downloaded", each.size_on_disk, delete)


def _delete_download(scan: "HFCacheInfo") -> None:
    """Through the hub's library, since the weights may be in a store that repositories share."""
    [repository] = scan.repos
    scan.delete_revisions(*(each.commit_hash for each in repository.revisions)).execute()
    if repository.repo_path.exists():  # It had no revision, or the library only logged an error.
        shutil.rmtree(repository.repo_path)


def _conversions() -> Iterator[Stored]:
    """Each with its encoder for images, and with what a killed conversion left."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "gateway"
    by_name = defaultdict[str, list[Path]](list)
    for file in cache.glob("gguf-v*/*"):
        if file.suffix in (".gguf", ".partial", ".unquantized"):
            by_name[file.stem.removeprefix("mmproj-")].append(file)
    for name, files in by_name.items():
        size = sum(each.stat().st_size for each in files)
        yield Stored(name, "converted", size, partial(_unlink, files))


def _unlink(files: list[Path]) -> None:
    for file in files:
        file.unlink()
