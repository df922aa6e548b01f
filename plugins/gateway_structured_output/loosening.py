"""What is left to enforce of a schema that is not strict, and cannot be enforced in full."""

from collections.abc import Callable, Iterator
from typing import Any

from gateway_structured_output.logic import TYPES
from gateway_structured_output.schemas import NAMING, NESTING


def _is(*types: type) -> Callable[[Any], bool]:
    return lambda value: type(value) in types


def _is_count(value: Any) -> bool:
    return type(value) in (int, float) and value >= 0 and value % 1 == 0


def _is_type(value: Any) -> bool:
    names = value if isinstance(value, list) else [value]
    return all(name in (*TYPES, "integer") for name in names)


# These are enforced whatever they hold, or nearly so, if it is of the right form.
PLAIN: dict[str, Callable[[Any], bool]] = {
    "type": _is_type,
    "const": lambda _: True,
    "$ref": _is(str),
    "required": lambda value: isinstance(value, list) and all(map(_is(str), value)),
    **dict.fromkeys(("enum", "anyOf", "allOf", "prefixItems"), _is(list)),
    **dict.fromkeys(("$defs", "definitions", "properties"), _is(dict)),
    **dict.fromkeys(("items", "additionalProperties"), _is(dict, bool)),
    **dict.fromkeys(("minItems", "maxItems", "minLength", "maxLength"), _is_count),
    **dict.fromkeys(
        ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"), _is(int, float)
    ),
}


def ever_looser(schema: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The last of these always compiles."""
    yield (loose := loosen(schema))
    yield {"type": loose["type"]} if loose.get("type") else {}


def loosen(schema: Any) -> Any:
    """Only the plain keywords, with `oneOf` read as `anyOf`."""
    if isinstance(schema, list):
        return list(map(loosen, schema))
    if not isinstance(schema, dict):
        return schema is not False
    kept: dict[str, Any] = {}
    for keyword, value in schema.items():
        keyword = "anyOf" if keyword == "oneOf" else keyword
        if keyword not in PLAIN or not PLAIN[keyword](value):
            continue
        if keyword in NAMING:
            kept[keyword] = {name: loosen(each) for name, each in value.items()}
        else:
            kept[keyword] = loosen(value) if keyword in NESTING else value
    if "patternProperties" in schema:  # Its keys would count as additional.
        kept["additionalProperties"] = True
    if "$ref" in kept:
        kept["$ref"] = kept["$ref"].replace("/oneOf/", "/anyOf/")
    return kept
