"""Reads a request's body, and gives each field to its owner: the core or a plugin."""

from typing import Any, Generic, TypeVar

from pydantic import BaseModel, ConfigDict, Field, create_model, model_validator

from gateway.api.known_fields import BOOKKEEPING, FEATURES, asks_for_nothing
from gateway.errors import RequestError, StartupError, nearest
from gateway.generation import Sampling
from gateway.plugins.fields import PluginFields
from gateway.utils.validation import ModelT, validate_request


class RequestObject(BaseModel):
    """An object inside a body: `null` means absent, and an unknown key is refused."""

    model_config = ConfigDict(strict=True, extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, data: object) -> object:
        return without_nulls(data)


class StreamOptions(RequestObject):
    include_usage: bool = False
    include_obfuscation: bool = Field(False, description="Only false is supported.")


class Body(Sampling):
    """The fields that both generating routes have."""

    model: str = "default"
    max_completion_tokens: int | None = Field(None, ge=0, description="Overrides `max_tokens`.")
    stream: bool = False
    stream_options: StreamOptions | None = None
    cache_salt: str = Field("", description="Shares cached prefixes only with the same salt.")

    @model_validator(mode="after")
    def _check_stream_options(self) -> "Body":
        if self.stream_options and not self.stream:
            raise RequestError("stream_options needs `stream: true`.", param="stream_options")
        if self.stream_options and self.stream_options.include_obfuscation:
            param = "stream_options.include_obfuscation"
            raise RequestError(f"{param} is not supported.", param=param)
        return self

    def sampling(self, **usual: Any) -> Sampling:
        sampling, limit = self.extract(**usual), self.max_completion_tokens
        return sampling if limit is None else sampling.model_copy(update={"max_tokens": limit})


BodyT = TypeVar("BodyT", bound=Body)


class BodyReader(Generic[ModelT]):
    def __init__(
        self, model: type[ModelT], fields: PluginFields | None, *, ignore_unknown: bool
    ) -> None:
        owners = fields.owners if fields else {}
        for name in model.model_fields.keys() & owners.keys():
            raise StartupError(f"The plugin '{owners[name]}' claims the core's '{name}'.")
        self._model = model
        self._fields = fields
        self._ignore_unknown = ignore_unknown
        self._known = model.model_fields.keys() | owners.keys() | BOOKKEEPING

    def validate(self, data: dict[str, Any]) -> tuple[ModelT, dict[str, Any]]:
        """The route's own fields, and the plugins'."""
        data = without_nulls(data)
        for name in () if self._model.model_config.get("extra") == "allow" else data:
            if name not in self._known:
                self._check_unclaimed(name, data[name])
        body = validate_request(self._model, data)
        return body, self._fields.from_request(data) if self._fields else {}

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
            if not asks_for_nothing(name, without_nulls(value)):
                raise RequestError(
                    f"{name} is not supported on this route: no plugin that provides it is on.",
                    param=name,
                    code="unsupported_parameter",
                )
        elif not self._ignore_unknown:
            hint = f" Did you mean '{match}'?" if (match := nearest(name, self._known)) else ""
            raise RequestError(
                f"Unknown field '{name}'.{hint}", param=name, code="unknown_parameter"
            )


def without_nulls(data: Any) -> Any:
    """A JSON object without its null fields. Any other value is left as it is."""
    if not isinstance(data, dict):
        return data
    return {name: value for name, value in data.items() if value is not None}
