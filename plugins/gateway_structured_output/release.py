"""What the installed llguidance has. TensorRT-LLM pins a release that lacks these."""

from typing import Any

from llguidance import LLMatcher


def _takes(schema: dict[str, Any]) -> bool:
    return not LLMatcher.validate_grammar(LLMatcher.grammar_from_json_schema(schema))


HAS_URIS = _takes({"type": "string", "format": "uri"})

# With `\u`, an additional key could spell a named one again, and so replace its value.
_WITHOUT_U = {"json_allowed_escapes": 'nrbtf\\"'}
PLAIN_ESCAPES = _WITHOUT_U if _takes({"x-guidance": _WITHOUT_U}) else {}
