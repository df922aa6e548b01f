"""Reads a tool's schema as the types that each value may have, for any notation to spell."""

import json
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

from gateway import follow_reference

Keywords: TypeAlias = dict[str, Any]
Shape: TypeAlias = tuple["Option", ...]
"""A value has one of these types."""

BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
KEYWORDS = {
    "null": (),
    "boolean": (),
    "integer": BOUNDS,
    "number": BOUNDS,
    "string": ("pattern", "format", "minLength", "maxLength"),
    "array": ("items", "minItems", "maxItems"),
    "object": ("properties", "required", "additionalProperties"),
}
TYPE_OF = {type(None): "null", bool: "boolean", int: "integer", float: "number", str: "string"}
PYTHONS = {"float": "number", "int": "integer", "str": "string", "bool": "boolean"}
PYTHONS |= {"list": "array", "tuple": "array", "dict": "object"}
UNIONS = ("$ref", "anyOf", "oneOf", "allOf")
# Only the grammar for JSON enforces these,
ONLY_IN_JSON = {
    *("not", "prefixItems", "additionalItems", "patternProperties", "propertyNames"),
    *("minProperties", "maxProperties", "dependencies", "dependentRequired", "dependentSchemas"),
}
# and it refuses these.
REFUSED = {"uniqueItems", "contains", "if", "unevaluatedItems", "unevaluatedProperties"}
REFUSED |= {"$dynamicRef", "$recursiveRef", "x-guidance"}
READ = {"type", "enum", "const", *UNIONS, *(key for keys in KEYWORDS.values() for key in keys)}
IDLE = {"propertyNames": {"type": "string"}, "uniqueItems": False}
ANYTHING: Keywords = {}
DEEPEST = 32
MOST_ITEMS = 10_000


@dataclass(frozen=True, eq=False)
class Option:
    type: str
    """One of JSON Schema's, or `json` for a schema that only the grammar for JSON can follow."""
    keywords: Keywords
    reader: "SchemaReader"

    @cached_property
    def properties(self) -> dict[str, Shape]:
        others = self.keywords.get("additionalProperties") or ANYTHING
        listed = self.keywords.get("properties", {})
        schemas = listed | {key: others for key in self.required if key not in listed}
        return {key: shape for key, each in schemas.items() if (shape := self.reader.read(each))}

    @cached_property
    def required(self) -> frozenset[str]:
        return frozenset(self.keywords.get("required", ()))

    @property
    def others(self) -> Shape:
        """Of the properties that it does not list. A small model would add them for ever."""
        listed = self.keywords.get("properties")
        is_closed = listed or (listed is not None and listed is self.reader.root.get("properties"))
        return self.reader.read(self.keywords.get("additionalProperties", not is_closed))

    @property
    def items(self) -> Shape:
        return self.reader.read(self.keywords.get("items", True))


