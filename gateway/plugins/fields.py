"""The request fields that plugins declare."""

from collections.abc import Container, Iterator, Mapping
from typing import Any

from pydantic import BaseModel

from gateway.errors import KeyPath, RequestError, SettingError, StartupError
from gateway.generation import Generation, Sampling
from gateway.model import AUXILIARY
from gateway.plugins.attribution import attribute_errors
from gateway.plugins.manager import Plugins, plugin_label
from gateway.settings.section import validate_section
from gateway.utils.validation import FormValues, validate_request

ADVICE = "Rename one, or turn a plugin off with `plugins: {NAME: false}`."


class PluginFields:
    """Those of one dialect."""

    def __init__(self, plugins: Plugins, dialect: str) -> None:
        self.models: list[type[BaseModel]] = []
        self.owners: dict[str, str] = {}
        self.aliases: dict[str, str] = {}
        self.openai_only: set[str] = set()
        """Those whose results only OpenAI's layout has a place for."""
        self._auxiliary: list[str] = []
        for plugin, model in plugins.gather("gateway_request_fields", dialect=dialect):
            if not (isinstance(model, type) and issubclass(model, BaseModel)):
                raise StartupError(
                    f"The plugin '{plugin}' must give its fields as a pydantic class."
                )
            self.models.append(model)
            self.aliases |= getattr(model, "aliases", {})
            self.openai_only.update(getattr(model, "openai_only", ()))
            for name, field in model.model_fields.items():
                if field.validation_alias or field.is_required():
                    raise StartupError(
                        f"The plugin '{plugin}' must give '{name}' a default, and no alias."
                    )
                if name in self.owners or name in Sampling.model_fields:
                    other = f"'{self.owners[name]}'" if name in self.owners else "the core"
                    raise StartupError(
                        f"The plugin '{plugin}' and {other} both claim '{name}'. " + ADVICE
                    )
                self.owners[name] = plugin
                self._auxiliary += [name] * (AUXILIARY in field.metadata)

    def auxiliary_names(self, given: Mapping[str, Any]) -> dict[str, str]:
        """The second models that these values name, by field."""
        return {field: given[field] for field in self._auxiliary if given.get(field)}

    def from_request(
        self, body: Mapping[str, Any], aliased: Mapping[str, str], context: object
    ) -> dict[str, Any]:
        """The validated values of the fields that `body` has. Some came by an alias."""
        fields: dict[str, Any] = {}
        for model in self.models:
            given = _part(model, body)
            if (own := _part(model, aliased)) and hasattr(model, "from_aliases"):
                with attribute_errors(plugin_label(self.owners[next(iter(own))])):
                    given = model.from_aliases(given, set(own.values()))
            fields |= given | _given([validate_request(model, _part(model, given), context)])
        return fields

    def from_features(self, generation: Generation) -> Iterator[tuple[str, Any, str]]:
        """The fields that its tools, format and thinking stand for: each name, value and path.

        A value is None where the request could have given it, and did not.
        """
        for name in ("tools", "format", "thinking"):
            if (feature := getattr(generation, name)) is None:
                continue
            owners = [each for each in self.models if hasattr(each, f"from_{name}")]
            if not owners and not feature.is_idle:
                problem = "is not supported: no plugin that is on provides it for this route"
                message = f"{feature.param} {problem}."
                raise RequestError(message, param=feature.param, code="unsupported_parameter")
            for owner in owners:
                for field, value in getattr(owner, f"from_{name}")(feature).items():
                    yield field, value, feature.param

    def from_settings(self, section: Mapping[str, Any], path: KeyPath) -> dict[str, Any]:
        return _given([validate_section(each, _part(each, section), path) for each in self.models])

    def first_of(self, plugin: str, given: Container[str]) -> str | None:
        """The first of a plugin's fields that a request has."""
        own = (name for name, owner in self.owners.items() if owner == plugin)
        return next((name for name in own if name in given), None)

    def takes(self, name: str, value: object) -> bool:
        try:
            return name in self.from_settings({name: value}, ())
        except SettingError:
            return False

    def filled(self, given: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
        """`given`, and the defaults that each plugin's `defaults_for` lets stand beside it."""
        kept: dict[str, Any] = {}
        for model in self.models:
            if own := _part(model, defaults):
                choose = getattr(model, "defaults_for", lambda given, defaults: defaults)
                with attribute_errors(plugin_label(self.owners[next(iter(own))])):
                    kept.update(choose(_part(model, given), own))
        return {**kept, **given}


def _part(model: type[BaseModel], data: Mapping[str, Any]) -> dict[str, Any]:
    part = {name: data[name] for name in model.model_fields if name in data}
    return FormValues(part) if isinstance(data, FormValues) else part


def _given(parts: list[BaseModel]) -> dict[str, Any]:
    return {name: getattr(part, name) for part in parts for name in part.model_fields_set}
