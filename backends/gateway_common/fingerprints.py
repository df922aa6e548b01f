"""Names what a saved state depends on, without reading gigabytes of weights."""

from collections.abc import Iterable
from pathlib import Path


def stamps(paths: Iterable[Path]) -> list[object]:
    """They change whenever a file does, even if its time of modification is put back."""
    files = (it for path in paths for it in (sorted(path.iterdir()) if path.is_dir() else [path]))
    found = ((file.name, file.stat()) for file in files if file.is_file())
    return [(name, it.st_size, it.st_mtime_ns, it.st_ctime_ns, it.st_ino) for name, it in found]