class SchemaReader:
    def __init__(self, root: Keywords, *, strict: bool, prefers_json: bool) -> None:
        """Unless it is `strict` or `prefers_json`, it leaves out what only JSON could enforce."""
        self.root, self.strict = root, strict
        self._unread = ONLY_IN_JSON | REFUSED if strict else ONLY_IN_JSON
        self._uses_json = strict or prefers_json
        self._shapes: dict[int, tuple[Keywords, Shape]] = {}  # Each schema is kept, for its id.

    @cached_property
    def arguments(self) -> Shape:
        objects = tuple(each for each in self.read(self.root) if each.type == "object")
        if objects or self._uses_json:
            return objects or (Option("json", {**self.root, "type": "object"}, self),)
        return (Option("object", {}, self),)

    @cached_property
    def root_text(self) -> str:
        return json.dumps({key: self.root[key] for key in self.root if key not in ("$id", "id")})

    def read(self, schema: object, depth: int = 0) -> Shape:
        if not isinstance(schema, dict):
            return () if schema is False else self.read(ANYTHING)
        if schema.get("not") in ({}, True):  # As zod writes `undefined`.
            return ()
        if id(schema) not in self._shapes:
            self._shapes[id(schema)] = schema, ()  # A cycle of references adds no values.
            shape = self._options(schema, depth) if depth < DEEPEST else None
            if not shape:
                shape = (Option("json", schema, self),) if self._uses_json else self.read(True)
            self._shapes[id(schema)] = schema, shape
        return self._shapes[id(schema)][1]

    def _options(self, schema: Keywords, depth: int) -> Shape | None:
        """None if they cannot say all that the schema does."""
        own = {key: schema[key] for key in schema if key in READ and _is_sound(key, schema)}
        is_unsound = len(own) < len(schema.keys() & READ) or _contradicts(own)
        unread = [key for key in schema.keys() & self._unread if schema[key] != IDLE.get(key, ...)]
        if (self._uses_json and unread) or (self.strict and is_unsound):
            return None
        if any(key in own for key in UNIONS):
            shape = self._union(own, depth)
            if shape or self._uses_json:
                return shape
        for keyword, governed in (
            ("prefixItems", "items"),
            ("patternProperties", "additionalProperties"),
        ):
            own |= {governed: True} if keyword in schema else {}
        values = [own["const"]] if "const" in own else own.get("enum")
        if values is not None and not all(type(each) in TYPE_OF for each in values):
            return None
        options = []
        for name in self._types(own):
            keywords = {key: own[key] for key in KEYWORDS[name] if key in own}
            if values is not None:
                keywords["enum"] = [each for each in values if _has_type(each, name)]
            options += [Option(name, keywords, self)] if keywords.get("enum", True) else []
        return tuple(options)

    def _union(self, own: Keywords, depth: int) -> Shape | None:
        keyword, *others = (key for key in UNIONS if key in own)
        members = [follow_reference(self.root, own[keyword])] if keyword == "$ref" else own[keyword]
        if None in members or (keyword == "oneOf" and self.strict):
            return None
        options = dict.fromkeys(it for member in members for it in self.read(member, depth + 1))
        siblings = own.keys() - {"type", *UNIONS}
        is_joint = keyword == "allOf" and len(members) > 1
        is_exact = siblings <= {*BOUNDS, *KEYWORDS["string"]} and not (others or is_joint)
        is_exact &= not any(it.type == "json" or siblings & it.keywords.keys() for it in options)
        if self._uses_json and not is_exact:
            return None
        objects = [each.keywords for each in options if each.type == "object"]
        if "properties" in own or (is_joint and objects):
            merged = _merged(
                [*objects, own], [*objects, own] if keyword in ("$ref", "allOf") else [own]
            )
            return (Option("object", merged, self),)
        types, shape = self._types(own), []
        for each in options:
            name = "integer" if each.type == "number" and "number" not in types else each.type
            more = {key: own[key] for key in KEYWORDS[name] if key in own}
            if name in types or (name == "integer" and "number" in types):
                is_same = name == each.type and not more
                shape.append(each if is_same else Option(name, each.keywords | more, self))
        return tuple(shape)

    def _types(self, own: Keywords) -> list[str]:
        given = own.get("type", [])
        names = [PYTHONS.get(it, it) for it in ([given] if isinstance(given, str) else given)]
        if names and all(name in KEYWORDS for name in names):
            return names if not self.strict or given in (names, *names) else []
        return [] if names and self.strict else [name for name in KEYWORDS if name != "integer"]


def _merged(objects: list[Keywords], requiring: list[Keywords]) -> Keywords:
    properties = {key: it for each in objects for key, it in each.get("properties", {}).items()}
    required = [key for each in requiring for key in each.get("required", ())]
    return {"properties": properties, "required": required} if properties else {}


def _contradicts(own: Keywords) -> bool:
    """Whether it may allow no value. The compiler then has the last word."""
    others, listed = own.get("additionalProperties", True), own.get("properties", {})
    needed = [listed.get(key, others) for key in own.get("required", ())]
    needed += [own.get("items")] if own.get("minItems") else []
    is_never = (it is False or (isinstance(it, dict) and "not" in it) for it in needed)
    return own.keys() >= {"const", "enum"} or any(is_never)


def _has_type(value: Any, name: str) -> bool:
    if (own := TYPE_OF[type(value)]) in ("integer", "number"):
        return name == "number" or (name == "integer" and value % 1 == 0)
    return own == name


def _is_sound(keyword: str, schema: Keywords) -> bool:
    """Whether a keyword has the form that is read here. The compiler checks those of scalars."""
    value = schema[keyword]
    match keyword:
        case "type" | "required":
            names = [value] if keyword == "type" and isinstance(value, str) else value
            return isinstance(names, list) and all(isinstance(each, str) for each in names)
        case "enum" | "anyOf" | "oneOf" | "allOf":
            return isinstance(value, list)
        case "$ref":
            return isinstance(value, str)
        case "properties":
            return isinstance(value, dict) and all(
                isinstance(it, dict | bool) for it in value.values()
            )
        case "items" | "additionalProperties":
            return isinstance(value, dict | bool)
        case "minItems" | "maxItems":
            least = schema.get("minItems", 0) if keyword == "maxItems" else 0
            is_count = type(value) in (int, float) and type(least) in (int, float)
            return is_count and value % 1 == 0 and least <= value <= MOST_ITEMS
    return True
