"""Tells when a model's own files have been replaced."""

import glob
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from gateway.settings.schema import ModelSettings

SUFFIXES = (".gguf", ".safetensors", ".bin", ".json", ".jinja", ".model")


def identify_files(settings: ModelSettings) -> list[object]:
    """Of those on this machine that the settings name. The hub's never change."""
    adapters = (re.sub(r":[-+.\d]+$", "", each) for each in settings.adapters.values())
    found: list[object] = []
    named = map(settings.options.get, ("mmproj", "adapter"))
    for source in filter(None, (settings.source, *adapters, *named)):
        with suppress(OSError, ValueError):  # Loading will say what is wrong with it.
            for file in sorted(_files(Path(os.path.expanduser(str(source))))):
                status = file.stat()
                found.append((file, status.st_size, status.st_ctime_ns, status.st_ino))
    return found


def _files(path: Path) -> Iterator[Path]:
    if path.is_dir():
        return (file for file in path.iterdir() if file.suffix.lower() in SUFFIXES)
    # It may be one of several parts.
    pattern = re.sub(r"\d{5}(-of-\d{5}\.gguf)$", r"?????\1", glob.escape(path.name))
    return path.parent.glob(pattern) if path.is_file() else iter(())
