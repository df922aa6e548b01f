"""From the name in a request to the models that its caller may use."""

from collections.abc import Sequence

from gateway.errors import RequestError, SettingError, suggest
from gateway.generation import Generation
from gateway.models.model import HostedModel
from gateway.plugins.manager import Plugins
from gateway.request.context import current_caller
from gateway.settings.schema import ApiKey


class Directory:
    def __init__(
        self, models: Sequence[HostedModel], plugins: Plugins, keys: Sequence[ApiKey]
    ) -> None:
        self._models = models
        self._plugins = plugins
        configured = [model.name for model in models]
        added = plugins.gather("gateway_model_names", configured=configured)
        self.added = {name: plugin for plugin, names in added for name in names}
        """The names that plugins answer to, each with its plugin."""
        for model in models:
            for alias in self.added.keys() & model.settings.aliases:
                problem = f"the plugin '{self.added[alias]}' answers to '{alias}' already."
                raise SettingError(("models", model.name, "aliases"), problem)
        self._names = [*configured, *self.added]
        for index, key in enumerate(keys):
            for name in set(key.models or ()).difference(self._names):
                problem = f"there is no model '{name}'. {suggest(name, self._names)}"
                raise SettingError(("server", "api_keys", index, "models"), problem)

    def names(self) -> list[str]:
        return list(filter(current_caller().may_use, self._names))

    def find(self, name: str) -> HostedModel:
        """A configured model. "default" is the first that the caller may use."""
        for wanted in (name, "*"):
            for model in self._models:
                if wanted == model.name or wanted in model.settings.aliases:
                    return self._allowed([model], name)[0]
            if name == "default":
                return self._allowed(self._models, name)[0]
        raise RequestError(
            f"There is no model '{name}'. This server has: {', '.join(self.names())}.",
            param="model",
            code="model_not_found",
            status=404,
        )

    async def choose(self, generation: Generation) -> Sequence[HostedModel]:
        name = generation.model
        arguments = {"generation": generation, "models": self._models}
        answers = await self._plugins.ask("gateway_choose_model", **arguments)
        if not answers or not (chosen := list(answers[0][1])):
            return [self.find(name)]
        if name in self.added:  # A key has the whole of a route, or none of it.
            return chosen if current_caller().may_use(name) else self._allowed([], name)
        return self._allowed(chosen, name)

    def _allowed(self, models: Sequence[HostedModel], name: str) -> list[HostedModel]:
        if allowed := [model for model in models if current_caller().may_use(model.name)]:
            return allowed
        raise RequestError(
            f"This key may not use '{name}'. It may use: {', '.join(self.names()) or 'no model'}.",
            param="model",
            code="model_not_allowed",
            status=403,
        )
