"""From a model's settings to a loaded model."""

import logging
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass

from gateway.backend import Backend, Generator, Runner
from gateway.candidates import Candidates
from gateway.defaults import Defaults
from gateway.engine.generator import Engine
from gateway.errors import SettingError, StartupError
from gateway.fields import PluginFields
from gateway.settings.schema import ModelSettings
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
        self.settings = settings
        path = ("models", name)
        self.candidates = Candidates(settings, backends, path)
        self.defaults = Defaults(settings.defaults, fields, (*path, "defaults"))

    @contextmanager
    def load(self) -> Iterator[Model]:
        with self.open() as (backend, loaded), ExitStack() as stack:
            if isinstance(loaded, Runner):
                with self._naming_errors():
                    loaded = stack.enter_context(closing(Engine(loaded, self.settings)))
            if loaded.tokenizer:
                self.defaults.check_against(loaded.tokenizer)
            yield Model(self._name, self.settings, backend, loaded, int(time.time()))

    @contextmanager
    def open(self) -> Iterator[tuple[str, Runner | Generator]]:
        """The backend's name, and what it loads."""
        with self._naming_errors():
            backend, options, reason = self.candidates.choose()
            logger.info("Loading %s on %s%s", self._name, backend.name, reason and f": {reason}")
            loaded = backend.load(self.settings, options)
        with closing(loaded):
            yield backend.name, loaded

    @contextmanager
    def _naming_errors(self) -> Iterator[None]:
        try:
            yield
        except SettingError as error:
            raise SettingError(("models", self._name, *error.path), error.problem) from error
        except (StartupError, OSError, ImportError) as error:
            raise StartupError(f"The model '{self._name}' cannot load: {error}") from error
