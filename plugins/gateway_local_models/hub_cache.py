"""What has been downloaded from the hub."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from huggingface_hub import constants

from gateway import LocalModel
from gateway_common import hub
from gateway_common.gguf_names import USUAL_TAG, models_among, parts_of, tag_of
from gateway_common.inspection import has_whole_weights
from gateway_common.sources import CONFIG, files_in
from gateway_local_models.folders import size_of


def models(conversions: Mapping[str, list[Path]]) -> Iterator[LocalModel]:
    for folder in sorted(Path(constants.HF_HUB_CACHE).glob("models--*")):
        repository = folder.name.removeprefix("models--").replace("--", "/")
        with suppress(OSError):  # It is being deleted.
            if snapshot := hub.cached_snapshot(repository, None):
                converted = conversions.get(repository.rpartition("/")[2], [])
                files = files_in(snapshot)
                if CONFIG in files and has_whole_weights(files):
                    yield _checkpoint(repository, snapshot, converted)
                yield from _ggufs(repository, snapshot, files)


def _checkpoint(repository: str, snapshot: Path, converted: list[Path]) -> LocalModel:
    """It is served as it was last converted, so that no conversion is made again."""
    settings, size = {}, size_of(snapshot)
    if converted:
        options = {"quantization": converted[-1].stem.rpartition("-")[2]}
        settings, size = {"backend": "llama_cpp", "options": options}, size_of(converted[-1])
    aliases = tuple(_spellings(repository)[1:])
    return LocalModel(repository, repository, "hub", size, aliases=aliases, settings=settings)


def _ggufs(repository: str, snapshot: Path, files: list[str]) -> Iterator[LocalModel]:
    names = [name for name in models_among(files) if set(parts_of(name)) <= set(files)]
    for name in names:
        tag = tag_of(name, names)
        spellings = _spellings(f"{repository}:{tag}") + _spellings(f"{repository}:{tag.lower()}")
        spellings += _spellings(f"{repository}:{name}")
        if len(names) == 1 or tag == USUAL_TAG:
            spellings += _spellings(repository)
        own, *aliases = dict.fromkeys(spellings)
        size = size_of(snapshot / name)
        yield LocalModel(own, f"{repository}:{name}", "hub", size, aliases=tuple(aliases))


def _spellings(source: str) -> list[str]:
    return [source, f"hf.co/{source}", f"huggingface.co/{source}"]
