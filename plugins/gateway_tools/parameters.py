"""A tool's schema: as one object, or a parameter at a time for the formats that write it so."""

import json
import re
from dataclasses import dataclass
from typing import Any

ANNOTATIONS = {"title", "description", "default", "examples", "$schema", "$comment"}
DEFINITIONS = ("$defs", "definitions")
SIMPLE = {"type", "properties", "required", "additionalProperties", *DEFINITIONS, *ANNOTATIONS}
OTHER_REFERENCE = re.compile(r'"\$ref": "(?!#/(\$defs|definitions)/)')


@dataclass(frozen=True)
class Parameter:
    schema: dict[str, Any]
    is_required: bool
    is_text: bool
    """Whether it is written as it is. Any other value is written as JSON."""
    choices: list[str] | None
    is_nullable: bool


def closed(schema: dict[str, Any]) -> dict[str, Any]:
    """Without arguments that the tool does not list, which a small model would add for ever."""
    others = {"additionalProperties": False} if _lists_everything(schema) else {}
    return {"type": "object", **others, **schema}


def split(schema: dict[str, Any]) -> dict[str, Parameter] | None:
    """None unless the parameters, each by itself, say all that the schema does."""
    if not _lists_everything(schema) or schema.get("additionalProperties", False) is not False:
        return None
    if OTHER_REFERENCE.search(json.dumps(schema)):
        return None
    shared = {key: schema[key] for key in DEFINITIONS if key in schema}
    found = {}
    for key, own in schema["properties"].items():
        if not isinstance(own, dict) or not re.fullmatch(r"[\w.:-]+", key):
            return None
        is_required = key in schema.get("required", ())
        found[key] = Parameter({**own, **shared}, is_required, *_as_text(own))
    return found


def _lists_everything(schema: dict[str, Any]) -> bool:
    properties, required = schema.get("properties"), schema.get("required", [])
    if schema.keys() - SIMPLE or not isinstance(properties, dict) or not isinstance(required, list):
        return False
    return all(isinstance(key, str) and key in properties for key in required)


def _as_text(schema: dict[str, Any]) -> tuple[bool, list[str] | None, bool]:
    rest = {key: value for key, value in schema.items() if key not in ANNOTATIONS}
    if rest == {"type": "string"}:
        return True, None, False
    if rest in ({"type": ["string", "null"]}, {"anyOf": [{"type": "string"}, {"type": "null"}]}):
        return True, None, True
    choices = rest.pop("enum", None)
    listed = isinstance(choices, list) and rest in ({}, {"type": "string"}) and bool(choices)
    if listed and all(isinstance(each, str) and re.fullmatch(r"[^<\n]+", each) for each in choices):
        return True, choices, False
    return False, None, False
