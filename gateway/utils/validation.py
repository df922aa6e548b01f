"""Validates request bodies, and reads pydantic's errors for them and for the settings."""

from collections.abc import Mapping
from typing import Any, TypeVar, cast

from pydantic import BaseModel, ValidationError

from gateway.errors import KeyPath, RequestError, spell_path
from gateway.utils.fail_fast import fail_fast_validator

ModelT = TypeVar("ModelT", bound=BaseModel)

UNKNOWN_KEY = "unknown key"


class FormValues(dict[str, Any]):
    """A body whose numbers and booleans are all spelt as text."""


def validate_request(
    model: type[ModelT], body: Any, context: object = None, within: str = ""
) -> ModelT:
    """`within` is the path of an object that is not the whole body."""
    strict = False if isinstance(body, FormValues) else None
    try:
        validator = fail_fast_validator(model)
        return cast("ModelT", validator.validate_python(body, strict=strict, context=context))
    except ValidationError as error:
        path, problem = first_problem(error, body)
        param = spell_path((within, *path) if within else path) or None
        raise RequestError(f"{param}: {problem}." if param else problem, param=param) from None


def first_problem(error: ValidationError, data: Mapping[str, Any]) -> tuple[KeyPath, str]:
    """The path and the description of the fault in `data` that is most worth reporting."""
    details = error.errors(include_url=False)
    # A misspelt key is also a missing one, and every arm of a union has its own complaint:
    # report the unknown key, or else the arm that got furthest.
    path, detail = max(
        (
            (_path_in(data, detail["loc"], detail["type"] == "missing"), detail)
            for detail in details
        ),
        key=lambda found: (found[1]["type"] == "extra_forbidden", len(found[0])),
    )
    wording = {
        "missing": "this is required",
        "extra_forbidden": UNKNOWN_KEY,
        "model_type": "should be a mapping of keys to values",
    }
    message = detail["msg"].removeprefix("Value error, ").removeprefix("Input ")
    return path, wording.get(detail["type"], message)


def _path_in(data: Any, location: KeyPath, missing: bool) -> KeyPath:
    """`location` without the labels that pydantic adds for the arms of unions."""
    path: list[str | int] = []
    for key in location:
        in_mapping = isinstance(data, Mapping) and key in data
        if in_mapping or (isinstance(data, list) and isinstance(key, int) and key < len(data)):
            path.append(key)
            data = data[key]
    return (*path, location[-1]) if missing else tuple(path)
