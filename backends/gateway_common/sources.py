"""The kinds of `source`, and where a checkpoint's files are."""

import glob
import json
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from gateway import ModelSettings, SettingError, StartupError

CONFIG = "config.json"
MODULES = "modules.json"
TOKENIZER_FILES = ("tokenizer.json", "*.model", "vocab.*")
SMALL_FILES = (*TOKENIZER_FILES, "*.json", "*.jinja", "merges.txt")
# macOS leaves a `._` file beside each that it copies to another system.
HIDDEN = re.compile(r"(^|/)(\.|__MACOSX/)")
WEIGHTS = re.compile(r"[^/]*\.safetensors|pytorch_model[^/]*\.bin|.*\.gguf", re.IGNORECASE)


def read_json(path: Path, kind: type = dict, *, optional: bool = False) -> Any:
    if not path.exists():
        if optional:
            return kind()
        raise StartupError(f"{path} is missing.")
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise StartupError(f"{path} does not hold a JSON object: {error}") from error
    if not isinstance(content, kind):
        raise StartupError(f"{path} does not hold a JSON {'object' if kind is dict else 'list'}.")
    return content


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
    if path.exists():
        return path.is_file() or _has_only_ggufs(weight_files(settings))
    is_named = ":" in settings.source or settings.source.lower().endswith(".gguf")
    return is_named or _has_only_ggufs(weight_files(settings))


def weight_files(settings: ModelSettings) -> list[str] | None:
    """Those of a folder or a repository. None where the hub cannot be asked, and none is cached."""
    if (path := local_path(settings)).is_dir():
        return _weights_among(files_in(path))
    from gateway_common import hub  # Its HTTP client is slow to import.

    if cached := _weights_among(hub.cached_files(settings.source, settings.revision)):
        return cached
    with suppress(StartupError):  # Fetching its config will say why.
        return _weights_among(hub.list_files(settings.source, settings.revision))
    return None


def weight_bytes(settings: ModelSettings) -> int | None:
    """0 for another server's model, and None for one that has not been downloaded."""
    if is_url(settings):
        return 0
    path = Path(os.path.expanduser(settings.source))
    if path.is_file():  # It may be the first of several parts.
        stem = re.sub(r"\d{5}(-of-\d{5}\.gguf)$", r"?????\1", glob.escape(path.name))
        return sum(part.stat().st_size for part in path.parent.glob(stem))
    from gateway_common import hub  # Its HTTP client is slow to import.

    repository, _, wanted = settings.source.partition(":")
    folder = path if path.is_dir() else hub.cached_snapshot(repository, settings.revision)
    if folder and not path.is_dir() and (folder / wanted).is_file():
        return weight_bytes(ModelSettings(source=str(folder / wanted)))
    names = _weights_among(files_in(folder)) if folder else []
    return sum((folder / name).stat().st_size for name in names) if folder and names else None


def folder_on_disk(settings: ModelSettings) -> Path | None:
    """The source, or its snapshot in the hub's cache."""
    if (path := Path(os.path.expanduser(settings.source))).exists() or is_url(settings):
        return path if path.is_dir() else None
    from gateway_common import hub  # Its HTTP client is slow to import.

    return hub.cached_snapshot(settings.source, settings.revision)


def unpacking(settings: ModelSettings) -> int | None:
    """At most how many times larger a compressed-tensors checkpoint is once it is in float32."""
    if not (folder := folder_on_disk(settings)):
        return None
    with suppress(StartupError, OSError, KeyError, TypeError, ValueError, ZeroDivisionError):
        groups = read_json(folder / CONFIG)["quantization_config"]["config_groups"]
        return int(32 // min(group["weights"]["num_bits"] for group in groups.values()))
    return None


def files_in(folder: Path) -> list[str]:
    """With those of its folders, where repositories keep a split model's parts."""
    found = (file for pattern in ("*", "*/*") for file in folder.glob(pattern) if file.is_file())
    names = (file.relative_to(folder).as_posix() for file in found)
    return sorted(name for name in names if not HIDDEN.search(name))


def _weights_among(names: list[str]) -> list[str]:
    return [name for name in names if WEIGHTS.fullmatch(name)]


def _has_only_ggufs(weights: list[str] | None) -> bool:
    return bool(weights) and all(name.lower().endswith(".gguf") for name in weights or ())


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
