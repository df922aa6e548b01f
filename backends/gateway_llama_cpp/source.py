"""From a model's `source` to a GGUF file on this machine."""

import re
from functools import partial
from pathlib import Path

from gateway import ModelSettings, SettingError
from gateway_llama_cpp import hub
from gateway_llama_cpp.convert.checkpoint import FILES, Architecture
from gateway_llama_cpp.convert.store import converted
from gateway_llama_cpp.options import Options

PART = re.compile(r"-\d{5}-of-(\d{5})\.gguf$")


def find_gguf(settings: ModelSettings, options: Options) -> Path:
    source, local = settings.source, Path(settings.source).expanduser()
    if local.exists() and settings.revision:
        raise SettingError(("revision",), "only a model from the hub has one.")
    if local.is_file() or source.lower().endswith(".gguf"):
        if options.quantization:
            raise SettingError(("options", "quantization"), "a GGUF file is used as it is.")
        return _ready_made(settings, local)

    if local.is_dir():
        folder = local.resolve()
        architecture = Architecture.read(folder)
        files = sorted(file for pattern in FILES for file in folder.glob(pattern))
        stamps = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]
        identity = f"{folder} {stamps}"
        return converted(folder, folder.name, identity, architecture, options.quantization)

    # The config comes first, so that a model that cannot be converted is not downloaded.
    folder = hub.fetch_file(source, "config.json", settings.revision).parent
    architecture, commit = Architecture.read(folder), folder.name
    fetch = partial(hub.fetch_files, source, FILES, commit)
    name = source.rpartition("/")[2]
    return converted(folder, name, f"{source} {commit}", architecture, options.quantization, fetch)


def _ready_made(settings: ModelSettings, local: Path) -> Path:
    """The file, or the first part of a split one. llama.cpp finds the others beside it."""
    repository, colon, name = settings.source.partition(":")
    if colon and not local.exists():
        parts = [hub.fetch_file(repository, part, settings.revision) for part in _parts(name)]
    else:
        parts = [local.with_name(part) for part in _parts(local.name)]
    for part in parts:
        if not part.is_file():
            raise SettingError(("source",), f"there is no file {part}.")
    return parts[0]


def _parts(name: str) -> list[str]:
    if not (split := PART.search(name)):
        return [name]
    stem, count = name[: split.start()], max(int(split[1]), 1)
    return [f"{stem}-{part:05}-of-{count:05}.gguf" for part in range(1, count + 1)]
