"""A constraint in one of llguidance's languages."""

import json
import re
from typing import Any, TypeAlias

from llguidance.gbnf_to_lark import is_lark_syntax

from gateway import Constraint
from gateway_structured_output.objects import close_objects
from gateway_structured_output.release import PLAIN_ESCAPES
from gateway_structured_output.schemas import rewrite
from gateway_structured_output.text import terminal

Separators: TypeAlias = tuple[str, str]

# It forces no text, so it can allow line breaks. Denied them, a model often begins with `{"": `.
ANY_OBJECT = r"""
start: object
object: "{" (BREAK? STRING COLON value (NEXT STRING COLON value)* BREAK?)? "}"
array: "[" (BREAK? value (NEXT value)* BREAK?)? "]"
value: object | array | STRING | NUMBER | "true" | "false" | "null"
STRING: /"([^"\\\x00-\x1f]|\\["\\\/bfnrt]|\\u[0-9a-fA-F]{4})*"/
NUMBER: /-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?/
BREAK: /\n[ \t]{0,15}/
NEXT: COMMA | "," BREAK
"""
GBNF_ESCAPE = re.compile(r"\\(?:u(0[0-9A-Fa-f]{3})|U(000[0-9A-Fa-f]{5})|.)")
# The characters that JSON can only write with `\u`: as they are, and as a pattern may name them.
CONTROL = re.compile(r"[\x00-\x07\x0b\x0e-\x1f\x7f]")
NAMED_CONTROL = re.compile(r"\\([av]|[xuU]\{?0*(1?[0-9a-fA-F]|7[fF])\b|(x|u00|U0{6})([01]|7[fF]))")


def source_of(constraint: Constraint, separators: Separators) -> tuple[str, str]:
    """llguidance's name for the language, and the text in it."""
    value, (comma, colon) = constraint.value, separators
    match constraint.kind:
        case "json_object":
            return "lark", f"{ANY_OBJECT}COMMA: {json.dumps(comma)}\nCOLON: {json.dumps(colon)}"
        case "json":
            return "json", json.dumps(_enforceable(value, separators), ensure_ascii=False)
        case "text":
            return "lark", f"start: TEXT\nTEXT: {terminal(rewrite(value))}"
        case "choice":  # As one terminal, since the parser takes few alternatives.
            return "lark", f"start: CHOICE\nCHOICE: {terminal({'enum': value})}"
        case _ if constraint.rules:
            rules = (
                f"{name}: {_body(rule, separators)}" for name, rule in constraint.rules.items()
            )
            return "lark", "\n".join([value, *rules])
        case "grammar" if not is_lark_syntax(value):
            return "grammar", GBNF_ESCAPE.sub(_spell_escape, value)
    return constraint.kind, value


def _body(rule: Constraint, separators: Separators) -> str:
    if rule.kind == "text":
        return terminal(rewrite(rule.value))
    return f"%json {source_of(rule, separators)[1]}"


def _enforceable(given: dict[str, Any], separators: Separators) -> dict[str, Any]:
    schema, (comma, colon) = rewrite(given), separators
    # Without `\u`, llguidance drops such a character. With it, other keys must be ruled out.
    needs_u = _has_control(schema)
    try:
        close_objects(schema, even_if_open=needs_u)
    except (TypeError, AttributeError) as error:
        raise ValueError(f"it is not a valid JSON schema: {error}") from None
    layout = {"item_separator": comma, "key_separator": colon, "whitespace_flexible": False}
    return {**schema, "x-guidance": layout if needs_u else layout | PLAIN_ESCAPES}


def _has_control(part: object) -> bool:
    if isinstance(part, dict):
        patterns = [part.get("pattern"), *part.get("patternProperties", ())]
        named = any(isinstance(each, str) and NAMED_CONTROL.search(each) for each in patterns)
        return named or _has_control([*part, *part.values()])
    if isinstance(part, list):
        return any(map(_has_control, part))
    return isinstance(part, str) and CONTROL.search(part) is not None


def _spell_escape(match: re.Match[str]) -> str:
    """llguidance's converter drops the leading zeros of these."""
    if not (digits := match[1] or match[2]):
        return match[0]
    letter = chr(int(digits, 16))
    if letter < " " or letter in "[]^-":
        return f"\\x{ord(letter):02x}"
    return f"\\{letter}" if letter in '"\\' else letter
