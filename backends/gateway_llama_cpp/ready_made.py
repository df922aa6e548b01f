"""Finds the GGUF file that a source means: by its name, by a tag such as Q4_K_M, or by neither."""

import re
from collections.abc import Callable
from pathlib import Path

from gateway import ModelSettings, SettingError, StartupError
from gateway_common import hub
from gateway_common.gguf_names import (
    HEAD,
    MMPROJ,
    USUAL_TAG,
    choose_companion,
    models_among,
    parts_of,
    tag_of,
    tagged,
)
from gateway_common.sources import files_in, local_path


def find_ready_made(
    settings: ModelSettings,
    is_a_model: Callable[[Path], bool],
    before_download: Callable[[int], None],
    *,
    mtp: bool,
) -> Path:
    """The file, or the first part of a split one. llama.cpp finds the others beside it.

    `before_download` gets the size of all the parts.
    """
    local, revision = local_path(settings), settings.revision
    repository, colon, wanted = settings.source.partition(":")
    if local.is_dir():
        local /= _choose_in_folder(local, is_a_model)
    if local.exists() or (not colon and local.suffix.lower() == ".gguf"):
        parts = [local.with_name(part) for part in parts_of(local.name)]
    elif "/" not in repository:
        problem = (
            f"Ollama's store has no '{settings.source}'. Run `ollama pull` for it, or name a GGUF "
            "on the hub, as in owner/repository:Q4_K_M."
        )
        raise SettingError(("source",), problem)
    else:
        is_file = wanted.lower().endswith(".gguf")
        name = wanted if is_file else _choose_on_the_hub(repository, wanted, revision)
        if not hub.is_cached(repository, name, revision):
            before_download(_size_on_the_hub(repository, name, revision))
            _fetch_companions(repository, name, revision, [MMPROJ, *[HEAD] * mtp])
        parts = [hub.fetch_file(repository, part, revision) for part in parts_of(name)]
    for part in parts:
        if not part.is_file():
            raise SettingError(("source",), f"there is no file {part}.")
    return parts[0]


def find_on_disk(settings: ModelSettings, is_a_model: Callable[[Path], bool]) -> Path | None:
    """As `find_ready_made`, without the network."""
    if (local := local_path(settings)).is_file():
        return local
    repository, _, wanted = settings.source.partition(":")
    folder = local if local.is_dir() else hub.cached_snapshot(repository, settings.revision)
    if not folder or not (names := models_among(files_in(folder))):
        return None
    if local.is_dir():
        return folder / _choose_in_folder(folder, is_a_model)
    return folder / (wanted if wanted in names else _choose(names, wanted, repository))


def other_quantizations(settings: ModelSettings) -> dict[str, float]:
    """The sizes of the GGUF files in the source's repository, by the source that names each."""
    repository, revision = settings.source.partition(":")[0], settings.revision
    if local_path(settings).exists():
        return {}
    try:
        names = models_among(hub.list_files(repository, revision))
    except StartupError:
        return {}
    sizes = {name: _size_on_the_hub(repository, name, revision) for name in names}
    return {f"{repository}:{tag_of(name, names)}": size for name, size in sizes.items() if size}


def _size_on_the_hub(repository: str, name: str, revision: str | None) -> int:
    return sum(hub.size_of(repository, part, revision) for part in parts_of(name))


def _choose_in_folder(folder: Path, is_a_model: Callable[[Path], bool]) -> str:
    """What a file says of itself comes before its name."""
    ggufs = {parts_of(it)[0] for it in files_in(folder) if it.lower().endswith(".gguf")}
    models = sorted(name for name in ggufs if is_a_model(folder / name))
    return _choose(models or models_among([*ggufs]), None, str(folder))


def _fetch_companions(
    repository: str, model: str, revision: str | None, kinds: list[re.Pattern[str]]
) -> None:
    """Before the model, so that a cached model needs no further look at the hub."""
    try:
        names = hub.list_files(repository, revision)
    except StartupError:  # Fetching the model will say why.
        return
    for kind in kinds if model in names else ():
        if found := choose_companion(model, names, kind):
            hub.fetch_file(repository, found, revision)


def _choose_on_the_hub(repository: str, tag: str, revision: str | None) -> str:
    cached = hub.cached_files(repository, revision)
    if len(found := tagged(models_among(cached), tag or USUAL_TAG)) == 1:
        return found[0]
    try:
        names = hub.list_files(repository, revision)
    except StartupError:
        if not (names := models_among(cached)):
            raise
    return _choose(models_among(names), tag, repository)


def _choose(models: list[str], tag: str | None, source: str) -> str:
    found = tagged(models, tag or USUAL_TAG) or ([] if tag else models)
    if len(found) == 1:
        return found[0]
    problem = f"has {'several files' if found else 'no file'} for the tag {tag}"
    problem = problem if tag else "has several models"
    listed = f"Name one of these: {', '.join(found or models)}" if models else "It has no GGUF file"
    raise SettingError(("source",), f"{source} {problem}. {listed}.")
