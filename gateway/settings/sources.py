"""Lays flags over `GATEWAY_*` variables over the file, and knows where each value came from."""

import logging
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from pydantic_settings import BaseSettings, EnvSettingsSource, SettingsConfigDict, SettingsError

from gateway.errors import KeyPath, SettingError, StartupError, suggest
from gateway.settings.file import ConfigFile
from gateway.settings.schema import (
    DEFAULT_SOURCE,
    EVERY_MODEL,
    Limits,
    ModelSettings,
    PromptCacheSettings,
    ServerSettings,
    Settings,
)
from gateway.settings.section import validate_section

logger = logging.getLogger("gateway")

PREFIX = "GATEWAY_"
DRAFT = "draft"
FLAGS = ("config", "source", "backend", "quantization", "draft", "host", "port", "ray")
"""Each also has a variable, such as GATEWAY_PORT."""
# The others have none: GATEWAY_API_KEY, for one, is as likely to be a client's.
PLAIN_FLAGS = {
    "context": ("model", "context_length"),
    "threads": ("model", "options", "threads"),
    "api_key": ("server", "api_keys"),
    "upstream_key": ("model", "options", "api_key"),
    "upstream_model": ("model", "options", "model"),
}
COMMAND_LINE = "the command line"
CLIENTS_KEY = "GATEWAY_KEY"
FOR_A_KEY = re.compile(r"KEY|TOKEN(?!S)|SECRET|PASSWORD|AUTH", re.IGNORECASE)
# Kubernetes sets these for each service whose name begins with "gateway".
OF_A_SERVICE = re.compile(r"_SERVICE_(HOST|PORT)|_PORT(_\d+_[A-Z]+(_[A-Z]+)?)?$")


class _Variables(BaseSettings):
    """The shape of the nested variables, which tells pydantic-settings which ones hold JSON."""

    model_config = SettingsConfigDict(
        env_prefix=PREFIX, env_nested_delimiter="__", env_ignore_empty=True
    )

    server: ServerSettings
    limits: Limits
    prompt_cache: PromptCacheSettings
    models: dict[str, ModelSettings]
    plugins: dict[str, Any]


class Sources:
    def __init__(self, flags: Mapping[str, Any]) -> None:
        if (flags.get("source") or "").lower().endswith((".yaml", ".yml")):
            if flags.get("config"):
                raise StartupError(f"{flags['source']} and --config are both files of settings.")
            flags = {**flags, "source": None, "config": flags["source"]}
        self._data: dict[str, Any] = {}
        self._origins: dict[KeyPath, str] = {}
        variables = {name: _variable(name) for name in FLAGS}
        referenced: set[str] = set()
        if config := flags.get("config") or variables["config"]:
            file = ConfigFile(Path(config))
            self._data, self._origins, referenced = file.data, file.origins, file.variables
        self._lay_nested_variables()
        if "models" not in self._data:
            usual = EVERY_MODEL if flags.get("all") else DEFAULT_SOURCE
            source = flags.get("source") or variables["source"] or usual
            # Among many models, a name that none has is a mistake.
            aliases = [] if flags.get("all") else ["*"]
            name = flags.get("name") or name_of(source)
            self._data["models"] = {name: {"source": source, "aliases": aliases}}
        elif flags.get("name"):
            raise StartupError("--name is for a model that the settings do not name already.")
        models = self._data["models"]
        names = list(models) if isinstance(models, dict) else []
        if flags.get("all") and names:
            models.setdefault(EVERY_MODEL, {"source": EVERY_MODEL})
        first = ("models", flags["model"] if flags.get("model") in names else [*names, ""][0])
        given = {name for name in FLAGS if flags.get(name) or variables[name]}
        for name in FLAGS[1:]:
            for value, origin in (
                (variables[name], f"{PREFIX}{name.upper()}"),
                (flags.get(name), COMMAND_LINE),
            ):
                for path, each in _meaning(name, value, first, given) if value is not None else ():
                    self._lay(path, each, origin)
        plain = [(path, flags.get(name)) for name, path in PLAIN_FLAGS.items()]
        for path, each in [*plain, *map(_assignment, flags.get("set") or ())]:
            self._lay((*first, *path[1:]) if path[0] == "model" else path, each, COMMAND_LINE)
        self.referenced = referenced
        """The variables that the file reads."""
        self._unread = _unread_variables(referenced)

    def require_intended_keys(self, settings: Settings) -> None:
        """For a server. A variable that was meant to lock it must not leave it open."""
        for name in () if settings.server.api_keys else filter(FOR_A_KEY.search, self._unread):
            raise StartupError(
                f"The variable {name} is not a setting, and the server would have no key. Set "
                f"""{PREFIX}SERVER__API_KEYS='["KEY"]', or unset {name}."""
            )

    def settings(self) -> Settings:
        return validate_section(Settings, self._data, ())

    @contextmanager
    def locating_errors(self) -> Iterator[None]:
        """Adds the file and line, the variable or the flag to every `SettingError`."""
        try:
            yield
        except SettingError as error:
            paths = (error.path[:length] for length in range(len(error.path), -1, -1))
            origin = next((self._origins[path] for path in paths if path in self._origins), None)
            raise StartupError(f"{origin}: {error}" if origin else str(error)) from error

    def _lay_nested_variables(self) -> None:
        try:
            nested = EnvSettingsSource(_Variables)()
        except SettingsError as error:
            names = ", ".join(name for name in os.environ if name.startswith(PREFIX))
            raise StartupError(
                f"""One of {names} is a list or a section, and must be JSON, as in '["a"]'."""
            ) from error
        for path, value in _leaves(nested, ()):
            self._lay(path, value, PREFIX + "__".join(path).upper())

    def _lay(self, path: tuple[str, ...], value: object, origin: str) -> None:
        if value is None:
            return
        section = self._data
        laid: KeyPath = ()
        for depth, wanted in enumerate(path, 1):
            # A variable cannot spell `Llama-3.2`, so LLAMA_3_2 stands for it.
            alike = (key for key in section if _fold(str(key)) == _fold(wanted))
            key = wanted if wanted in section else next(alike, wanted)
            laid = (*laid, key)
            if depth == len(path):
                section[key], self._origins[laid] = value, origin
            elif key not in section or isinstance(section[key], bool):
                section[key], self._origins[laid] = {}, origin
            elif not isinstance(section[key], dict):
                if origin == COMMAND_LINE and isinstance(section[key], list):
                    whole = ".".join(path[:depth])
                    raise StartupError(f"--set: {whole} is a list. Give the whole of it.")
                return  # Validation will report what stands in the way.
            section = section[key]


