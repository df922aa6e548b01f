"""The GGUF files that the gateway has made of checkpoints."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from gateway import LocalModel, cache_directory
from gateway_local_models.folders import size_of

FILE_NAME = re.compile(r"(.+?)(-rank)?-[0-9a-f]{12}-(f32|f16|q8_0|q4)")


def by_checkpoint() -> dict[str, list[Path]]:
    """The newest is last. One that has not been checked may be wrong, and is left out."""
    found: dict[str, list[Path]] = {}
    with suppress(OSError):
        marks = cache_directory().glob("gguf-v1/*.checked")
        for mark in sorted(marks, key=lambda it: it.stat().st_mtime):
            path = mark.with_suffix(".gguf")
            if (named := FILE_NAME.fullmatch(mark.stem)) and path.exists():
                found.setdefault(named[1], []).append(path)
    return found


def models(
    conversions: Mapping[str, list[Path]], downloaded: list[LocalModel]
) -> Iterator[LocalModel]:
    """Those of folders, and of downloads that have been deleted."""
    for name in conversions.keys() - {it.source.rpartition("/")[2] for it in downloaded}:
        for path in conversions[name]:
            yield LocalModel(path.stem, str(path), "converted", size_of(path))
