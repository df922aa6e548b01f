"""The models on this machine's disk: downloads from the hub, conversions, and saved prompts."""

import shutil
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from gateway.settings.schema import cache_directory
from gateway.settings.sources import Sources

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


def stored_models(config: str | None) -> list[Stored]:
    """`config` is a file of settings, which may name another folder for prompts."""
    found = [*_downloads(), *_conversions(), *_prompts(config)]
    return sorted(found, key=lambda it: it.name.split("/")[-1].lower())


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
    by_name = defaultdict[str, list[Path]](list)
    for file in cache_directory().glob("gguf-v*/*"):
        if file.suffix in (".gguf", ".checked", ".partial", ".unquantized"):
            by_name[file.stem.removeprefix("mmproj-")].append(file)
    for name, files in by_name.items():
        size = sum(each.stat().st_size for each in files)
        yield Stored(name, "converted", size, partial(_unlink, files))


def _prompts(config: str | None) -> Iterator[Stored]:
    with (sources := Sources({"config": config})).locating_errors():
        parent = sources.settings().prompt_cache.parent_directory()
    for folder in parent.glob("prompts-v*/*"):
        sizes = {}
        for file in folder.glob("*"):
            with suppress(FileNotFoundError):  # A running server has deleted it.
                sizes[file] = file.stat().st_size
        if sizes:
            yield Stored(folder.name, "prompts", sum(sizes.values()), partial(_unlink, [*sizes]))


def _unlink(files: list[Path]) -> None:
    for file in files:
        file.unlink(missing_ok=True)
