"""Finds the models in a folder, in the hub's cache, among the conversions and in LM Studio."""

from pathlib import Path

from gateway import LocalModel, hookimpl
from gateway_local_models import conversions, folders, lm_studio


@hookimpl
def gateway_local_models(folder: Path | None, name: str | None) -> list[LocalModel]:
    if folder:
        return folders.several_in(folder)
    converted, downloaded = conversions.by_checkpoint(), []
    if not name:  # A hub id needs no looking up, and the hub's client is slow to import.
        from gateway_local_models import hub_cache

        downloaded = list(hub_cache.models(converted))
    return [*downloaded, *conversions.models(converted, downloaded), *lm_studio.models()]
