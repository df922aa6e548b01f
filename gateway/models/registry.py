"""From the name in a request to the models that its API key may use."""

import logging
from collections.abc import Sequence

from gateway.errors import RequestError, SettingError, nearest, suggest
from gateway.generation import Generation
from gateway.models.model import HostedModel
from gateway.plugins.manager import Plugins
from gateway.settings.schema import ApiKey, Settings

logger = logging.getLogger("gateway")

MOST_NAMES = 30


def may_use(key: ApiKey | None, name: str) -> bool:
    return not key or key.models is None or name in key.models


class ModelRegistry:
    def __init__(
        self, models: Sequence[HostedModel], settings: Settings, plugins: Plugins, *, may_grow: bool
    ) -> None:
        """The models may not have these settings yet. If they `may_grow`, a key can name others."""
        self._models = models
        self._plugins = plugins
        configured = [model.name for model in models]
        added = plugins.gather("gateway_model_names", configured=configured)
        self.added = {name: plugin for plugin, names in added for name in names}
        """The names that plugins answer to, each with its plugin."""
        self._bases = {name: it for it in models for name in settings.models[it.name].adapters}
        for name, model in settings.models.items():
            for alias in self.added.keys() & {*model.aliases, *model.adapters}:
                problem = f"the plugin '{self.added[alias]}' answers to '{alias}' already."
                raise SettingError(("models", name, "aliases"), problem)
        self._names = [*configured, *self._bases, *self.added]
        for index, key in enumerate(settings.server.api_keys):
            for name in set(key.models or ()).difference(self._names):
                problem = f"there is no model '{name}'. {suggest(name, self._names)}"
                error = SettingError(("server", "api_keys", index, "models"), problem)
                if not may_grow:
                    raise error
                logger.warning("%s", error)

    def names(self, key: ApiKey | None) -> list[str]:
        return [name for name in self._names if may_use(key, name)]

    def is_at_hand(self, name: str) -> bool:
        """Whether it means a route, or a model that is loaded."""
        try:
            return name in self.added or self.find(name, None).state == "loaded"
        except RequestError:
            return False

    def adapter(self, name: str, key: ApiKey | None) -> str | None:
        """The one that a name means. So does "default", for a key that may use no model itself."""
        if name == "default" and key and not any(may_use(key, it.name) for it in self._models):
            return next((each for each in self._bases if may_use(key, each)), None)
        return name if name in self._bases else None

    def find(self, name: str, key: ApiKey | None) -> HostedModel:
        """A configured model, or an adapter's base. "default" is the first that the key may use."""
        if adapter := self.adapter(name, key):
            return (
                self._bases[adapter] if may_use(key, adapter) else self._allowed([], name, key)[0]
            )
        for wanted in (name, "*"):
            for model in self._models:
                if wanted == model.name or wanted in model.settings.aliases:
                    return self._allowed([model], name, key)[0]
            if name == "default" and self._models:
                return self._allowed(self._models, name, key)[0]
        names = self.names(key)
        listed = ", ".join(names[:MOST_NAMES]) or "none"
        if len(names) > MOST_NAMES:
            listed += f", and {len(names) - MOST_NAMES} more"
        match = nearest(name, names)
        hint = f" Did you mean '{match}'?" if match else ""
        raise RequestError(
            f"There is no model '{name}'.{hint} This server has: {listed}.",
            param="model",
            code="model_not_found",
            status=404,
        )

    async def choose(self, generation: Generation, key: ApiKey | None) -> Sequence[HostedModel]:
        """Its `adapter` must have been set."""
        name = generation.model
        arguments = {"generation": generation, "models": self._models}
        answers = await self._plugins.ask("gateway_choose_model", **arguments)
        if generation.adapter:  # The hooks may refuse it, but only its base can serve it.
            return [self.find(generation.adapter, key)]
        if not answers or not (chosen := list(answers[0][1])):
            return [self.find(name, key)]
        if name in self.added:  # A key has the whole of a route, or none of it.
            return chosen if may_use(key, name) else self._allowed([], name, key)
        return self._allowed(chosen, name, key)

    def _allowed(
        self, models: Sequence[HostedModel], name: str, key: ApiKey | None
    ) -> list[HostedModel]:
        if allowed := [model for model in models if may_use(key, model.name)]:
            return allowed
        offered = ", ".join(self.names(key)) or "no model"
        raise RequestError(
            f"This key may not use '{name}'. It may use: {offered}.",
            param="model",
            code="model_not_allowed",
            status=403,
        )
