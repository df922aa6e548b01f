"""The models on this machine's disk: downloads, conversions, saved prompts and other programs'."""

import shutil
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from gateway.core import Core
from gateway.errors import spell_size
from gateway.settings.schema import cache_directory

if TYPE_CHECKING:
    from huggingface_hub import HFCacheInfo

OWN_STORES = ("hub", "converted")


@dataclass(frozen=True)
class Stored:
    name: str
    kind: str
    size: int
    delete: Callable[[], object] | None
    """None for another program's."""
    abilities: tuple[str, ...] = ()

    def __str__(self) -> str:
        abilities = f"  ({', '.join(self.abilities)})" if self.abilities else ""
        return f"{spell_size(self.size):>9}  {self.kind:10}  {self.name}{abilities}"


def stored_models(gateway: Core) -> list[Stored]:
    prompts = _prompts(gateway.settings.prompt_cache.parent_directory())
    own = {it.name: it for it in (*_downloads(), *_conversions())}
    others = []
    for name, (local, _, info) in gateway.discovery.everything().items():
        abilities = info.abilities if info else ()
        if local.store in OWN_STORES:
            if stored := own.get(name) or own.get(local.source.partition(":")[0]):
                own[stored.name] = replace(stored, abilities=abilities)
        else:
            others.append(Stored(name, local.store, local.size, None, abilities))
    return sorted([*own.values(), *others, *prompts], key=lambda it: it.name.split("/")[-1].lower())


def _downloads() -> Iterator[Stored]:
    from huggingface_hub import CacheNotFound, constants, scan_cache_dir  # It is slow to import.

    with suppress(CacheNotFound):
        scan = scan_cache_dir(constants.HF_HUB_CACHE)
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


def _prompts(parent: Path) -> Iterator[Stored]:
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
