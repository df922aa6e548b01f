"""Reads a running server's configuration again, and applies what can change without a restart."""

import asyncio
import logging
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from gateway.core import Core
from gateway.errors import SettingError, StartupError
from gateway.models.model import HostedModel
from gateway.models.pool import LoadError
from gateway.settings.schema import Settings
from gateway.settings.sources import Sources

logger = logging.getLogger("gateway")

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

    async def reload(self) -> Report:
        """Returns once the changed models have loaded. After a `StartupError`, nothing changed."""
        try:
            async with self._one_at_a_time:
                report, changes = await self._apply()
        except StartupError as error:
            logger.error("The configuration was not reloaded: %s", error)
            raise
        # Outside the lock, so that a key can be revoked while a model loads.
        await asyncio.shield(asyncio.gather(*changes))
        logger.info(
            "Reloaded the configuration. Changed: %s", ", ".join(report.changed) or "nothing"
        )
        if report.needs_restart:
            logger.warning("These need a restart: %s", ", ".join(report.needs_restart))
        return report

    async def _apply(self) -> tuple[Report, list[asyncio.Task[None]]]:
        gateway = self._gateway
        if not self._read or gateway.state != "serving":
            state = f"is {gateway.state}" if self._read else "was not started by `gateway serve`"
            raise StartupError(f"The server {state}.")
        sources = await asyncio.to_thread(self._read)
        old, earlier = gateway.settings, list(gateway.models)
        with sources.locating_errors():
            wanted = sources.settings()
            if old.server.api_keys and not wanted.server.api_keys:
                problem = (
                    "with no key left, anyone could use the server. To allow that, restart it."
                )
                raise SettingError(("server", "api_keys"), problem)
            gateway.reconfigure(self._without_restart(old, wanted))
        new = gateway.settings
        report = Report(_differences(old, new), _differences(new, wanted))
        names = {name for name in old.models | new.models if f"models.{name}" in report.changed}
        changes = [gateway.pool.unload(it, math.inf) for it in earlier if it not in gateway.models]
        changes += [self._replace(it, old, report) for it in gateway.models if _is_stale(it, names)]
        tasks = list(map(asyncio.create_task, changes))
        for task in tasks:
            self._changes.add(task)
            task.add_done_callback(self._changes.discard)
        for listener in list(gateway.after_reload):
            await listener()
        return report, tasks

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

    async def _replace(self, model: HostedModel, old: Settings, report: Report) -> None:
        """Its requests finish first, and new ones wait. If it fails, it goes back to how it was."""
        gateway = self._gateway
        async with self._turns.setdefault(model, asyncio.Lock()):
            with gateway.pool.holding(model):
                was_loaded = model.state == "loaded"
                await gateway.pool.unload(model, math.inf)
                if model not in gateway.models or (model.settings.lazy and not was_loaded):
                    return
                try:
                    await gateway.load(model, is_urgent=True)
                except LoadError as error:
                    report.failed[model.name] = str(error.cause)
                    with suppress(StartupError, LoadError):
                        if was_loaded and model in gateway.models and model.name in old.models:
                            await self._restore(model, old)
                            report.changed = [
                                it for it in report.changed if it != f"models.{model.name}"
                            ]

    async def _restore(self, model: HostedModel, old: Settings) -> None:
        now = self._gateway.settings
        models = now.models | {model.name: old.models[model.name]}
        self._gateway.reconfigure(now.model_copy(update={"models": models}))
        logger.warning("%s goes back to its earlier settings", model.name)
        await self._gateway.load(model, is_urgent=True)


def _is_stale(model: HostedModel, changed: set[str]) -> bool:
    if model.state != "loaded":
        return model.name in changed
    return not model.can_keep_for(model.settings) or bool(model.loaded.auxiliary.tried & changed)


def _differences(old: Settings, new: Settings) -> list[str]:
    found = []
    for name, section in old:
        before, after = dict(section), dict(getattr(new, name))
        found += [f"{name}.{it}" for it in before | after if before.get(it) != after.get(it)]
    return found
