"""The ways in which models write calls. The grammar and the parser are both made from these."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

from pydantic import Field, model_validator

from gateway import RequestObject

ID_LENGTH = 9  # As Mistral's templates insist.
PLACEHOLDER = re.compile(r"\{(name|arguments|id|key|value)\}")


class Call(NamedTuple):
    name: str
    arguments: Any
    id: str


class ToolFormat(RequestObject, frozen=True):
    call: str = Field(description="With {name}, then {arguments}, and perhaps {id}.")
    trigger: str | None = Field(
        None, min_length=1, description="Begins the calls. Without one, they begin the reply."
    )
    openings: list[str] = Field([""], min_length=1, description="One comes before the first call.")
    separator: str | None = Field(None, description="Without one, a reply has one call at most.")
    closing: str = ""
    parameter: str | None = Field(
        None, description="With {key} and {value}, for each argument. Without it, they are JSON."
    )

    @model_validator(mode="after")
    def _check(self) -> Self:
        if [name for name in PLACEHOLDER.findall(self.call) if name != "id"] != [
            "name",
            "arguments",
        ]:
            raise ValueError("call needs {name}, and then {arguments}")
        if self.parameter is not None:
            pieces = PLACEHOLDER.split(self.parameter)
            if pieces[1::2] != ["key", "value"] or not all(map(str.strip, [*pieces, self.tail])):
                raise ValueError("parameter needs {key}, then {value}, and text around each")
        for start in self.starts():
            if not start or not start.startswith(self.trigger or ""):
                raise ValueError("the calls must begin with some text, and that with the trigger")
        return self

    @property
    def head(self) -> str:
        return self.call.partition("{arguments}")[0]

    @property
    def tail(self) -> str:
        return self.call.partition("{arguments}")[2]

    def starts(self, name: str | None = None) -> list[str]:
        """How the calls can begin: up to the name, or as far as this name settles them."""
        head = self.head.replace("{name}", name) if name else self.head
        return [opening + PLACEHOLDER.split(head)[0] for opening in self.openings]

    def spell(self, calls: Sequence[Call]) -> str:
        written = (self.separator or "").join(map(self.spell_one, calls))
        return self.openings[0] + written + self.closing

    def spell_one(self, call: Call) -> str:
        if self.parameter and isinstance(call.arguments, dict):
            pairs = ({"key": key, "value": _text(value)} for key, value in call.arguments.items())
            arguments = "".join(fill(self.parameter, pair) for pair in pairs)
        else:
            arguments = _text(call.arguments)
        return fill(self.call, {**call._asdict(), "arguments": arguments})


def fill(pattern: str, values: Mapping[str, str]) -> str:
    return PLACEHOLDER.sub(lambda found: values[found[1]], pattern)


def _text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


# Small models close a list, where they would write one tagged call after another for ever.
FALLBACK = ToolFormat(
    trigger="<tool_call>",
    openings=["<tool_call>["],
    call='{"name": "{name}", "arguments": {arguments}}',
    separator=", ",
    closing="]</tool_call>",
)
# A template has the first of these that it is seen to write. It also shows the separator.
KNOWN = [
    ToolFormat(  # Hermes, Qwen 2.5 and 3, Granite 4
        trigger="<tool_call>",
        call='<tool_call>\n{"name": "{name}", "arguments": {arguments}}\n</tool_call>',
    ),
    ToolFormat(  # Qwen3-Coder, Qwen 3.5, Nemotron 3
        trigger="<tool_call>",
        call="<tool_call>\n<function={name}>\n{arguments}</function>\n</tool_call>",
        parameter="<parameter={key}>\n{value}\n</parameter>\n",
    ),
    *(
        ToolFormat(  # GLM
            trigger="<tool_call>",
            call=f"<tool_call>{{name}}{gap}{{arguments}}</tool_call>",
            parameter=f"<arg_key>{{key}}</arg_key>{gap}<arg_value>{{value}}</arg_value>{gap}",
        )
        for gap in ("\n", "")
    ),
    *(
        ToolFormat(  # Mistral 7B, Nemo
            trigger="[TOOL_CALLS]",
            openings=[f"[TOOL_CALLS]{gap}["],
            call='{"name": "{name}", "arguments": {arguments}, "id": "{id}"}',
            closing="]",
        )
        for gap in ("", " ")
    ),
    *(
        ToolFormat(  # Mistral Small 3.2, Devstral, Ministral 3
            trigger="[TOOL_CALLS]", call=f"[TOOL_CALLS]{{name}}{id}[ARGS]{{arguments}}"
        )
        for id in ("[CALL_ID]{id}", "")
    ),
    *(
        ToolFormat(  # Nemotron Nano 2, Apriel, MiniMax M1
            trigger=f"<{tag}>",
            openings=[f"<{tag}>{before}"],
            call='{"name": "{name}", "arguments": {arguments}}',
            closing=f"{after}</{tag}>",
        )
        for tag, before, after in (
            ("TOOLCALL", *"[]"),
            ("tool_calls", *"[]"),
            ("tool_calls", *"\n\n"),
        )
    ),
    ToolFormat(  # MiniMax M2
        trigger="<minimax:tool_call>",
        openings=["<minimax:tool_call>\n"],
        call='<invoke name="{name}">\n{arguments}</invoke>',
        parameter='<parameter name="{key}">{value}</parameter>\n',
        closing="\n</minimax:tool_call>",
    ),
    ToolFormat(  # Llama 3
        openings=[
            tag + brace
            for tag in ("", "<|python_tag|>")
            for brace in ("{", '{"type": "function", ')
        ],
        call='"name": "{name}", "parameters": {arguments}}',
    ),
]
