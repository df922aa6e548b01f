"""From a model's settings to a loaded model."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress

from gateway.backend import Backend, Generator, ModelInfo, Runner
from gateway.engine.engine import Engine
from gateway.engine.watchdog import Watchdog
from gateway.errors import SettingError, StartupError
from gateway.models.budget import MemoryShortageError
from gateway.models.candidates import Candidates
from gateway.models.defaults import Defaults
from gateway.models.files import identify_files
from gateway.plugins.fields import PluginFields
from gateway.prompt_cache.cache import SnapshotCache
from gateway.settings.schema import ModelSettings

logger = logging.getLogger("gateway")


class ModelPlan:
    """A model whose settings have all been checked, which is quick where loading is slow."""

    def __init__(
        self,
        name: str,
        settings: ModelSettings,
        backends: Mapping[str, Backend],
        fields: Mapping[str, PluginFields],
        prompt_cache: SnapshotCache,
        suggest: Callable[[str], str],
    ) -> None:
        """`suggest` gives a sentence with the nearest name to a source that is not there."""
        self.name, self._prompt_cache, self._suggest = name, prompt_cache, suggest
        self.settings, self.files = settings, identify_files(settings)
        path = ("models", name)
        self.candidates = Candidates(settings, backends, path)
        self.defaults = Defaults(settings.defaults, fields, (*path, "defaults"))

    def inspect(self) -> ModelInfo | None:
        with suppress(Exception):  # Files can be odd in any way, and loading will say how.
            return self.candidates.inspect()
        return None

    def fetch(self) -> None:
        with self._naming_errors():
            backend, options, _ = self.candidates.choose()
            if not backend.fetch:
                raise StartupError(f"the backend '{backend.name}' has nothing to download.")
            backend.fetch(self.settings, options)

    @contextmanager
    def load(self, watchdog: Watchdog) -> Iterator[tuple[str, Generator]]:
        settings = watchdog.attached_to(self.settings)
        with self.open(settings) as (backend, loaded), ExitStack() as stack:
            if isinstance(loaded, Runner):
                store = None
                if loaded.capacity.can_save and not self.settings.deterministic:
                    opening = self._prompt_cache.open(self.name, loaded.fingerprint)
                    store = stack.enter_context(opening)
                with self._naming_errors():
                    loaded = stack.enter_context(closing(Engine(loaded, settings, store)))
            self.adopt(loaded)
            yield backend, loaded

    def adopt(self, loaded: Generator) -> None:
        """Checks the `defaults` against the loaded model, and takes its own sampling settings."""
        if loaded.tokenizer:
            self.defaults.check_against(loaded.tokenizer)
        is_wanted = self.settings.model_defaults
        self.defaults.adopt(self.name, loaded.sampling_defaults, is_wanted=is_wanted)

    @contextmanager
    def open(
        self, settings: ModelSettings | None = None
    ) -> Iterator[tuple[str, Runner | Generator]]:
        """The backend's name, and what it loads."""
        with self._naming_errors():
            backend, options, reason = self.candidates.choose()
            logger.info("Loading %s on %s%s", self.name, backend.name, reason and f": {reason}")
            loaded = backend.load(settings or self.settings, options)
        with closing(loaded):
            for name in (it for it in self.settings.adapters if it not in loaded.adapters):
                problem = f"the backend '{backend.name}' applies no adapter to this model."
                raise SettingError(("models", self.name, "adapters", name), problem)
            yield backend.name, loaded

    @contextmanager
    def _naming_errors(self) -> Iterator[None]:
        try:
            yield
        except SettingError as error:
            problem = error.problem + (self._hint() if error.path == ("source",) else "")
            raise SettingError(("models", self.name, *error.path), problem) from error
        except MemoryShortageError as error:
            raise MemoryShortageError(f"The model '{self.name}' cannot load: {error}") from None
        except (StartupError, OSError, ImportError) as error:
            raise StartupError(
                f"The model '{self.name}' cannot load: {error}{self._hint()}"
            ) from error

    def _hint(self) -> str:
        return "" if self.inspect() else self._suggest(self.settings.source)
