"""What the installed llguidance has. TensorRT-LLM pins a release that lacks these."""

import re
from contextlib import suppress
from functools import lru_cache
from typing import Any

from llguidance import LLMatcher, LLTokenizer


def _takes(schema: dict[str, Any]) -> bool:
    return not LLMatcher.validate_grammar(LLMatcher.grammar_from_json_schema(schema))


HAS_URIS = _takes({"type": "string", "format": "uri"})

# With `\u`, an additional key could spell a named one again, and so replace its value.
_WITHOUT_U = {"json_allowed_escapes": 'nrbtf\\"'}
PLAIN_ESCAPES = _WITHOUT_U if _takes({"x-guidance": _WITHOUT_U}) else {}

ATOM = re.compile(r'\[\^?\]?(?:\\.|[^]\\])*+\]|\\(?:x\w\w|u\w{4}|.)|["\x00-\x1f\x7f]', re.DOTALL)
NONCHARACTER = "\U0010ffff"


def guard_escapes(schema: dict[str, Any]) -> list[dict[str, Any]]:
    """The old release drops the rest of a pattern after a lone character that JSON escapes.

    So each gets an alternative, which a second pattern rules out.
    """
    if not _drops_after_escapes():
        return []
    for key in schema.get("patternProperties", ()):
        if any(map(_is_escaped, ATOM.findall(key))):
            raise ValueError("patternProperties cannot name a character that JSON escapes")
    if not isinstance(pattern := schema.get("pattern"), str):
        return []
    schema["pattern"] = ATOM.sub(
        lambda it: f"(?:{it[0]}|{NONCHARACTER})" if _is_escaped(it[0]) else it[0], pattern
    )
    return [] if schema["pattern"] == pattern else [{"pattern": f"^[^{NONCHARACTER}]*$"}]


@lru_cache(1024)
def _is_escaped(atom: str) -> bool:
    with suppress(re.error):
        match re.findall(atom, "".join(map(chr, range(128)))):
            case [only] if only:
                return bool(only in '"\\' or not only.isprintable())
    return False


@lru_cache(1)
def _drops_after_escapes() -> bool:
    grammar = LLMatcher.grammar_from_json_schema({"type": "string", "pattern": r"^\nb+$"})
    return LLMatcher(LLTokenizer("byte"), grammar).validate_tokens(list(rb'"\nb"')) < 5
