"""Reads a running server's configuration again, and applies what can change without a restart."""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Coroutine
from contextvars import Context
from dataclasses import dataclass, field
from typing import Any

from gateway.core import Core
from gateway.errors import SettingError, StartupError
from gateway.models.discovery import Expansion
from gateway.models.files import identify_files
from gateway.models.model import HostedModel
from gateway.models.pool import LoadError
from gateway.settings.schema import ModelSettings, Settings
from gateway.settings.sources import Sources

logger = logging.getLogger("gateway")

# Requests for a loaded model make the disk be read at most this often.
RESCAN_SECONDS = 10
LIVE_SERVER_SETTINGS = {
    "api_keys",
    "share_cache",
    "image_hosts",
    "keep_alive_seconds",
    "drain_seconds",
    "log_prompts",
}


@dataclass
class Report:
    """Settings are named by their paths."""

    changed: list[str] = field(default_factory=list)
    needs_restart: list[str] = field(default_factory=list)
    failed: dict[str, str] = field(default_factory=dict)
    """Why a model did not load, by its name."""


class Reloader:
    def __init__(self, gateway: Core, read: Callable[[], Sources] | None) -> None:
        self._gateway, self._read = gateway, read
        self._changes: set[asyncio.Task[None]] = set()
        self._one_at_a_time = asyncio.Lock()
        self._turns: dict[HostedModel, asyncio.Lock] = {}
        self._next_scan: asyncio.Task[None] | None = None
        self._scanned_at = time.monotonic()

    async def reload(self) -> Report:
        """Returns once the changed models have loaded. After a `StartupError`, nothing changed."""
        try:
            async with self._one_at_a_time:
                report = await self._read_again()
        except StartupError as error:
            logger.error("The configuration was not reloaded: %s", error)
            raise
        # Outside the lock, so that a key can be revoked while a model loads.
        # An earlier reload may have made the same change, and still be loading.
        await asyncio.shield(asyncio.gather(*self._changes))
        logger.info(
            "Reloaded the configuration. Changed: %s", ", ".join(report.changed) or "nothing"
        )
        if report.needs_restart:
            logger.warning("These need a restart: %s", ", ".join(report.needs_restart))
        return report

    async def rescan(self, waits: bool) -> None:
        """Applies changes to the models on disk, and none from the file of settings."""
        if not (waits or time.monotonic() - self._scanned_at > RESCAN_SECONDS):
            return
        # Callers share a scan that has not begun, since one that has may miss what they expect.
        if not self._next_scan:
            self._next_scan = self._begin(self._scan())
        if waits:
            await asyncio.shield(self._next_scan)

    async def _scan(self) -> None:
        gateway = self._gateway
        async with self._one_at_a_time:
            self._next_scan, self._scanned_at = None, time.monotonic()
            if gateway.state != "serving":
                return
            try:
                models, expansion, has_changed = await asyncio.to_thread(self._on_disk)
                if has_changed:
                    wanted = gateway.settings.model_copy(update={"models": models})
                    report = await self._apply(wanted, expansion)
                    logger.info("These have changed on disk: %s", ", ".join(report.changed))
            except StartupError as error:
                logger.error("The models on disk were not read again: %s", error)

    def _on_disk(self) -> tuple[dict[str, ModelSettings], Expansion, bool]:
        gateway = self._gateway
        now, expansion = gateway.settings.models, gateway.discovery.expand(gateway.given_models)
        # A model that failed to reload has gone back to its earlier settings, and stays with them.
        models = {
            name: now[name] if own == gateway.expansion.models.get(name) else own
            for name, own in expansion.models.items()
        }
        found = (model.plan for model in gateway.models if model.name in expansion.found)
        is_replaced = any(plan.files != identify_files(plan.settings) for plan in found)
        return models, expansion, is_replaced or models != now

    async def _read_again(self) -> Report:
        gateway = self._gateway
        if not self._read or gateway.state != "serving":
            state = f"is {gateway.state}" if self._read else "was not started by `gateway serve`"
            raise StartupError(f"The server {state}.")
        sources = await asyncio.to_thread(self._read)
        with sources.locating_errors():
            given = sources.settings()
            expansion = await asyncio.to_thread(gateway.discovery.expand, given.models)
            wanted = given.model_copy(update={"models": expansion.models})
            report = await self._apply(wanted, expansion)
        gateway.given_models = given.models
        return report

    async def _apply(self, wanted: Settings, expansion: Expansion) -> Report:
        gateway = self._gateway
        old, earlier = gateway.settings, list(gateway.models)
        files = {model.name: model.plan.files for model in earlier}
        self._check(old, new := self._without_restart(old, wanted))
        gateway.reconfigure(new, expansion)
        report = Report(_differences(old, new), _differences(new, wanted))
        plans = (model.plan for model in gateway.models)
        replaced = {it.name for it in plans if files.get(it.name, it.files) != it.files}
        if not old.server.ray:
            report.changed += sorted({f"models.{it}" for it in replaced}.difference(report.changed))
        names = {name for name in old.models | new.models if f"models.{name}" in report.changed}
        gone = (model for model in earlier if model not in gateway.models)
        unloads = [self._begin(gateway.pool.unload(model, math.inf)) for model in gone]
        stale = (model for model in gateway.models if self._is_stale(model, names, replaced))
        for model in stale:
            self._begin(self._replace(model, old, unloads, report))
        for listener in list(gateway.after_reload):
            await listener()
        return report

    def _begin(self, change: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        self._changes.add(task := asyncio.create_task(change, context=Context()))
        task.add_done_callback(self._changes.discard)
        return task

    def _check(self, old: Settings, new: Settings) -> None:
        if old.server.api_keys and not new.server.api_keys:
            problem = "with no key left, anyone could use the server. To allow that, restart it."
            raise SettingError(("server", "api_keys"), problem)
        for name, model in new.models.items():
            for key, other in self._gateway.default_auxiliary(model).items():
                if other == name or other not in list(new.models):
                    raise SettingError(
                        ("models", name, "defaults", key), f"'{other}' is no other model's name."
                    )

    def _is_stale(self, model: HostedModel, changed: set[str], replaced: set[str]) -> bool:
        """`replaced` has the models whose files are not those of the last reading."""
        if model.name in replaced & changed:
            return True
        if model.state != "loaded":
            return model.name in changed
        # Of the copies of other models in another process, only the usual ones are known here.
        usual = self._gateway.default_auxiliary(model.settings).values()
        copies = model.loaded.auxiliary.tried if model.loaded.auxiliary else set(usual)
        return not model.loaded.suits(model.settings) or bool(copies & changed)

    def _without_restart(self, old: Settings, new: Settings) -> Settings:
        live = {name: getattr(new.server, name) for name in LIVE_SERVER_SETTINGS}
        plugins = dict(old.plugins)
        for name in old.plugins | new.plugins:
            if self._gateway.plugins.can_reload(name, old.plugins, new.plugins):
                plugins.pop(name, None)
                plugins |= {name: new.plugins[name]} if name in new.plugins else {}
        update: dict[str, Any] = {"server": old.server.model_copy(update=live), "plugins": plugins}
        if not old.server.ray:  # Replicas have their own copy, and other fronts may share them.
            update |= {"limits": new.limits, "models": new.models}
        return old.model_copy(update=update)

    async def _replace(
        self, model: HostedModel, old: Settings, unloads: list[asyncio.Task[None]], report: Report
    ) -> None:
        """Its requests finish first, and new ones wait. If it fails, it goes back to how it was."""
        gateway = self._gateway
        async with self._turns.setdefault(model, asyncio.Lock()):
            await asyncio.gather(*unloads)  # It may need their memory, and their users may need it.
            with gateway.pool.holding(model):
                was_loaded = model.state == "loaded"
                await gateway.pool.unload(model, math.inf)
                if model not in gateway.models or (model.settings.lazy and not was_loaded):
                    return
                tried = model.plan
                try:
                    await gateway.load(model, is_urgent=True)
                except LoadError as error:
                    report.failed[model.name] = str(error.cause)
                    is_latest = model in gateway.models and model.plan is tried
                    if was_loaded and is_latest and model.name in old.models:
                        report.changed = [
                            it for it in report.changed if it != f"models.{model.name}"
                        ]
                        await self._restore(model, old.models[model.name])

    async def _restore(self, model: HostedModel, earlier: ModelSettings) -> None:
        now, lost = self._gateway.settings, model.settings.adapters.keys() - earlier.adapters.keys()
        keys = [
            key.model_copy(
                update={"models": key.models and [it for it in key.models if it not in lost]}
            )
            for key in now.server.api_keys
        ]
        server = now.server.model_copy(update={"api_keys": keys})
        logger.warning("%s goes back to its earlier settings", model.name)
        try:
            update = {"server": server, "models": now.models | {model.name: earlier}}
            self._gateway.reconfigure(now.model_copy(update=update))
            await self._gateway.load(model, is_urgent=True)
        except (StartupError, LoadError) as error:
            logger.error("%s cannot go back: %s", model.name, error)


def _differences(old: Settings, new: Settings) -> list[str]:
    found = []
    for name, section in old:
        before, after = dict(section), dict(getattr(new, name))
        found += [f"{name}.{it}" for it in before | after if before.get(it) != after.get(it)]
    return found
