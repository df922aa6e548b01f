"""The record of a model that is in memory, here or in another process."""

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol

from gateway.backend import Capabilities, Generator
from gateway.events import Event
from gateway.generation import Generation
from gateway.models.auxiliary import AuxiliaryModels
from gateway.server import Way
from gateway.settings.schema import ModelSettings
from gateway.text.prompt import PromptEncoder

# The settings that are read for each request, and so need no new load.
READ_LIVE = {"aliases", "defaults", "max_requests"}


class Started(NamedTuple):
    generation: Generation
    way: Way
    events: AsyncIterator[Event]


class Executor(Protocol):
    """Takes a generation through the plugins and the backend, in the process that has the model."""

    async def prepare(self, generation: Generation) -> Generation: ...

    def start(self, generation: Generation) -> AbstractAsyncContextManager[Started]: ...


@dataclass(frozen=True)
class Loaded:
    backend: str
    settings: ModelSettings
    """As they were when it loaded."""
    generator: Generator
    executor: Executor
    auxiliary: AuxiliaryModels | None = None
    """None if it is in another process, which has its own."""

    @cached_property
    def capabilities(self) -> Capabilities:
        return Capabilities.of(self.generator)

    @cached_property
    def encoder(self) -> PromptEncoder:
        assert self.generator.tokenizer
        return PromptEncoder(self.generator.tokenizer, self.settings.chat_template)

    def suits(self, settings: ModelSettings) -> bool:
        needed = (name for name in ModelSettings.model_fields if name not in READ_LIVE)
        return all(getattr(settings, name) == getattr(self.settings, name) for name in needed)
