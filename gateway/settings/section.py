"""The rules for every section of the settings, a plugin's and a backend's included."""

from collections.abc import Mapping
from functools import cache
from typing import Any, cast, get_args

from pydantic import (
    BaseModel,
    ConfigDict,
    ValidationError,
    ValidatorFunctionWrapHandler,
    field_validator,
)

from gateway.errors import KeyPath, SettingError, nearest, suggest
from gateway.utils.validation import UNKNOWN_KEY, ModelT, first_problem


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    @field_validator("*", mode="wrap")
    @classmethod
    def _no_number_from_a_flag(cls, given: object, validate: ValidatorFunctionWrapHandler) -> Any:
        value = validate(given)
        if isinstance(given, bool) and type(value) in (int, float):
            raise ValueError("should be a number")
        return value


def validate_section(model: type[ModelT], section: Mapping[str, Any], path: KeyPath) -> ModelT:
    """Text may spell a number here, even for a strict model, since variables are text."""
    model = cast("type[ModelT]", _as_section(model))
    try:
        return model.model_validate(section, strict=False)
    except ValidationError as error:
        inner, problem = first_problem(error, section)
        hint = f" {_hint(model, inner)}" if problem == UNKNOWN_KEY else ""
        raise SettingError((*path, *inner), f"{problem}.{hint}") from None


@cache
def _as_section(model: type[BaseModel]) -> type[BaseModel]:
    if issubclass(model, Section):
        return model
    namespace = {"model_config": ConfigDict(extra="forbid"), "__module__": model.__module__}
    return type(model.__name__, (model, Section), namespace)


def _hint(model: type[BaseModel], path: KeyPath) -> str:
    """What an unknown key may have meant: a neighbour, or a key of a section further in."""
    *parents, key = path
    for parent in parents:
        model = _subsections(model).get(str(parent), model)
    if not nearest(key, model.model_fields):
        for name, subsection in _subsections(model).items():
            if key in subsection.model_fields:
                return f"Does it belong under '{name}'?"
    return suggest(key, model.model_fields)


def _subsections(model: type[BaseModel]) -> dict[str, type[BaseModel]]:
    return {
        name: kind
        for name, field in model.model_fields.items()
        for kind in (field.annotation, *get_args(field.annotation))
        if isinstance(kind, type) and issubclass(kind, BaseModel)
    }
