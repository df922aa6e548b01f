"""The models on this machine's disk: downloads from the hub, and conversions."""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path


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
        for each in scan_cache_dir().repos:
            if each.repo_type == "model":
                delete = partial(shutil.rmtree, each.repo_path)
                yield Stored(each.repo_id, "downloaded", each.size_on_disk, delete)


def _conversions() -> Iterator[Stored]:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "gateway"
    for file in cache.glob("gguf-v*/*.gguf"):
        model = file.with_name(file.name.removeprefix("mmproj-"))
        if model != file and model.exists():  # An encoder is listed with its model.
            continue
        files = [it for it in (file, file.with_name(f"mmproj-{file.name}")) if it.exists()]
        size = sum(each.stat().st_size for each in files)
        yield Stored(file.stem, "converted", size, partial(_unlink, files))


def _unlink(files: list[Path]) -> None:
    for file in files:
        file.unlink()
