"""The calls that an offer allows, as a grammar in Lark."""

import json
from collections.abc import Mapping

from gateway import Constraint, Tokenizer
from gateway_tools import parameters
from gateway_tools.fields import Function, Offer
from gateway_tools.formats import ID_LENGTH, PLACEHOLDER, ToolFormat


class Grammar:
    def __init__(self, format: ToolFormat, tokenizer: Tokenizer) -> None:
        self._format = format
        self._tokenizer = tokenizer
        self._schemas: dict[str, Constraint] = {}

    def constraint(self, offer: Offer) -> Constraint:
        format = self._format
        openings = " | ".join(self._literal(each) or '""' for each in format.openings)
        several = offer.allows_many and format.separator is not None
        more = f"({self._literal(format.separator or '')} call)*" if several else ""
        lines = [
            f"start: ({openings}) call {more} {self._literal(format.closing)}",
            f"call: {' | '.join(self._call(*each) for each in offer.callable.items())}",
            f"ID: /[A-Za-z0-9]{{{ID_LENGTH}}}/",
        ]
        if format.parameter:
            lines.append(f"text[lazy]: /(?s:.*)/ {json.dumps(ending_of(format.parameter))}")
        return Constraint("grammar", "\n".join(lines), "tools", self._schemas)

    def _call(self, path: str, function: Function) -> str:
        def rule(schema: dict[str, object]) -> str:
            name, param = f"json{len(self._schemas)}", f"{path}.parameters"
            self._schemas[name] = Constraint("json", schema, param, strict=function.strict)
            return name

        if not (pattern := self._format.parameter):
            arguments = [rule(parameters.closed(function.parameters))]
        else:
            arguments, ending = [], self._literal(ending_of(pattern))
            for key, each in (parameters.split(function.parameters) or {}).items():
                if each.choices:
                    value = f"({' | '.join(map(_quoted, each.choices))}) {ending}"
                else:
                    value = "text" if each.is_text else f"{rule(each.schema)} {ending}"
                start = self._literal(pattern.partition("{value}")[0].replace("{key}", key))
                arguments.append(f"({start} {value}){'' if each.is_required else '?'}")
        call = self._format.call.replace("{name}", function.name)
        return self._sequence(call, {"arguments": " ".join(arguments), "id": "ID"})

    def _sequence(self, pattern: str, rules: Mapping[str, str]) -> str:
        pieces = enumerate(PLACEHOLDER.split(pattern))
        return " ".join(rules[piece] if at % 2 else self._literal(piece) for at, piece in pieces)

    def _literal(self, text: str) -> str:
        pieces = self._tokenizer.split(text)
        return " ".join(f"<[{it}]>" if isinstance(it, int) else _quoted(it) for it in pieces)


def ending_of(parameter: str) -> str:
    return parameter.partition("{value}")[2]


def can_write(format: ToolFormat, offer: Offer, tokenizer: Tokenizer) -> bool:
    """A format that writes each parameter by itself does not suit every schema."""
    if not format.parameter:
        return True
    if tokenizer.control_tokens.intersection(tokenizer.split(ending_of(format.parameter))):
        return False
    return all(parameters.split(each.parameters) is not None for each in offer.callable.values())


def _quoted(text: str) -> str:
    """Letter by letter, since the lexer never goes back to a text that begins a longer one."""
    return " ".join(json.dumps(letter, ensure_ascii=False) for letter in text)
