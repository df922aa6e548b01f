"""Finds the files that go with a GGUF: its encoder for images (`mmproj`), and its MTP head."""

import os
import re
from pathlib import Path

from gateway import ModelSettings, SettingError
from gateway_common import hub
from gateway_common.gguf_names import HEAD, MMPROJ, PART, choose_companion
from gateway_common.sources import is_gguf, local_path
from gateway_llama_cpp.convert import store
from gateway_llama_cpp.header import Header
from gateway_llama_cpp.native import logger


def find_mmproj(settings: ModelSettings, model: Path, named: str | None) -> Path | None:
    """`named` is a path, or a file beside the model, in its folder or its repository."""
    if not named:
        if not is_gguf(settings):
            return path if (path := store.mmproj_of(model)).exists() else None
        return beside(model, MMPROJ)
    for path in (Path(os.path.expanduser(named)), model.parent / named):
        if path.is_file():
            return path
    if local_path(settings).exists():
        raise SettingError(("options", "mmproj"), f"there is no file {named}.")
    return hub.fetch_file(settings.source.partition(":")[0], named, settings.revision)


def find_head(model: Path, header: Header) -> Path | None:
    """The file that has its MTP head. That may be the model's own."""
    if header.has_mtp_head:
        return model
    if not (path := beside(model, HEAD)):
        return None
    own = Header.of(path)
    sizes = {(it.architecture, it.number("embedding_length")) for it in (own, header)}
    if own.has_mtp_head and len(sizes) == 1:
        return path
    logger.info("%s is not a head that can draft for this model", path.name)
    return None


def beside(model: Path, kind: re.Pattern[str]) -> Path | None:
    # A split model's parts may have a folder of their own.
    for folder in model.parents[: 2 if PART.search(model.name) else 1]:
        names = [model.name, *(it.name for it in folder.glob("[!.]*.gguf"))]
        if found := choose_companion(model.name, names, kind):
            return folder / found
    return None
