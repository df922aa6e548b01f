"""Other spellings of fields: llama-server's, and OpenAI's older ones."""

import re
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from gateway.api.known_fields import FEATURES, asks_for_nothing
from gateway.context import current_request
from gateway.errors import GatewayError, RequestError
from gateway.images import ImageError

Spellings: TypeAlias = Mapping[str, str | Callable[[re.Match[str]], str]]

ALIASES = {
    "function_call": "tool_choice",
    "functions": "tools",
    "grammar": "guided_grammar",
    "json_schema": "guided_json",
    "n_predict": "max_tokens",
    "repeat_penalty": "repetition_penalty",
}


def resolve_aliases(
    data: dict[str, Any], is_known: Callable[[str], bool], *, is_lenient: bool
) -> dict[str, Any]:
    """A name that the route or a plugin declares is no alias."""
    data, spellings = dict(data), current_request().spellings
    for alias, name in ALIASES.items():
        if alias not in data or is_known(alias) or not is_known(name):
            continue
        value = data.pop(alias)
        is_idle = alias in FEATURES and asks_for_nothing(alias, value)
        if is_idle and (name in data or alias != "function_call"):
            continue
        if name in data:
            if data[name] == value or (is_lenient and alias not in FEATURES):
                continue
            raise RequestError(f"{alias}: it means {name}. Give only one.", param=alias)
        if alias == "functions" and isinstance(value, list):
            value = [{"type": "function", "function": each} for each in value]
            if data.setdefault("parallel_tool_calls", False):
                message = "parallel_tool_calls: with `functions`, a reply has one call."
                raise RequestError(message, param="parallel_tool_calls")
        elif alias == "function_call" and isinstance(value, dict):
            value = {"type": "function", "function": value}
        data[name] = value
        spellings[rf"{name}(\[\d+\])?(\.function)?"] = rf"{alias}\1"
    return data


def respell(error: GatewayError, spellings: Spellings) -> None:
    """Makes an error name its field as the client does. The first pattern that fits applies."""
    if isinstance(error, ImageError):
        return
    for pattern, spelling in spellings.items() if (param := error.param) else ():
        if (own := re.sub(rf"^(?:{pattern})(?!\w)", spelling, str(param))) == param:
            continue
        if error.code == "unknown_parameter":
            error.args = (f"Unknown field '{param}'. Use '{own}'.",)
        else:
            error.args, error.param = (str(error).replace(str(param), own, 1),), own
        return
