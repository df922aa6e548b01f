"""A model, as hooks see it."""

import copy
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from gateway.backend import Generator
from gateway.errors import GatewayError, UnsupportedError, shutting_down
from gateway.generation import Chat, Generation
from gateway.settings.schema import ModelSettings
from gateway.text.prompt import PromptEncoder
from gateway.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Loaded:
    generator: Generator
    chat_template: str | None

    @cached_property
    def encoder(self) -> PromptEncoder:
        assert self.generator.tokenizer
        return PromptEncoder(self.generator.tokenizer, self.chat_template)


class Model:
    """It is loaded in the hooks that shape a generation. Elsewhere, check its `state`."""

    def __init__(self, name: str, settings: ModelSettings) -> None:
        self.name = name
        self.settings = settings
        self.backend = settings.backend
        """It may be "auto" until the model has been loaded."""
        self.state: Literal["unloaded", "loading", "loaded", "failed"] = "unloaded"
        self._loaded: Loaded | None = None
        self._open = defaultdict[str | None, Counter[str]](Counter)  # By key, then by request.

    @property
    def load(self) -> int:
        """How many generations are running or waiting."""
        return sum(requests.total() for requests in self._open.values())

    @property
    def generator(self) -> Generator:
        return self._require_loaded().generator

    @property
    def tokenizer(self) -> Tokenizer | None:
        return self.generator.tokenizer

    @property
    def context_length(self) -> int | None:
        """None if it is unknown, as it may be before the model loads, or on a remote server."""
        known = self._loaded and self._loaded.generator.architecture.get("max_length")
        return int(known) if known else self.settings.context_length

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

    def _require_loaded(self) -> Loaded:
        if not (loaded := self._loaded):
            raise shutting_down()
        return loaded

    def _encoder(self) -> PromptEncoder:
        self.require_tokenizer(None)
        return self._require_loaded().encoder


class HostedModel(Model):
    """With what only the core may do to it."""

    failure: GatewayError | None = None
    """Set while it is hung, or its process is being replaced. Requests get this at once."""

    def ending_its_turn(self, generation: Generation) -> Generation:
        """A chat stops where the template ends a turn, whatever the model's files say."""
        sampling, is_chat = generation.sampling, isinstance(generation.prompt, Chat)
        if not (is_chat and generation.renders_here and self.tokenizer) or sampling.ignore_eos:
            return generation
        if (token := self._encoder().turn_end) is None:
            return generation
        update = {"stop_token_ids": [*sampling.stop_token_ids, token]}
        return replace(generation, sampling=sampling.model_copy(update=update))

    def require_working(self) -> None:
        if self.failure:
            # One that is raised again and again grows a long traceback.
            raise copy.copy(self.failure)

    @contextmanager
    def running_on(self, backend: str, generator: Generator) -> Iterator[None]:
        self.backend, self._loaded = backend, Loaded(generator, self.settings.chat_template)
        try:
            yield
        finally:
            self._loaded = None

    @contextmanager
    def admitting(self, request_id: str, key: str | None) -> Iterator[None]:
        """A full queue still takes a key that has under its share, so none can lock others out."""
        most, own = self.settings.max_requests, self._open[key]
        sizes = [len(each) for each in self._open.values() if each or each is own]
        if request_id not in own and sum(sizes) >= most and len(own) >= most / len(sizes):
            raise GatewayError(
                f"The model's queue is full, at its max_requests of {most}. Try again shortly.",
                code="queue_full",
                status=429,
            )
        own[request_id] += 1
        try:
            yield
        finally:
            own[request_id] -= 1
            if not own[request_id]:
                del own[request_id]
