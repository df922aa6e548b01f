"""The kinds of `source`, and where a checkpoint's files are."""

import os
from contextlib import suppress
from pathlib import Path

from gateway import ModelSettings, SettingError

CONFIG = "config.json"
MODULES = "modules.json"


def local_path(settings: ModelSettings) -> Path:
    """What the source would be on this machine. It may not exist."""
    path = Path(os.path.expanduser(settings.source))
    if path.exists() and settings.revision:
        raise SettingError(("revision",), "only a model from the hub has one.")
    return path


def is_url(settings: ModelSettings) -> bool:
    return "://" in settings.source


def is_gguf(settings: ModelSettings) -> bool:
    path = local_path(settings)
    if path.suffix.lower() == ".bin" and not path.is_dir() and not _begins_as_gguf(path):
        raise SettingError(
            ("source",),
            "a .bin file, such as chatllm.cpp's or rwkv.cpp's, cannot be read. Use the model's "
            "GGUF file, or its checkpoint on the hub.",
        )
    return path.is_file() or settings.source.lower().endswith(".gguf")


def _begins_as_gguf(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return file.read(4) == b"GGUF"
    return False


def checkpoint_folder(settings: ModelSettings) -> Path:
    """A folder as given, or a hub snapshot, named for its commit, with at least its config."""
    if (path := local_path(settings)).is_dir():
        return path.resolve()
    from gateway_common import hub  # Its HTTP client is slow to import.

    is_new = not hub.is_cached(settings.source, CONFIG, settings.revision)
    snapshot = hub.fetch_file(settings.source, CONFIG, settings.revision).parent
    if is_new:  # Only this tells an embedding model from the chat model that it was made of.
        hub.fetch_if_there(settings.source, MODULES, snapshot.name)
    return snapshot
