"""A model, with what only the core may do to it."""

import asyncio
import copy
import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from gateway.backend import Capabilities, Generator, ModelInfo
from gateway.decoding.companions import AuxiliaryModel
from gateway.errors import GatewayError, shutting_down
from gateway.generation import Chat, Generation
from gateway.model import Model, State
from gateway.models.budget import Load
from gateway.models.lease import Leases
from gateway.models.lifecycle import Lifecycle
from gateway.models.loaded import Loaded
from gateway.models.plan import ModelPlan
from gateway.settings.schema import ModelSettings
from gateway.text.prompt import PromptEncoder


class HostedModel(Model):
    def __init__(self, plan: ModelPlan) -> None:
        self.name, self.backend = plan.name, plan.settings.backend
        self.plan = plan
        """What the configuration asks for now. A reload replaces it."""
        self.leases = Leases()
        self.lifecycle = Lifecycle(self.leases)
        """That of its present time in memory, or else of its last."""
        self.prompt_tokens = self.cached_tokens = 0
        self._loaded: Loaded | None = None

    @property
    def settings(self) -> ModelSettings:
        return self.plan.settings

    @property
    def state(self) -> State:
        return self.lifecycle.state

    @property
    def load(self) -> int:
        return sum(1 for lease in list(self.leases) if lease.generation)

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
    def capabilities(self) -> Capabilities:
        return self.loaded.capabilities

    @property
    def context_length(self) -> int | None:
        known = self._loaded and self._loaded.generator.architecture.get("max_length")
        return int(known) if known else self.settings.context_length

    @property
    def seconds_left(self) -> float:
        idle = 0 if self.lifecycle.is_used else time.monotonic() - self.lifecycle.used_at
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

    @property
    def memory_bytes(self) -> int:
        """Its weights, and its KV cache when that is full."""
        if not (loaded := self._loaded):
            return 0
        weights = loaded.generator.architecture.get("weight_bytes", 0)
        return int(weights) + loaded.generator.gauges().get("cache_capacity_bytes", 0)

    async def describe(self) -> ModelInfo | None:
        if loaded := self._loaded:
            return ModelInfo(loaded.capabilities.abilities, self.context_length)
        return await asyncio.to_thread(self.plan.inspect)

    def gauges(self) -> dict[str, int]:
        if self.state != "loaded":
            return {}
        weights = self.generator.architecture.get("weight_bytes")
        known = {"weight_bytes": weights, "context_length": self.context_length}
        return {name: int(it) for name, it in known.items() if it} | dict(self.generator.gauges())

    def auxiliary(self, name: str) -> AuxiliaryModel:
        assert self.loaded.auxiliary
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
    def running_as(self, loaded: Loaded) -> Iterator[None]:
        self.backend, self._loaded = loaded.backend, loaded
        try:
            yield
        finally:
            self._loaded = None


def load_beside(models: Sequence[HostedModel], reclaimable: int) -> Load:
    return Load(
        weights=sum(it.gauges().get("weight_bytes", 0) for it in models),
        reserved=sum(it.untouched_bytes for it in models),
        reclaimable=reclaimable,
    )
