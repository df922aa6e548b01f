"""Restates a JSON schema in the keywords that llguidance has, and refuses what it would get wrong.

What cannot be restated is left as it is, for llguidance to refuse by name.
"""

from typing import Any, TypeAlias

from gateway_structured_output.formats import restate_format
from gateway_structured_output.logic import Overlaps, Schema, negate
from gateway_structured_output.numeric import tighten_numbers

Keywords: TypeAlias = dict[str, Any]

# The keywords that hold a schema or a list of them, and those that hold one for each name.
NESTING = (
    *("allOf", "anyOf", "oneOf", "not"),
    *("items", "prefixItems", "additionalItems", "additionalProperties"),
)
DEPENDENCIES = ("dependencies", "dependentRequired", "dependentSchemas")
NAMING = ("$defs", "definitions", "properties", "patternProperties", *DEPENDENCIES)
# Each with the values at which it constrains nothing.
IDLE: dict[str, tuple[object, ...]] = {
    "uniqueItems": (False,),
    "propertyNames": (True, {}, {"type": "string"}),
    "deprecated": (True, False),
}
MOST_EXCLUSIVE_OPTIONS = 8


def rewrite(schema: Keywords) -> Keywords:
    if "x-guidance" in schema:
        raise ValueError("x-guidance is not supported")
    try:
        return dict(_rewrite(schema, Overlaps(schema)))
    except (TypeError, AttributeError, OverflowError) as error:
        raise ValueError(f"it is not a valid JSON schema: {error}") from None


def _rewrite(original: Any, overlaps: Overlaps) -> Any:
    if isinstance(original, list):
        return [_rewrite(each, overlaps) for each in original]
    if not isinstance(original, dict):
        return original
    schema = {}
    for keyword, value in original.items():
        if keyword in NESTING:
            schema[keyword] = _rewrite(value, overlaps)
        elif keyword in NAMING and isinstance(value, dict):
            schema[keyword] = {name: _rewrite(each, overlaps) for name, each in value.items()}
        elif value not in IDLE.get(keyword, ()):
            schema[keyword] = value
    tighten_numbers(schema)
    _check_counts(schema)
    restated = [
        *restate_format(schema),
        *_restate_one_of(schema, original, overlaps),
        *_restate_dependencies(schema),
    ]
    if "not" in schema and (negation := negate(schema["not"])) is not None:
        del schema["not"]
        restated.append(negation)
    if restated:
        schema["allOf"] = [*schema.get("allOf", ()), *restated]
    return schema


def _restate_one_of(schema: Keywords, original: Keywords, overlaps: Overlaps) -> list[Schema]:
    """Like the others of its kind, takes its keyword out and returns what must hold instead."""
    if not isinstance(options := schema.get("oneOf"), list):
        return []
    # OpenAPI's discriminator must be present, though pydantic may give it a default.
    match schema.get("discriminator"):
        case {"propertyName": str(tag)}:
            shared: Keywords = {"type": "object", "required": [tag]}
        case _:
            shared = {}
    negations = [negate(option) for option in options]
    if not overlaps.among(original["oneOf"], {**original, **shared}):
        if "anyOf" not in schema:
            # In its place, since the order of keywords sets that of properties.
            for keyword in list(schema):
                schema["anyOf" if keyword == "oneOf" else keyword] = schema.pop(keyword)
            return [shared] if shared else []
        return [{"anyOf": schema.pop("oneOf")}, shared]
    if None in negations or len(options) > MOST_EXCLUSIVE_OPTIONS:
        return []
    alone = [
        {"allOf": [*negations[:index], option, *negations[index + 1 :]]}
        for index, option in enumerate(schema.pop("oneOf"))
    ]
    return [{"anyOf": alone}]


def _restate_dependencies(schema: Keywords) -> list[Schema]:
    restated: list[Schema] = []
    for keyword in DEPENDENCIES:
        for name, needed in schema.pop(keyword, {}).items():
            then = {"required": needed} if isinstance(needed, list) else needed
            restated.append({"anyOf": [{"properties": {name: False}}, then]})
    return restated


def _check_counts(schema: Keywords) -> None:
    if schema.get("maxItems") in (0, 1):
        schema.pop("uniqueItems", None)
    closed = schema.get("additionalProperties") is False and not schema.get("patternProperties")
    if closed and schema.get("maxProperties", -1) >= len(schema.get("properties", ())):
        del schema["maxProperties"]
    # llguidance would count a repeated key twice.
    if not closed and schema.get("minProperties", 0) > len(schema.get("required", ())) + 1:
        raise ValueError("minProperties can exceed the number of required properties by 1 at most")
