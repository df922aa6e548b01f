"""vLLM's old and new fields for a format, in the spelling of the server at hand."""

import re
from collections.abc import Callable
from typing import Any

from pydantic_core import from_json

from gateway import RequestError

FIELDS = frozenset(
    {"structured_outputs", "guided_json", "guided_regex", "guided_choice", "guided_grammar"}
)


def _for_vllm(kind: str, value: Any) -> dict[str, Any]:
    return {"structured_outputs": {kind: value}}


def _for_sglang(kind: str, value: Any) -> dict[str, Any]:
    if kind == "json":
        schema = from_json(value) if isinstance(value, str) else value
        return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}
    if kind == "json_object":
        return {"response_format": {"type": "json_object"}}
    if kind == "choice":
        # `re.escape` also escapes white space and `&~#`, which not every engine's dialect takes.
        escaped = (re.sub(r"[][\\.^$|?*+(){}]", r"\\\g<0>", each) for each in value)
        return {"regex": f"({'|'.join(escaped)})"}
    # It would take an empty regex for none.
    return {"ebnf": value} if kind == "grammar" else {"regex": value or "()"}


SPELLINGS: dict[str, Callable[[str, Any], dict[str, Any]]] = {
    "vllm": _for_vllm,
    "sglang": _for_sglang,
}


def translate_format(body: dict[str, Any], profile: str, fields: frozenset[str]) -> None:
    asked: list[tuple[str, str, Any]] = []
    for name in sorted(fields & body.keys()):
        value = body.pop(name)
        parts = value or {} if name == "structured_outputs" else {name[len("guided_") :]: value}
        asked += [(name, kind, it) for kind, it in parts.items() if it not in (None, False)]
    if not asked:
        return
    if (body.get("response_format") or {}).get("type", "text") != "text":
        asked.insert(0, ("response_format", "", None))
    (first, kind, value), *others = asked
    for name, *_ in others:
        message = f"{name}: a reply can have one format, and {first} gives another."
        raise RequestError(message, param=name)
    body |= SPELLINGS[profile](kind, value)
