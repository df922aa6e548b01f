"""Reads a request's body, and gives each field to its owner: the core or a plugin."""

import re
from collections.abc import Mapping
from typing import Any, Generic, Literal, NamedTuple, TypeAlias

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
from gateway.context import current_request, omit
from gateway.core import Core
from gateway.errors import RequestError, StartupError, nearest
from gateway.features import KnownField, Tool
from gateway.request.limits import require_within
from gateway.utils.validation import ModelT, validate_request

BOOKKEEPING = frozenset(
    {"metadata", "prompt_cache_key", "safety_identifier", "service_tier", "store", "user"}
)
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


def read_object(model: type[ModelT], data: object, param: str) -> ModelT:
    """Validates a part of a lenient route's body. Errors name their place beneath `param`."""
    return validate_request(model, data, "omit", param)


class _Function(RequestObject):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False
    defer_loading: bool = False


def read_tool(function: object, param: str, schema_key: str = "parameters") -> Tool:
    """From a function in OpenAI's form, which other APIs have borrowed."""
    own = read_object(_Function, function, param)
    return Tool(*dict(own).values(), param=param, schema_key=schema_key)


class Read(NamedTuple, Generic[ModelT]):
    body: ModelT
    fields: dict[str, Any]
    """The plugins'."""
    params: dict[str, str]
    """The aliases that the client gave, for `Generation.params`."""


class BodyReader(Generic[ModelT]):
    def __init__(
        self, gateway: Core, model: type[ModelT], dialect: str | None, unknown: Unknown = "refuse"
    ) -> None:
        fields = gateway.fields[dialect] if dialect else None
        owners = fields.owners if fields else {}
        for name in model.model_fields.keys() & owners.keys():
            raise StartupError(
                f"The plugin '{owners[name]}' claims the core's '{name}', in {model.__name__}."
            )
        self._gateway, self._model, self._fields, self._unknown = gateway, model, fields, unknown
        # A field with an alias is the body's own, even where a plugin has one of that name.
        self._own = {each.alias for each in model.model_fields.values() if each.alias}
        self._declared = model.model_fields.keys() | self._own | owners.keys() | BOOKKEEPING
        # Other bodies are a plugin's own, with their own meanings. A declared name is no alias.
        self._paths = SAMPLING_ALIASES | fields.aliases if fields else {}
        names = ((it, re.split(r"[.[]", path)[0]) for it, path in self._paths.items())
        self.aliases = {it: name for it, name in names if self._takes(name) and not self._takes(it)}

    def _takes(self, name: str) -> bool:
        return name in self._declared or self._model.model_config.get("extra") == "allow"

    def takes_text(self, name: str) -> bool:
        """Whether a form's value is meant as it stands, even if it looks like JSON."""
        models = [self._model, *(self._fields.models if self._fields else ())]
        types = (each.model_fields[name].annotation for each in models if name in each.model_fields)
        return next(types, None) in (str, str | None)

    def validate(self, given: dict[str, Any], names: Mapping[str, str] = {}) -> Read[ModelT]:
        """`names` are the client's, for values that it gave elsewhere than at the top."""
        data, known = type(given)(without_nulls(given)), self._gateway.plugins.known_fields
        if data.get("service_tier") == "flex":
            current_request().is_flex = True
        aliased = resolve_aliases(data, self.aliases, known, is_lenient=self._unknown != "refuse")
        params: dict[str, str] = {}
        for name, alias in aliased.items():
            path = self._paths[alias]
            params |= {name: alias, path: alias + "[*]" * path.count("[*]")}
        try:
            for name in data:
                if not self._takes(name):
                    self._check_unclaimed(name, data[name], known.get(name))
            if isinstance(messages := data.get("messages"), list):  # Each would become an object.
                require_within(self._gateway.settings.limits, "messages", len(messages), "messages")
            body = validate_request(self._model, data, self._unknown)
            for name in self._own & data.keys():
                del data[name]
            fields = self._fields.from_request(data, aliased, self._unknown) if self._fields else {}
        except RequestError as error:
            error.respell({**names, **params})
            raise
        return Read(body, fields, params)

    def documented(self) -> type[BaseModel]:
        """The body with the plugins' fields in it."""
        declared: dict[str, Any] = {
            name: (field.annotation, field)
            for model in (self._fields.models if self._fields else ())
            for name, field in model.model_fields.items()
        }
        return create_model(self._model.__name__, __base__=self._model, **declared)

    def _check_unclaimed(self, name: str, value: object, known: KnownField | None) -> None:
        if known and not known.is_tuning:
            if self._unknown == "omit" and known.is_hint:
                omit(name)
            elif not known.is_idle(without_nulls(value)):
                message = f"{name} is not supported: {known.reason}."
                raise RequestError(message, param=name, code="unsupported_parameter")
        elif self._unknown == "omit" or (self._fields and known):
            omit(name)
        elif self._unknown == "refuse":
            hint = f" Did you mean '{match}'?" if (match := nearest(name, self._declared)) else ""
            raise RequestError(
                f"Unknown field '{name}'.{hint}", param=name, code="unknown_parameter"
            )


def without_nulls(data: Any) -> Any:
    """A JSON object without its null fields. Any other value is left as it is."""
    if not isinstance(data, dict):
        return data
    return {name: value for name, value in data.items() if value is not None}