def _meaning(
    flag: str, value: str, model: tuple[str, ...], given: set[str]
) -> Iterator[tuple[tuple[str, ...], object]]:
    """The settings that a flag stands for. `model` is the path of the first."""
    if flag == "draft":
        if model[1] == DRAFT:
            raise StartupError(f"--draft needs the name '{DRAFT}', which the model has.")
        # It is lazy, since the model that it drafts for has a copy of its own.
        yield ("models", DRAFT), {"source": value, "lazy": True}
        if "quantization" in given and not re.search(r":|gguf", value, re.IGNORECASE):
            yield ("models", DRAFT, "options", "quantization"), "q8_0"
        yield (*model, "defaults", "draft_model"), DRAFT
    elif flag == "quantization":
        yield (*model, "options", flag), value
    else:
        yield ("server", flag) if flag in ServerSettings.model_fields else (*model, flag), value


def _assignment(text: str) -> tuple[tuple[str, ...], object]:
    key, _, value = text.partition("=")
    try:
        if all(path := tuple(key.split("."))) and (parsed := yaml.safe_load(value)) is not None:
            return path, parsed
    except (yaml.YAMLError, ValueError):  # The second is for a date that does not exist.
        pass
    raise StartupError(f"--set {key}: it should be KEY=VALUE, with a value as in the YAML file.")


def _variable(flag: str) -> str | None:
    value = os.environ.get(PREFIX + flag.upper()) or None
    # Kubernetes sets GATEWAY_PORT=tcp://... wherever a service is called "gateway".
    return None if value and value.startswith("tcp://") else value


def _leaves(value: object, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], object]]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _leaves(item, (*path, key))
    else:
        yield path, value


def _fold(key: str) -> str:
    return re.sub(r"[^a-z0-9]", "_", key.lower())


def name_of(source: str) -> str:
    """A hub id as it is. Clients have no need to see a URL, or the folders of a path."""
    if "://" in source:
        return "remote"
    path = Path(os.path.expanduser(source))
    if source.lower().endswith(".gguf"):
        return Path(source.rpartition(":")[2]).stem
    return path.resolve().name if path.exists() else source


def _unread_variables(referenced: set[str]) -> list[str]:
    """Each gets only a warning here, since other programs use this prefix too."""
    known = [PREFIX + name.upper() for name in (*FLAGS, *_Variables.model_fields)]
    unread = []
    for name in sorted(os.environ.keys() - referenced - {CLIENTS_KEY}):
        is_ours = name.startswith(PREFIX) and not OF_A_SERVICE.search(name)
        if is_ours and name.partition("__")[0] not in known:
            logger.warning("The variable %s is not a setting. %s", name, suggest(name, known))
            unread.append(name)
    return unread
