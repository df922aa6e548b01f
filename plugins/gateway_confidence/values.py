"""Finds the values in a reply's JSON, and what its schema lets each of them be."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeAlias

from gateway import follow_reference

Path: TypeAlias = tuple[str | int, ...]

LEXEME = re.compile(rb'"(?:[^"\\]|\\.)*+"?|[-+.\w]+|[][{},]', re.DOTALL)
MOST_SUBSCHEMAS = 1024


@dataclass(frozen=True)
class Leaf:
    path: Path
    value: Any
    start: int
    literal: bytes

    @property
    def pointer(self) -> str:
        return "".join(f"/{str(key).replace('~', '~0').replace('/', '~1')}" for key in self.path)


def leaves_of(text: bytes) -> Iterator[Leaf]:
    """Its strings, numbers, booleans and nulls. It may have been cut short."""
    path: list[Any] = []  # An index, a key, or None where a key comes next.
    for found in LEXEME.finditer(text):
        match lexeme := found[0]:
            case b"[" | b"{":
                path.append(0 if lexeme == b"[" else None)
            case b"]" | b"}":
                del path[-1:]
            case b",":
                path[-1:] = [key + 1 if isinstance(key, int) else None for key in path[-1:]]
            case _:
                try:
                    value = json.loads(lexeme)
                except ValueError:
                    return
                if path[-1:] == [None]:
                    path[-1] = value
                else:
                    yield Leaf(tuple(path), value, found.start(), lexeme)


def options_at(root: Any, path: Path) -> list[Any]:
    """Empty unless the schema lists what may be there."""
    schemas = _with_subschemas(root, [root])
    for key in path:
        schemas = _with_subschemas(root, [_child(each, key) for each in schemas])
    options: list[Any] = []
    for schema in schemas:
        kinds = schema.get("type", [])
        kinds = {kinds} if isinstance(kinds, str) else set(map(str, kinds))
        if "enum" in schema or "const" in schema:
            options += schema.get("enum", [schema.get("const")])
        elif kinds - {"boolean", "null"}:
            return []
        else:
            options += [True, False] * ("boolean" in kinds) + [None] * ("null" in kinds)
    return list({json.dumps(each): each for each in options}.values())


def _child(schema: dict[str, Any], key: str | int) -> Any:
    if isinstance(key, str):
        return schema.get("properties", {}).get(key, schema.get("additionalProperties"))
    first = schema.get("prefixItems", [])
    return first[key] if key < len(first) else schema.get("items")


def _with_subschemas(root: Any, schemas: Sequence[Any]) -> list[dict[str, Any]]:
    found, waiting = dict[int, dict[str, Any]](), list(reversed(schemas))
    while waiting and len(found) < MOST_SUBSCHEMAS:
        if isinstance(schema := waiting.pop(), dict) and id(schema) not in found:
            found[id(schema)] = schema
            for keyword in ("allOf", "oneOf", "anyOf"):
                waiting += reversed(schema.get(keyword, []))
            with suppress(LookupError):
                waiting.append(follow_reference(root, schema["$ref"]))
    return list(found.values())
