"""The GGUF files and the checkpoints under a folder."""

import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from gateway import LocalModel, StartupError
from gateway_common.gguf_names import ADAPTER, PART, models_among, parts_of, stem_of
from gateway_common.inspection import OWN_WEIGHTS, has_whole_weights
from gateway_common.sources import CONFIG, HIDDEN
from gateway_common.warnings import warn_once

DEEPEST = 4
MOST_FOLDERS = 10_000


def models_in(folder: Path, *, unless_one: bool) -> list[LocalModel]:
    """A folder is one model if it is a checkpoint, or has GGUF files of one in any precisions."""
    if (folder / CONFIG).exists():
        return []
    paths = list(models_under(folder))
    stems = {stem_of(it.name) for it in paths if not ADAPTER.search(it.name)}
    is_near = all(it.is_file() and folder in it.parents[:2] for it in paths)
    if unless_one and len(stems) <= 1 and is_near:
        return []
    counts = Counter(name_of(path) for path in paths)
    found = []
    for path in paths:
        name = name_of(path)
        if counts[name] > 1:
            name = (path.parent.relative_to(folder) / name).as_posix()
        found.append(LocalModel(name, str(path), "folder", size_of(path)))
    return found


def models_under(root: Path) -> Iterator[Path]:
    """Of a split GGUF, the first part. Links are followed, since people link models into place."""
    seen = set[str]()
    for place, folders, files in os.walk(root, onerror=_unreadable, followlinks=True):
        if (real := os.path.realpath(place)) in seen:
            folders.clear()
            continue
        seen.add(real)
        if len(seen) > MOST_FOLDERS:
            raise StartupError(f"{root} has over {MOST_FOLDERS} folders. Name one further in.")
        folder, names = Path(place), [name for name in files if not HIDDEN.search(name)]
        is_checkpoint = CONFIG in names and has_whole_weights(names)
        is_last = is_checkpoint or len(folder.relative_to(root).parts) == DEEPEST
        folders[:] = [] if is_last else sorted(it for it in folders if not it.startswith("."))
        if is_checkpoint:
            yield folder
        for name in models_among(names):
            if all((folder / part).is_file() for part in parts_of(name)):
                yield folder / name


def _unreadable(error: OSError) -> None:
    warn_once(f"The models in {error.filename} are not offered: {error.strerror}.")


def name_of(path: Path) -> str:
    return path.name if path.is_dir() else Path(PART.sub(".gguf", path.name)).stem


def size_of(path: Path) -> int:
    if path.is_dir():
        files = [it for it in path.iterdir() if OWN_WEIGHTS.fullmatch(it.name)]
    else:
        files = [path.with_name(part) for part in parts_of(path.name)]
    return sum(file.stat().st_size for file in files if file.is_file())
