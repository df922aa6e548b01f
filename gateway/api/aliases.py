"""Other spellings of fields, such as llama-server's."""

from collections.abc import Mapping
from typing import Any

from gateway.errors import RequestError
from gateway.features import KnownField

SAMPLING_ALIASES = {
    "n_predict": "max_tokens",
    "repeat_penalty": "repetition_penalty",
    "n_cmpl": "n",
}


def resolve_aliases(
    data: dict[str, Any],
    aliases: Mapping[str, str],
    known: Mapping[str, KnownField],
    *,
    is_lenient: bool,
) -> dict[str, str]:
    """Moves each value to its field's own name. Returns the alias that each came by."""
    used = {}
    for alias in sorted(aliases.keys() & data.keys()):
        name, value = aliases[alias], data.pop(alias)
        is_idle = alias in known and known[alias].is_idle(value)
        if is_idle and (name in data or not value):
            continue
        if name not in data:
            data[name], used[name] = value, alias
        elif data[name] != value and (alias in known or not is_lenient):
            raise RequestError(f"{alias}: it means {name}. Give only one.", param=alias)
    return used
