"""From a model's settings to a loaded model."""

import logging
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from functools import cached_property

from gateway.backend import Backend, Generator, Runner
from gateway.candidates import Candidates
from gateway.defaults import Defaults
from gateway.engine.generator import Engine
from gateway.errors import GatewayError, SettingError, StartupError, UnsupportedError
from gateway.fields import PluginFields
from gateway.generation import Chat
from gateway.settings.schema import ModelSettings
from gateway.text.prompt import PromptEncoder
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
    _open: Counter[str] = field(default_factory=Counter, init=False, repr=False)

    @property
    def load(self) -> int:
        """How many generations are running or waiting."""
        return self._open.total()

    @property
    def tokenizer(self) -> Tokenizer | None:
        return self.generator.tokenizer

    @property
    def chat_template(self) -> str:
        """The one in use. This and the next two need a `tokenizer`."""
        return self._encoder.source

    def render(self, chat: Chat) -> str:
        return self._encoder.render(chat)

    def encode(self, prompt: Chat | str | tuple[int, ...]) -> list[int]:
        """The ids that the model would read."""
        return self._encoder.encode(prompt)

    def require_tokenizer(self, param: str | None) -> Tokenizer:
        if not self.tokenizer:
            error = UnsupportedError(param, "it has no tokenizer, unless `options` names one")
            error.locate(self.name, self.backend)
            raise error
        return self.tokenizer

    @cached_property
    def _encoder(self) -> PromptEncoder:
        return PromptEncoder(self.require_tokenizer(None), self.settings.chat_template)

    @contextmanager
    def admitting(self, request_id: str) -> Iterator[None]:
        """Not for plugins."""
        if request_id not in self._open and len(self._open) >= self.settings.max_requests:
            raise GatewayError(
                f"The model's queue is full, with {len(self._open)} requests. Try again shortly.",
                code="queue_full",
                status=429,
            )
        self._open[request_id] += 1
        try:
            yield
        finally:
            self._open[request_id] -= 1
            if not self._open[request_id]:
                del self._open[request_id]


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
