"""A string's schema as a terminal in Lark, for a string that is written without quotes."""

import json
import re
from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import Any

from llguidance import regex_to_lark

from gateway_structured_output.formats import BARE

ANYTHING = "(?s:.*)"
PADDING = r"[\s\S]*"
TOKEN = re.compile(r"\\.|\[\^?(?:\\.|[^\]])*\]|\(\?(?:[a-z-]*:|P?<\w+>)|.", re.DOTALL)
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
    tokens = TOKEN.findall(regex_to_lark(pattern, "dw"))
    started = _padded(tokens, "^", "(")
    return f"/{''.join(_padded(started[::-1], '$', ')')[::-1])}/"


def _padded(tokens: list[str], anchor: str, opening: str) -> list[str]:
    """Lets any text come before each alternative that does not begin with the anchor."""
    depths = list(accumulate(_nesting(token, opening) for token in tokens))
    bars = [at for at, token in enumerate(tokens) if token == "|" and not depths[at]]
    padded: list[str] = []
    for start, end in pairwise([-1, *bars, len(tokens)]):
        own = tokens[start + 1 : end]
        padded += ["|"] if start >= 0 else []
        if own[:1] == [anchor]:
            padded += own[1:]
        elif own and own[0][0] == opening and anchor in own and 0 in depths[start + 1 : end]:
            close = depths.index(0, start + 1) - start - 1
            padded += [own[0], *_padded(own[1:close], anchor, opening), *own[close:]]
        else:
            padded += [PADDING, *own]
    return padded


def _nesting(token: str, opening: str) -> int:
    return 0 if token[0] not in "()" else 1 if token[0] == opening else -1
