"""Reads a request's body, and gives each field to its owner: the core or a plugin."""

import re
from typing import Any, Generic, Literal, TypeAlias

from pydantic import (
    BaseModel,
    ConfigDict,
    ValidationError,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    create_model,
    model_validator,
)
from pydantic_core import PydanticUseDefault

from gateway.api.aliases import SAMPLING_ALIASES, resolve_aliases
from gateway.api.openai.fields import (
    BOOKKEEPING,
    FEATURES,
    HINTS,
    LLAMA_SERVER_HINTS,
    NOT_BUILT_IN,
    asks_for_nothing,
)
from gateway.context import current_request, omit
from gateway.errors import RequestError, StartupError, nearest
from gateway.plugins.fields import PluginFields
from gateway.request.limits import require_within
from gateway.settings.schema import Limits
from gateway.utils.validation import ModelT, validate_request

Unknown: TypeAlias = Literal["refuse", "ignore", "omit"]
"""What becomes of a field that nobody declares. `omit` leaves it out too, and names it."""


class RequestObject(BaseModel):
    """An object inside a body: `null` means absent, and unknown keys fare as in the body itself."""

    model_config = ConfigDict(strict=True, extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, data: object, info: ValidationInfo) -> object:
        given = without_nulls(data)
        is_lenient = info.context in ("ignore", "omit") and cls.model_config["extra"] == "forbid"
        if not (is_lenient and isinstance(given, dict)):
            return given
        known = {field.alias or name for name, field in cls.model_fields.items()}
        if info.context == "omit":
            omit(*(_within(info, name) for name in given if name not in known))
        return {name: value for name, value in given.items() if name in known}


def _within(info: ValidationInfo, name: str) -> str:
    return f"{info.field_name}.{name}" if info.field_name else name


def _or_omitted(value: object, validate: ValidatorFunctionWrapHandler, info: ValidationInfo) -> Any:
    try:
        return validate(value)
    except ValidationError:
        omit(str(info.field_name))
        raise PydanticUseDefault from None


Hint = WrapValidator(_or_omitted)
"""Annotates a field that has a default. A value that it does not take is left out and named."""


class BodyReader(Generic[ModelT]):
    def __init__(
        self,
        model: type[ModelT],
        fields: PluginFields | None,
        unknown: Unknown = "refuse",
    ) -> None:
        owners = fields.owners if fields else {}
        for name in model.model_fields.keys() & owners.keys():
            raise StartupError(
                f"The plugin '{owners[name]}' claims the core's '{name}', in {model.__name__}."
            )
        self._model = model
        self._fields = fields
        self._unknown = unknown
        self._known = model.model_fields.keys() | owners.keys() | BOOKKEEPING
        # Other bodies are a plugin's own, with their own meanings. A declared name is no alias.
        self._paths = SAMPLING_ALIASES | fields.aliases if fields else {}
        names = ((it, re.split(r"[.[]", path)[0]) for it, path in self._paths.items())
        self._aliases = {it: name for it, name in names if self.takes(name) and not self.takes(it)}

    def takes(self, name: str) -> bool:
        return name in self._known or self._model.model_config.get("extra") == "allow"

    def validate(self, data: dict[str, Any], limits: Limits) -> tuple[ModelT, dict[str, Any]]:
        """The route's own fields, and the plugins'."""
        data, is_lenient = without_nulls(data), self._unknown != "refuse"
        data, aliased = resolve_aliases(data, self._aliases, is_lenient=is_lenient)
        for name, alias in aliased.items():
            path = self._paths[alias]
            current_request().spellings |= {name: alias, path: alias + "[*]" * path.count("[*]")}
        for name in data:
            if not self.takes(name):
                self._check_unclaimed(name, data[name])
        if isinstance(messages := data.get("messages"), list):  # Each would become an object.
            require_within(limits, "messages", len(messages), "messages")
        body = validate_request(self._model, data, self._unknown)
        return body, self._fields.from_request(data, aliased, self._unknown) if self._fields else {}

    def documented(self) -> type[BaseModel]:
        """The body with the plugins' fields in it."""
        declared: dict[str, Any] = {
            name: (field.annotation, field)
            for model in (self._fields.models if self._fields else ())
            for name, field in model.model_fields.items()
        }
        return create_model(self._model.__name__, __base__=self._model, **declared)

    def _check_unclaimed(self, name: str, value: object) -> None:
        if name in FEATURES:
            if self._unknown == "omit" and name in HINTS:
                omit(name)
            elif not asks_for_nothing(name, without_nulls(value)):
                reason = NOT_BUILT_IN.get(name, "no plugin that is on provides it for this route")
                message = f"{name} is not supported: {reason}."
                raise RequestError(message, param=name, code="unsupported_parameter")
        elif self._unknown == "omit" or (self._fields and name in LLAMA_SERVER_HINTS):
            omit(name)
        elif self._unknown == "refuse":
            hint = f" Did you mean '{match}'?" if (match := nearest(name, self._known)) else ""
            raise RequestError(
                f"Unknown field '{name}'.{hint}", param=name, code="unknown_parameter"
            )


def without_nulls(data: Any) -> Any:
    """A JSON object without its null fields. Any other value is left as it is."""
    if not isinstance(data, dict):
        return data
    return {name: value for name, value in data.items() if value is not None}
