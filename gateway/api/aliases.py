"""Other spellings of fields, such as llama-server's."""

from collections.abc import Mapping
from typing import Any

from gateway.api.openai.fields import FEATURES, asks_for_nothing
from gateway.errors import RequestError

SAMPLING_ALIASES = {
    "n_predict": "max_tokens",
    "repeat_penalty": "repetition_penalty",
    "n_cmpl": "n",
}


def resolve_aliases(
    data: dict[str, Any], aliases: Mapping[str, str], *, is_lenient: bool
) -> tuple[dict[str, Any], dict[str, str]]:
    """The body with each value under its field's own name, and the alias that each came by."""
    data, used = dict(data), {}
    for alias in sorted(aliases.keys() & data.keys()):
        name, value = aliases[alias], data.pop(alias)
        is_idle = alias in FEATURES and asks_for_nothing(alias, value)
        if is_idle and (name in data or not value):
            continue
        if name not in data:
            data[name], used[name] = value, alias
        elif data[name] != value and (alias in FEATURES or not is_lenient):
            raise RequestError(f"{alias}: it means {name}. Give only one.", param=alias)
    return data, used
