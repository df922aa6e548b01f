"""From a model's settings to a loaded model."""

import logging
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass

from gateway.backend import Backend, Generator, Runner
from gateway.defaults import Defaults
from gateway.engine.generator import Engine
from gateway.errors import SettingError, StartupError, suggest
from gateway.fields import PluginFields
from gateway.settings.schema import ModelSettings
from gateway.settings.section import validate_section
from gateway.text.tokenizer import Tokenizer

logger = logging.getLogger("gateway")


@dataclass(frozen=True, eq=False)
class Model:
    """A loaded model, as hooks see it."""

    name: str
    settings: ModelSettings
    backend: str
    generator: Generator
    created: int

    @property
    def tokenizer(self) -> Tokenizer | None:
        return self.generator.tokenizer


class ModelPlan:
    """A model whose settings have all been checked, which is quick where loading is slow."""

    def __init__(
        self,
        name: str,
        settings: ModelSettings,
        backends: Mapping[str, Backend],
        fields: Mapping[str, PluginFields],
    ) -> None:
        self._name = name
        self._settings = settings
        self._backend = self._choose(backends)
        path = ("models", name)
        self._options = validate_section(
            self._backend.options, settings.options, (*path, "options")
        )
        self.defaults = Defaults(settings.defaults, fields, (*path, "defaults"))

    @contextmanager
    def load(self) -> Iterator[Model]:
        logger.info("Loading %s on %s", self._name, self._backend.name)
        try:
            generator = self._start()
        except SettingError as error:
            raise SettingError(("models", self._name, *error.path), error.problem) from error
        except (StartupError, OSError) as error:
            raise StartupError(f"The model '{self._name}' cannot load: {error}") from error
        with closing(generator):
            if generator.tokenizer:
                self.defaults.check_against(generator.tokenizer)
            yield Model(self._name, self._settings, self._backend.name, generator, int(time.time()))

    def _start(self) -> Generator:
        loaded = self._backend.load(self._settings, self._options)
        if not isinstance(loaded, Runner):
            return loaded
        try:
            return Engine(loaded, self._settings)
        except BaseException:
            loaded.close()
            raise

    def _choose(self, backends: Mapping[str, Backend]) -> Backend:
        wanted, source = self._settings.backend, self._settings.source
        if wanted in backends:
            return backends[wanted]
        if wanted != "auto":
            hint = suggest(wanted, ["auto", *backends])
            raise SettingError(("models", self._name, "backend"), f"no backend '{wanted}'. {hint}")
        for backend in backends.values():
            if backend.suits(source):
                return backend
        raise SettingError(
            ("models", self._name, "source"),
            f"no backend serves such a source. Installed: {', '.join(backends) or 'none'}.",
        )
