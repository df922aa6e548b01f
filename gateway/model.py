"""A model, as hooks see it."""

from abc import ABC, abstractmethod
from typing import Annotated, Literal, TypeAlias

from gateway.backend import Capabilities, Generator, ModelInfo
from gateway.decoding.companions import AuxiliaryModel
from gateway.errors import UnsupportedError
from gateway.generation import Chat
from gateway.settings.schema import ModelSettings
from gateway.text.prompt import PromptEncoder
from gateway.text.tokenizer import Tokenizer

State: TypeAlias = Literal["unloaded", "loading", "loaded", "failed"]
AUXILIARY = "the name of an auxiliary model"
AuxiliaryName: TypeAlias = Annotated[str | Literal[False], AUXILIARY]
"""The type of a field that names a second model, which the core then loads beside the first."""


class Model(ABC):
    """It is loaded in the hooks that shape a generation. Elsewhere, check its `state`."""

    name: str
    backend: str
    """It may be "auto" until the model has been loaded."""

    @property
    @abstractmethod
    def settings(self) -> ModelSettings: ...

    @property
    @abstractmethod
    def state(self) -> State: ...

    @property
    @abstractmethod
    def load(self) -> int:
        """How many generations are running or waiting."""

    @property
    @abstractmethod
    def generator(self) -> Generator: ...

    @property
    @abstractmethod
    def capabilities(self) -> Capabilities: ...

    @property
    @abstractmethod
    def context_length(self) -> int | None:
        """None if it is unknown, as it may be before the model loads, or on a remote server."""

    @property
    @abstractmethod
    def seconds_left(self) -> float:
        """Until it is unloaded, if no request comes. Infinite for one that stays."""

    @abstractmethod
    async def describe(self) -> ModelInfo | None:
        """It loads nothing. None if the model is not loaded, and its files are not here."""

    @abstractmethod
    def gauges(self) -> dict[str, int]:
        """What it holds now, by the names of the metrics. Empty unless it is loaded."""

    @abstractmethod
    def auxiliary(self, name: str) -> AuxiliaryModel:
        """One that an `AuxiliaryName` field names, in this generation or in the `defaults`."""

    @abstractmethod
    def _encoder(self) -> PromptEncoder: ...

    @property
    def tokenizer(self) -> Tokenizer | None:
        return self.generator.tokenizer

    @property
    def chat_template(self) -> str:
        """The one in use. This and the next two need a `tokenizer`."""
        return self._encoder().source

    def render(self, chat: Chat) -> str:
        return self._encoder().render(chat)

    def encode(self, prompt: Chat | str | tuple[int, ...]) -> list[int]:
        """The ids that the model would read."""
        return self._encoder().encode(prompt)

    def require_tokenizer(self, param: str | None) -> Tokenizer:
        if not self.tokenizer:
            error = UnsupportedError(param, "it has no tokenizer, unless `options` names one")
            error._locate(self.name, self.backend)
            raise error
        return self.tokenizer
