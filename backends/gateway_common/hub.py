"""Files from the Hugging Face hub. What its cache holds is used without asking the network."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from huggingface_hub import (
    errors,
    get_hf_file_metadata,
    get_safetensors_metadata,
    hf_hub_download,
    hf_hub_url,
    model_info,
    snapshot_download,
    try_to_load_from_cache,
)
from tqdm.auto import tqdm

from gateway import SettingError, StartupError
from gateway_common.sources import HIDDEN, files_in

ON_PROGRESS = ContextVar[Callable[[int, int], None] | None]("on_progress", default=None)
"""It gets the bytes done and the total of a download, on any thread. If it raises, that ends."""


class BytesBar(tqdm):  # type: ignore[type-arg]
    """The hub would also show a bar that counts files."""

    def __init__(self, *arguments: Any, name: str = "", **options: Any) -> None:
        is_hidden = options.get("unit") != "B" or options.get("disable")
        options["disable"] = True if is_hidden else None
        super().__init__(*arguments, **options)
        # There is another bar for the bytes on the wire, which may be compressed.
        is_written = not is_hidden and not name.endswith("transfer")
        self._on_progress, self._done = ON_PROGRESS.get() if is_written else None, 0

    def update(self, n: float | None = 1) -> bool | None:
        if self._on_progress:
            self._done += int(n or 0)
            self._on_progress(self._done, int(self.total or 0))
        return super().update(n or 0)


def fetch_file(repository: str, name: str, revision: str | None) -> Path:
    with _explaining(repository, name):
        cached = try_to_load_from_cache(repository, name, revision=revision)
        if isinstance(cached, str):
            return Path(cached)
        bar: dict[str, Any] = {"tqdm_class": BytesBar} if ON_PROGRESS.get() else {}
        return Path(hf_hub_download(repository, name, revision=revision, **bar))


def size_of(repository: str, name: str, revision: str | None) -> int:
    """0 if the hub does not say. Fetching the file will then say why."""
    with suppress(StartupError), _explaining(repository, name):
        return get_hf_file_metadata(hf_hub_url(repository, name, revision=revision)).size or 0
    return 0


def is_cached(repository: str, name: str, revision: str | None) -> bool:
    """True also where the cache knows that there is no such file."""
    with _explaining(repository, name):
        return try_to_load_from_cache(repository, name, revision=revision) is not None


def fetch_if_there(repository: str, name: str, commit: str) -> None:
    if not is_cached(repository, name, commit):
        with _explaining(repository, name), suppress(errors.EntryNotFoundError):
            hf_hub_download(repository, name, revision=commit)


def cached_files(repository: str, revision: str | None) -> list[str]:
    return files_in(snapshot) if (snapshot := cached_snapshot(repository, revision)) else []


def cached_snapshot(repository: str, revision: str | None) -> Path | None:
    with suppress(errors.LocalEntryNotFoundError, errors.HFValidationError):
        # With no patterns to match, it takes a snapshot that has only some of the files.
        snapshot = snapshot_download(
            repository, revision=revision, local_files_only=True, allow_patterns=[]
        )
        return Path(snapshot)
    return None


def list_files(repository: str, revision: str | None) -> list[str]:
    with _explaining(repository, "its list of files"):
        files = model_info(repository, revision=revision).siblings or ()
    return [each.rfilename for each in files if not HIDDEN.search(each.rfilename)]


def tensor_names(repository: str, commit: str) -> list[str]:
    """From the weights' headers alone."""
    with _explaining(repository, "its list of tensors"):
        return list(get_safetensors_metadata(repository, revision=commit).weight_map)


def fetch_files(repository: str, patterns: Sequence[str], commit: str) -> None:
    """Add files to the snapshot of a commit. Without a network, it stays as it is."""
    with _explaining(repository, "its files"):
        snapshot_download(
            repository,
            revision=commit,
            allow_patterns=list(patterns),
            ignore_patterns=["*/*"],
            tqdm_class=BytesBar,
        )


@contextmanager
def _explaining(repository: str, name: str) -> Iterator[None]:
    try:
        yield
    except errors.HFValidationError as error:
        problem = f"'{repository}' is neither a file, a folder nor a hub id."
        raise SettingError(("source",), problem) from error
    except errors.RevisionNotFoundError as error:
        raise SettingError(("revision",), f"{repository} has no such revision.") from error
    except errors.RepositoryNotFoundError as error:
        problem = (
            f"'{repository}' is not a folder here, and the hub does not offer it. "
            "A private or gated model needs HF_TOKEN."
        )
        raise SettingError(("source",), problem) from error
    except errors.LocalEntryNotFoundError as error:
        raise StartupError(
            f"'{repository}' is not a folder here, is not cached, and cannot be had from the hub: "
            f"{error.__cause__ or error}"
        ) from error
    except errors.EntryNotFoundError as error:
        problem = f"{repository} has no {name}."
        raise SettingError(("source",), problem) from error
    except Exception as error:  # The hub's HTTP client, and so its errors, vary by release.
        raise StartupError(f"fetching {name} from {repository} failed: {error}") from error
