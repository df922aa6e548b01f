"""A model, with what only the core may do to it."""

import copy
import math
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property

from gateway.backend import Generator
from gateway.context import RequestContext
from gateway.decoding.companions import AuxiliaryModel
from gateway.errors import GatewayError, shutting_down
from gateway.generation import Chat, Generation
from gateway.model import Model, State
from gateway.models.auxiliary import AuxiliaryModels
from gateway.models.defaults import Defaults
from gateway.models.lifecycle import Lifecycle
from gateway.settings.schema import ModelSettings
from gateway.text.prompt import PromptEncoder

# The settings that are read for each request, and so need no new load.
READ_LIVE = {"aliases", "defaults", "max_requests"}


@dataclass(eq=False)
class Running:
    """A generation that is waiting or under way."""

    context: RequestContext
    began: float = field(default_factory=time.monotonic)
    tokens: int = 0


@dataclass(frozen=True)
class Loaded:
    generator: Generator
    auxiliary: AuxiliaryModels
    chat_template: str | None

    @cached_property
    def encoder(self) -> PromptEncoder:
        assert self.generator.tokenizer
        return PromptEncoder(self.generator.tokenizer, self.chat_template)


class HostedModel(Model):
    defaults: Defaults

    def __init__(self, name: str, settings: ModelSettings) -> None:
        self.name, self.settings, self.backend = name, settings, settings.backend
        self.loaded_with = settings
        """The backend has this very object, also after a reload."""
        self.running: list[Running] = []
        self.prompt_tokens = self.cached_tokens = 0
        self.lifecycle = Lifecycle()
        """That of its present time in memory, or else of its last."""
        self._loaded: Loaded | None = None
        self._open = defaultdict[str | None, Counter[str]](Counter)  # By key, then by request.

    @property
    def state(self) -> State:
        return self.lifecycle.state

    @property
    def load(self) -> int:
        return sum(requests.total() for requests in self._open.values())

    @property
    def loaded(self) -> Loaded:
        if loaded := self._loaded:
            return loaded
        if self.lifecycle.has_loaded:
            raise shutting_down()
        message = f"The model '{self.name}' is not loaded."
        raise GatewayError(message, code="model_unavailable", status=503)

    @property
    def generator(self) -> Generator:
        return self.loaded.generator

    @property
    def context_length(self) -> int | None:
        known = self._loaded and self._loaded.generator.architecture.get("max_length")
        return int(known) if known else self.settings.context_length

    @property
    def seconds_left(self) -> float:
        idle = 0 if self.lifecycle.users else time.monotonic() - self.lifecycle.used_at
        return (self.settings.idle_seconds or math.inf) - idle

    @property
    def is_in_memory(self) -> bool:
        return self._loaded is not None

    @property
    def untouched_bytes(self) -> int:
        """What its KV cache will take as it fills, and has not taken yet."""
        if not self._loaded:
            return 0
        reserved = self._loaded.generator.architecture.get("reserved_bytes", 0)
        return int(reserved and max(reserved - self.gauges().get("cache_bytes", 0), 0))

    def can_keep_for(self, settings: ModelSettings) -> bool:
        return all(
            it == getattr(self.loaded_with, name) for name, it in settings if name not in READ_LIVE
        )

    def gauges(self) -> dict[str, int]:
        if self.state != "loaded":
            return {}
        weights = self.generator.architecture.get("weight_bytes")
        known = {"weight_bytes": weights, "context_length": self.context_length}
        return {name: int(it) for name, it in known.items() if it} | dict(self.generator.gauges())

    def auxiliary(self, name: str) -> AuxiliaryModel:
        return self.loaded.auxiliary[name]

    def _encoder(self) -> PromptEncoder:
        self.require_tokenizer(None)
        return self.loaded.encoder

    def with_turn_end(self, generation: Generation) -> Generation:
        """A chat stops where the template ends a turn, whatever the model's files say."""
        sampling, is_chat = generation.sampling, isinstance(generation.prompt, Chat)
        if not (is_chat and generation.renders_here and self.tokenizer) or sampling.ignore_eos:
            return generation
        if (token := self._encoder().turn_end) is None:
            return generation
        update = {"stop_token_ids": [*sampling.stop_token_ids, token]}
        return replace(generation, sampling=sampling.model_copy(update=update))

    def require_working(self) -> None:
        if outage := self.lifecycle.outage:
            # One that is raised again and again grows a long traceback.
            raise copy.copy(outage)

    @contextmanager
    def running_on(
        self, backend: str, generator: Generator, auxiliary: AuxiliaryModels
    ) -> Iterator[None]:
        self.backend = backend
        self._loaded = Loaded(generator, auxiliary, self.settings.chat_template)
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
