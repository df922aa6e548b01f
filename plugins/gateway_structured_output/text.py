"""A string's schema as a terminal in Lark, for a string that is written without quotes."""

import json
import re
from collections.abc import Iterator
from typing import Any

from llguidance import regex_to_lark

from gateway_structured_output.formats import BARE

ANYTHING = "(?s:.*)"
ESCAPE_OR_CLASS = re.compile(r"\\.|\[\^?(\\.|[^\]])*\]")
KNOWN = {"type", "enum", "const", "pattern", "format", "minLength", "maxLength", "allOf", "anyOf"}


def terminal(schema: dict[str, Any]) -> str:
    """The schema has been rewritten."""
    if unknown := schema.keys() - KNOWN:
        raise ValueError(f"{min(unknown)} cannot be enforced on a string without quotes")
    return f"({' & '.join(_conditions(schema)) or f'/{ANYTHING}/'})"


def _conditions(schema: dict[str, Any]) -> Iterator[str]:
    for texts in ([schema["const"]] if "const" in schema else None, schema.get("enum")):
        if texts is not None:
            yield f"({' | '.join(json.dumps(each, ensure_ascii=False) for each in texts)})"
    if "pattern" in schema:
        yield _search(schema["pattern"])
    if name := schema.get("format"):
        if name not in BARE:
            raise ValueError(f"the format '{name}' cannot be enforced on a string without quotes")
        yield _search(f"^({BARE[name]})$")
    if schema.keys() & {"minLength", "maxLength"}:
        yield f"/(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})/"
    yield from map(terminal, schema.get("allOf", ()))
    if options := schema.get("anyOf"):
        yield f"({' | '.join(map(terminal, options))})"


def _search(pattern: str) -> str:
    """A pattern may match anywhere in a string, and a terminal must match all of it."""
    syntax = ESCAPE_OR_CLASS.sub("", pattern)
    before, after = ("" if anchor in syntax else ANYTHING for anchor in "^$")
    return f"/{before}(?:{regex_to_lark(pattern, 'dw')}){after}/"
