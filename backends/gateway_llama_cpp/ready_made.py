"""Finds the GGUF file that a source means: by its name, by a tag such as Q4_K_M, or by neither."""

import re
from collections.abc import Callable
from pathlib import Path

from gateway import ModelSettings, SettingError, StartupError
from gateway_common import hub
from gateway_common.sources import files_in, local_path

PART = re.compile(r"-\d{5}-of-(\d{5})\.gguf$")
USUAL_TAG = "Q4_K_M"  # As for llama.cpp and Ollama.
MMPROJ = re.compile(r"mmproj.*\.gguf$", re.IGNORECASE)
NOT_IN_A_STEM = re.compile(
    r"^mtp-|mmproj|[-_.](UD-)?(I?Q\d\w*|B?F16|F32)\b|(-\d{5}-of-\d{5})?\.gguf$", re.IGNORECASE
)
HEAD = re.compile(r"^mtp-.*\.gguf$", re.IGNORECASE)
ADAPTER = re.compile(r"lora|adapter", re.IGNORECASE)
COMPANIONS = re.compile(r"mmproj|imatrix|^mtp-", re.IGNORECASE)


def find_ready_made(
    settings: ModelSettings, is_a_model: Callable[[Path], bool], *, mtp: bool
) -> Path:
    """The file, or the first part of a split one. llama.cpp finds the others beside it."""
    local = local_path(settings)
    repository, colon, wanted = settings.source.partition(":")
    if local.is_dir():
        # What a file says of itself comes before its name.
        ggufs = {parts_of(it)[0] for it in files_in(local) if it.lower().endswith(".gguf")}
        models = sorted(name for name in ggufs if is_a_model(local / name))
        local /= _choose(models or _models_among([*ggufs]), None, settings.source)
    if local.exists() or (not colon and local.suffix.lower() == ".gguf"):
        parts = [local.with_name(part) for part in parts_of(local.name)]
    else:
        is_file = wanted.lower().endswith(".gguf")
        name = wanted if is_file else _choose_on_the_hub(repository, wanted, settings.revision)
        if not hub.is_cached(repository, name, settings.revision):
            _fetch_companions(repository, name, settings.revision, [MMPROJ, *[HEAD] * mtp])
        parts = [hub.fetch_file(repository, part, settings.revision) for part in parts_of(name)]
    for part in parts:
        if not part.is_file():
            raise SettingError(("source",), f"there is no file {part}.")
    return parts[0]


def parts_of(name: str) -> list[str]:
    if not (split := PART.search(name)):
        return [name]
    stem, count = name[: split.start()], max(int(split[1]), 1)
    return [f"{stem}-{part:05}-of-{count:05}.gguf" for part in range(1, count + 1)]


def choose_companion(model: str, names: list[str], kind: re.Pattern[str] = MMPROJ) -> str | None:
    """One that has the model's name, or any part of it where the files are all of one model."""

    def stem(name: str) -> str:
        return re.sub(r"[\W_]|model", "", NOT_IN_A_STEM.sub("", Path(name).name)).lower()

    own = stem(model)
    is_alone = all(stem(it) == own or ADAPTER.search(it) for it in _models_among(names))
    found = [
        name
        for name in names
        if kind.search(Path(name).name) and (stem(name) in own if is_alone else stem(name) == own)
    ]
    if exact := [it for it in found if it in (f"mmproj-{model}", f"mtp-{model}")]:
        return exact[0]
    return next(iter(_tagged(found, "F16") or sorted(found)), None)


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
    if len(found := _tagged(_models_among(cached), tag or USUAL_TAG)) == 1:
        return found[0]
    try:
        names = hub.list_files(repository, revision)
    except StartupError:
        if not (names := _models_among(cached)):
            raise
    return _choose(_models_among(names), tag, repository)


def _choose(models: list[str], tag: str | None, source: str) -> str:
    found = _tagged(models, tag or USUAL_TAG) or ([] if tag else models)
    if len(found) == 1:
        return found[0]
    problem = f"has {'several files' if found else 'no file'} for the tag {tag}"
    problem = problem if tag else "has several models"
    listed = f"Name one of these: {', '.join(found or models)}" if models else "It has no GGUF file"
    raise SettingError(("source",), f"{source} {problem}. {listed}.")


def _models_among(names: list[str]) -> list[str]:
    ggufs = (name for name in names if name.lower().endswith(".gguf"))
    return sorted({parts_of(name)[0] for name in ggufs if not COMPANIONS.search(Path(name).name)})


def _tagged(models: list[str], tag: str) -> list[str]:
    """The tag must be whole, so Q4_K is not Q4_K_M, and F16 is not BF16."""
    whole = re.compile(rf"(^|[-_./]){re.escape(tag)}[-./]", re.IGNORECASE)
    return list(filter(whole.search, models))
