"""What can be proved of schemas: their opposite, and that no value matches two of them."""

from collections.abc import Iterator
from itertools import combinations
from typing import Any, TypeAlias

from gateway_structured_output.references import References

Schema: TypeAlias = dict[str, Any] | bool

TYPES = ("null", "boolean", "number", "string", "array", "object")
ANNOTATIONS = {"title", "description", "$comment", "default", "examples"}
MOST_STEPS = 100_000
DEEPEST = 12


def negate(schema: Schema) -> Schema | None:
    """Only for `type` and `required`. None for any other keyword."""
    if not isinstance(schema, dict):
        return not schema if isinstance(schema, bool) else None
    if schema.keys() - ANNOTATIONS - {"type", "required"} or "integer" in _types(schema):
        return None
    ways: list[Schema] = [{"type": other} for other in TYPES if other not in _types(schema)]
    ways += [{"type": "object", "properties": {key: False}} for key in schema.get("required", ())]
    return {"anyOf": ways} if ways else False


class Overlaps:
    """Looks through `$ref`, as llguidance does not. Where in doubt, two schemas overlap."""

    def __init__(self, references: References) -> None:
        self._references = references
        self._steps = MOST_STEPS

    def among(self, options: list[Schema], parent: dict[str, Any]) -> bool:
        """Whether a value that `parent` allows might match two of its options."""
        return not all(self._apart(*pair, parent, DEEPEST) for pair in combinations(options, 2))

    def _apart(self, one: Schema, other: Schema, parent: dict[str, Any], depth: int) -> bool:
        self._steps -= 1
        if one is False or other is False:
            return True
        if not depth or self._steps < 0 or one is True or other is True:
            return False
        # Older drafts ignore the keywords beside a `$ref`.
        for first, second in ((one, other), (other, one)):
            if "$ref" in first:
                target = self._references.follow(first["$ref"])
                return target is not None and self._apart(target, second, parent, depth - 1)
        return any(self._proofs(one, other, parent, depth - 1))

    def _proofs(
        self, one: dict[str, Any], other: dict[str, Any], parent: dict[str, Any], depth: int
    ) -> Iterator[bool]:
        kinds = _kinds(one) & _kinds(other) & _kinds(parent)
        yield not kinds
        if (ours := _values(one)) is not None and (theirs := _values(other)) is not None:
            self._steps -= len(ours) * len(theirs) // 100
            yield self._steps > 0 and not any(value in theirs for value in ours)
        if kinds == {"object"}:
            for key in (key for each in (parent, one, other) for key in each.get("required", ())):
                yield self._apart(_property(one, key), _property(other, key), {}, depth)
        for first, second in ((one, other), (other, one)):
            yield any(self._apart(each, second, parent, depth) for each in first.get("allOf", ()))
            if options := first.get("anyOf") or first.get("oneOf"):
                yield all(self._apart(each, second, parent, depth) for each in options)


def _types(schema: dict[str, Any]) -> set[str]:
    named = schema.get("type", TYPES)
    return {named} if isinstance(named, str) else set(named)


def _kinds(schema: dict[str, Any]) -> set[str]:
    return {"number" if name == "integer" else name for name in _types(schema)}


def _values(schema: dict[str, Any]) -> list[Any] | None:
    return [schema["const"]] if "const" in schema else schema.get("enum")


def _property(schema: dict[str, Any], key: str) -> Schema:
    otherwise = schema.get("patternProperties") or schema.get("additionalProperties") is not False
    found: Schema = schema.get("properties", {}).get(key, bool(otherwise))
    return found
