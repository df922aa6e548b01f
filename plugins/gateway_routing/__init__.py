"""One model name over several models: by conversation and load, with fallbacks and rests."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from itertools import count
from typing import Annotated

from pydantic import BaseModel, Field

from gateway import Affinity, Gateway, Generation, Model, Outcome, SettingError, hookimpl

logger = logging.getLogger("gateway.routing")

Tier = str | Annotated[list[str], Field(min_length=1)]
LONGEST_REST_SECONDS = 600
FAILURES_IN_A_ROW = 3


class Routing:
    class Settings(BaseModel):
        routes: dict[str, Annotated[list[Tier], Field(min_length=1)]] = {}
        health_seconds: float = Field(5, gt=0)
        cooldown_seconds: float = Field(10, ge=0)

    def __init__(self, settings: Settings) -> None:
        self.gateway_reload(settings)
        self._down: set[str] = set()
        self._resting_until: dict[str, float] = {}
        self._failures: Counter[str] = Counter()
        self._chosen_at: dict[str, int] = {}
        self._clock = count()
        self._affinity = Affinity[str]()

    @hookimpl
    def gateway_reload(self, settings: Settings) -> None:
        self._settings = settings
        self._routes = {
            name: [[tier] if isinstance(tier, str) else tier for tier in tiers]
            for name, tiers in settings.routes.items()
        }
        self._members = {name for tiers in self._routes.values() for tier in tiers for name in tier}

    @hookimpl
    def gateway_model_names(self, configured: Sequence[str]) -> list[str]:
        for route, tiers in self._routes.items():
            path = ("plugins", "routing", "routes", route)
            members = [name for tier in tiers for name in tier]
            if route in configured:
                raise SettingError(path, "a model has this name already.")
            for name in members:
                if name not in configured:
                    known = ", ".join(configured)
                    raise SettingError(path, f"there is no model '{name}'. There are: {known}.")
                if members.count(name) > 1:
                    raise SettingError(path, f"'{name}' is listed twice.")
        return list(self._routes)

    @hookimpl
    @asynccontextmanager
    async def gateway_lifespan(self, gateway: Gateway) -> AsyncIterator[None]:
        watcher = asyncio.create_task(self._watch(gateway.models))
        try:
            yield
        finally:
            watcher.cancel()
            await asyncio.wait([watcher])

    @hookimpl
    def gateway_choose_model(
        self, generation: Generation, models: Sequence[Model]
    ) -> list[Model] | None:
        if not (tiers := self._routes.get(generation.model)):
            return None
        ranks = {name: rank for rank, tier in enumerate(tiers) for name in tier}
        now = time.monotonic()

        def preference(model: Model) -> tuple[bool, int, int, int]:
            # One that seems to be down is still tried, last: it may be back, or the only one able.
            unwell = model.name in self._down or self._resting_until.get(model.name, 0) > now
            return unwell, ranks[model.name], model.load, self._chosen_at.get(model.name, -1)

        in_turn = sorted((model for model in models if model.name in ranks), key=preference)
        peers = [each for each in in_turn if preference(each)[:2] == preference(in_turn[0])[:2]]
        if len(ranks) > len(tiers):  # Some tier has several replicas.
            home = self._affinity.home(generation, {each.name: each.load for each in peers})
            in_turn.sort(key=lambda model: model.name != home)
            self._affinity.note(generation, in_turn[0].name)
        self._chosen_at[in_turn[0].name] = next(self._clock)
        return in_turn

    @hookimpl
    def gateway_finished(self, model: Model, outcome: Outcome) -> None:
        error = outcome.error
        self._chosen_at[model.name] = next(self._clock)  # It may have been a fallback.
        if outcome.is_complete:
            self._failures[model.name] = 0
        # A full queue of our own clears as soon as a request ends.
        if model.name not in self._members or not error or error.code == "queue_full":
            return
        if error.status < 429:
            return
        self._failures[model.name] += 1
        # Any other error may be the request's doing, and it would put every replica to rest.
        is_unwell = error.status in (429, 503, 504) or error.code == "upstream_unreachable"
        if is_unwell or self._failures[model.name] >= FAILURES_IN_A_ROW:
            asked = min(error.retry_after or 0, LONGEST_REST_SECONDS)
            seconds = max(self._settings.cooldown_seconds, asked)
            self._resting_until[model.name] = time.monotonic() + seconds
            logger.warning("%s rests for %g seconds: %s", model.name, seconds, error)

    async def _watch(self, models: Sequence[Model]) -> None:
        checks: dict[str, asyncio.Task[None]] = {}
        async with asyncio.TaskGroup() as group:
            while True:
                checks = {name: check for name, check in checks.items() if not check.done()}
                for model in models:
                    if model.name in self._members and model.name not in checks:
                        checks[model.name] = group.create_task(self._check(model))
                await asyncio.sleep(self._settings.health_seconds)

    async def _check(self, model: Model) -> None:
        try:
            healthy = model.state != "loaded" or await model.generator.healthy()
        except Exception:
            logger.exception("The health check of %s failed", model.name)
            healthy = False
        if healthy == (model.name in self._down):
            self._down ^= {model.name}
            logger.warning("%s is %s", model.name, "up again" if healthy else "down")
