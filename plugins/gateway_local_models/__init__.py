"""Finds the models in a folder, in the hub's cache, among the conversions and in LM Studio."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from gateway import LocalModel, hookimpl
from gateway_local_models import conversions, folders, lm_studio


class LocalModels:
    def __init__(self) -> None:
        self._first_settings: dict[str, Mapping[str, Any]] = {}

    @hookimpl
    def gateway_local_models(self, folder: Path | None, name: str | None) -> list[LocalModel]:
        if folder:
            return folders.models_in(folder, unless_one=bool(name))
        converted, downloaded = conversions.by_checkpoint(), []
        if not name:  # A hub id needs no looking up, and the hub's client is slow to import.
            from gateway_local_models import hub_cache

            downloaded = list(map(self._as_first_seen, hub_cache.models(converted)))
        return [*downloaded, *conversions.models(converted, downloaded), *lm_studio.models()]

    def _as_first_seen(self, model: LocalModel) -> LocalModel:
        """Or the conversion that its own load makes would change it, and it would load again."""
        return replace(model, settings=self._first_settings.setdefault(model.name, model.settings))
