"""Finds the `mmproj` file, with the encoder for images, that goes with a GGUF."""

import os
from pathlib import Path

from gateway import ModelSettings, SettingError
from gateway_common import hub
from gateway_common.sources import is_gguf, local_path
from gateway_llama_cpp.convert import store
from gateway_llama_cpp.ready_made import PART, choose_mmproj


def find_mmproj(settings: ModelSettings, model: Path, named: str | None) -> Path | None:
    """`named` is a path, or a file beside the model, in its folder or its repository."""
    if not named:
        if not is_gguf(settings):
            return path if (path := store.mmproj_of(model)).exists() else None
        # A split model's parts may have a folder of their own.
        for folder in model.parents[: 2 if PART.search(model.name) else 1]:
            if found := choose_mmproj(
                model.name, [model.name, *(it.name for it in folder.glob("*.gguf"))]
            ):
                return folder / found
        return None
    for path in (Path(os.path.expanduser(named)), model.parent / named):
        if path.is_file():
            return path
    if local_path(settings).exists():
        raise SettingError(("options", "mmproj"), f"there is no file {named}.")
    return hub.fetch_file(settings.source.partition(":")[0], named, settings.revision)
