"""Replaces each source that means models on this machine with those models' own settings."""

import logging
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from gateway.backend import Backend, ModelInfo
from gateway.errors import SettingError, StartupError, nearest
from gateway.local_models import LocalModel
from gateway.models.plan import ModelPlan
from gateway.plugins.manager import Plugins
from gateway.settings.schema import EVERY_MODEL, ModelSettings
from gateway.settings.section import validate_section

logger = logging.getLogger("gateway")

OWN_TEMPLATE = "{}'s template for it is not applied, since its file has one."


class Found(NamedTuple):
    local: LocalModel
    settings: ModelSettings
    info: ModelInfo | None


class Expansion(NamedTuple):
    models: dict[str, ModelSettings]
    found: dict[str, Found]
    """Those of the models that a plugin has found."""
    may_grow: bool
    """Whether a source is a whole folder, or the whole machine."""


class Discovery:
    def __init__(
        self,
        plugins: Plugins,
        backends: Mapping[str, Backend],
        plan: Callable[[str, ModelSettings], ModelPlan],
    ) -> None:
        self._plugins, self._backends, self._plan = plugins, backends, plan
        self._warned: set[str] = set()
        self._collections: set[Path] = set()

    def scan(self, folder: Path | None = None, name: str | None = None) -> list[LocalModel]:
        stores = self._plugins.gather("gateway_local_models", folder=folder, name=name)
        return [model for _, models in stores for model in models]

    def suggest(self, source: str) -> str:
        """A sentence with the nearest name to a source that is not there, or nothing."""
        path = Path(os.path.expanduser(source))
        if "://" in source or os.path.lexists(path):
            return ""
        names = [name for model in self.scan() for name in (model.name, *model.aliases)]
        names += (str(Path(source).with_name(it.name)) for it in path.parent.glob("*.gguf"))
        match = nearest(source, names)
        return f" Did you mean '{match}'?" if match and match != source else ""

    def everything(self) -> dict[str, Found]:
        """What `--all` offers."""
        return self.expand({EVERY_MODEL: ModelSettings(source=EVERY_MODEL)}).found

    def expand(self, given: Mapping[str, ModelSettings]) -> Expansion:
        """Models that the settings name come first, and keep their names."""
        models, found, collections = dict(given), {}, {}
        for name, own in given.items():
            path = Path(os.path.expanduser(own.source))
            if own.source == EVERY_MODEL:
                collections[name] = self._members(name, own, self.scan())
            elif not self._may_be_local(own):
                continue
            elif os.path.isdir(path):
                if (members := self._members_of_folder(name, own, path.absolute())) is not None:
                    collections[name] = members
            elif not os.path.lexists(path) and (local := self._named(own.source)):
                found[name] = self._combine(local, own.model_dump(exclude_unset=True), name)
                models[name] = found[name].settings
        for name in collections:
            own = models.pop(name)
            if own.adapters or set(own.aliases) - {"*"}:
                problem = "it stands for several models, so it can have no aliases or adapters."
                raise SettingError(("models", name), problem)
        members = [member for each in collections.values() for member in each]
        for member in list(_with_free_names(members, models)):
            found[member.local.name], models[member.local.name] = member, member.settings
        return Expansion(models, found, bool(collections))

    def _may_be_local(self, own: ModelSettings) -> bool:
        backend = self._backends.get(own.backend)
        reads_files = own.backend == "auto" or bool(backend and backend.inspect)
        return reads_files and not own.revision and "://" not in own.source

    def _named(self, source: str) -> LocalModel | None:
        """A hub id that has been downloaded keeps its plain meaning."""

        def among(models: list[LocalModel]) -> list[LocalModel]:
            return [it for it in models if source.lower() in map(str.lower, (it.name, *it.aliases))]

        if not (named := among(self.scan(name=source))):
            return None
        is_downloaded = any(not Path(it.source).is_absolute() for it in among(self.scan()))
        return None if is_downloaded else named[0]

    def _members_of_folder(
        self, entry: str, own: ModelSettings, folder: Path
    ) -> list[Found] | None:
        """None if it is one model. Once it has held several, it stays a folder of models."""
        if folder in self._collections:
            return self._members(entry, own, self.scan(folder))
        members = self._members(entry, own, self.scan(folder, own.source))
        if not members or _is_one_file(members, folder):
            return None
        self._collections.add(folder)
        return members

    def _members(self, entry: str, own: ModelSettings, models: list[LocalModel]) -> list[Found]:
        """Those that chat come first, so that `default` is one of them."""
        if models:  # A mistake of the user's must not pass for a fault in each model.
            self._plan(entry, own)
        shared = {"lazy": True, **own.model_dump(exclude_unset=True)}
        members = []
        for local in sorted(models, key=lambda it: it.name.lower()):
            try:
                members.append(_within_its_context(self._combine(local, shared, local.name)))
            except StartupError as error:
                if (message := f"{local.name} is not offered: {error}") not in self._warned:
                    self._warned.add(message)
                    logger.warning("%s", message)
        usable = (it for it in members if not it.info or it.info.abilities)
        return sorted(usable, key=_suitability, reverse=True)

    def _combine(self, local: LocalModel, own: dict[str, Any], name: str) -> Found:
        usual, named = dict(local.settings), own.get("backend", "auto")
        if named != "auto" and usual.get("backend", named) != named:
            usual.pop("options", None)  # They are the other backend's.
        merged = {**usual, **own, "source": local.source}
        for key in ("defaults", "options"):
            merged[key] = {**usual.get(key, {}), **own.get(key, {})}
        settings = validate_section(ModelSettings, merged, ("models", name))
        info = self._plan(name, settings).inspect()
        if info and local.chat_template and not settings.chat_template:
            if info.has_chat_template:
                local = replace(local, notes=(*local.notes, OWN_TEMPLATE.format(local.store)))
            else:
                settings = settings.model_copy(update={"chat_template": local.chat_template})
        found = Found(local, settings, info)
        return found if "context_length" in own else _within_its_context(found)


def _suitability(found: Found) -> tuple[bool, bool]:
    """For a chat. A base model has no template."""
    if not found.info or "chat" not in found.info.abilities:
        return False, False
    return True, found.info.has_chat_template or bool(found.settings.chat_template)


def _is_one_file(members: list[Found], folder: Path) -> bool:
    """The others have proved to be adapters or the like, so the folder is one model."""
    [first, *others] = (Path(it.local.source) for it in members)
    return not others and first.parent == folder and first.is_file()


def _within_its_context(found: Found) -> Found:
    wanted, longest = found.settings.context_length, found.info and found.info.context_length
    if not (wanted and longest and wanted > longest):
        return found
    return found._replace(settings=found.settings.model_copy(update={"context_length": longest}))


def _with_free_names(members: list[Found], others: Mapping[str, ModelSettings]) -> Iterator[Found]:
    """A name that is taken gets its store's after it. An alias that is taken is left out."""
    taken = {"default", "*", *others}
    taken.update(name for it in others.values() for name in (*it.aliases, *it.adapters))
    sources = {(name, it.source) for name, it in others.items()}
    named = []
    for member in members:
        name = member.local.name
        if (name, member.settings.source) in sources:
            continue
        while name in taken:
            name += f"@{member.local.store.lower().replace(' ', '')}"
        taken.add(name)
        named.append(member._replace(local=replace(member.local, name=name)))
    for member in named:
        aliases = [alias for alias in member.local.aliases if alias not in taken]
        taken.update(aliases)
        yield member._replace(settings=member.settings.model_copy(update={"aliases": aliases}))
