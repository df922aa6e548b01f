"""Restates a JSON schema in the keywords that llguidance has, and refuses what it would get wrong.

What cannot be restated is left as it is, for llguidance to refuse by name.
"""

import re
from itertools import count
from typing import Any, TypeAlias

from gateway_structured_output.formats import restate_format, restate_pattern
from gateway_structured_output.logic import ANNOTATIONS, Overlaps, Schema, negate
from gateway_structured_output.numeric import tighten_numbers
from gateway_structured_output.references import References
from gateway_structured_output.release import guard_escapes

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
COUNTS = {f"{end}{of}" for end in ("min", "max") for of in ("Length", "Items", "Properties")}
MOST_EXCLUSIVE_OPTIONS = 8
DEFINITION = re.compile(r"#(/(\$defs|definitions)/[^/]*)?")


def rewrite(schema: Keywords) -> Keywords:
    if "x-guidance" in schema:
        raise ValueError("x-guidance is not supported")
    try:
        return _Rewriter(schema).run()
    except (TypeError, AttributeError, OverflowError) as error:
        raise ValueError(f"it is not a valid JSON schema: {error}") from None


class _Rewriter:
    def __init__(self, root: Keywords) -> None:
        self._root = root
        self._references = References(root)
        self._overlaps = Overlaps(self._references)
        self._moved: dict[str, str] = {}
        self._pending: list[tuple[str, Schema]] = []

    def run(self) -> Keywords:
        schema = dict(self._rewrite(self._root))
        for name, target in self._pending:  # It grows as it is read.
            schema.setdefault("$defs", {})[name] = self._rewrite(target)
        return schema

    def _rewrite(self, original: Any) -> Any:
        if isinstance(original, list):
            return list(map(self._rewrite, original))
        if not isinstance(original, dict):
            return original
        schema = {}
        for keyword, value in original.items():
            if keyword in NESTING:
                schema[keyword] = self._rewrite(value)
            elif keyword in NAMING and isinstance(value, dict):
                schema[keyword] = {name: self._rewrite(each) for name, each in value.items()}
            elif keyword == "$ref":
                schema[keyword] = self._relocate(value)
            elif keyword in COUNTS and isinstance(value, float) and value.is_integer():
                schema[keyword] = int(value)
            elif value not in IDLE.get(keyword, ()):
                schema[keyword] = value
        tighten_numbers(schema)
        _check_counts(schema)
        restated = [
            *restate_pattern(schema),
            *guard_escapes(schema),
            *restate_format(schema),
            *_restate_one_of(schema, original, self._overlaps),
            *_restate_dependencies(schema),
            *_restate_names(schema, self._references),
        ]
        if "not" in schema and (negation := negate(schema["not"])) is not None:
            del schema["not"]
            restated.append(negation)
        if restated:
            schema["allOf"] = [*schema.get("allOf", ()), *restated]
        return schema

    def _relocate(self, reference: str) -> str:
        """Outside the definitions, a target may be moved by the rewriting, or missed by it."""
        if (
            DEFINITION.fullmatch(reference)
            or (target := self._references.follow(reference)) is None
        ):
            return reference
        if reference not in self._moved:
            names = (f"moved{len(self._moved)}_{number}" for number in count())
            name = next(name for name in names if name not in self._root.get("$defs", ()))
            self._moved[reference] = f"#/$defs/{name}"
            self._pending.append((name, target))
        return self._moved[reference]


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


def _restate_names(schema: Keywords, references: References) -> list[Schema]:
    """Only a list of names, as pydantic writes for a dict whose keys are an enum."""
    names = schema.get("propertyNames")
    if isinstance(names, dict) and names.keys() == {"$ref"}:
        names = references.follow(names["$ref"])
    if not isinstance(names, dict) or names.get("type", "string") != "string":
        return []
    if names.keys() - ANNOTATIONS - {"type"} not in ({"enum"}, {"const"}):
        return []
    del schema["propertyNames"]
    allowed = [name for name in names.get("enum", [names.get("const")]) if isinstance(name, str)]
    return [{"properties": dict.fromkeys(allowed, True), "additionalProperties": False}]


def _check_counts(schema: Keywords) -> None:
    if schema.get("maxItems") in (0, 1):
        schema.pop("uniqueItems", None)
    closed = schema.get("additionalProperties") is False and not schema.get("patternProperties")
    if closed and schema.get("maxProperties", -1) >= len(schema.get("properties", ())):
        del schema["maxProperties"]
    # llguidance would count a repeated key twice.
    if not closed and schema.get("minProperties", 0) > len(schema.get("required", ())) + 1:
        raise ValueError("minProperties can exceed the number of required properties by 1 at most")
