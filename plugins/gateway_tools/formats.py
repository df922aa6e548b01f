"""How a model writes calls, as data. The grammar and the parser are both made from it."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import Any, Literal, NamedTuple, Self

from pydantic import Field, model_validator

from gateway import RequestObject

# Those with a # are for the built-in formats alone.
PLACEHOLDER = re.compile(r"\{#?(name|arguments|id|key|value|(?<=#)(?:index|label|option|type))\}")
ID_LENGTH = 9  # As Mistral's templates insist.
# What a model may write for these. The gateway gives each call an id of its own.
FREE = {
    "id": f"[A-Za-z0-9]{{{ID_LENGTH}}}",
    "index": "[0-9]{1,6}",
    "label": "[A-Za-z0-9_.:-]{1,64}",
}
# Python and llguidance differ on `\w`.
LETTERS = r"A-Za-z0-9_$@\u00c0-\u167f\u3040-\ud7ff"
AFTER_STRINGS = ",:)]}"
GEMMA_QUOTE = '<|"|>'


class Call(NamedTuple):
    name: str
    arguments: Mapping[str, Any]
    id: str


@dataclass(frozen=True, kw_only=True)
class Format:
    """The first six fields are those of `ToolFormat`."""

    call: str
    trigger: str | None = None
    openings: Sequence[str] = ("",)
    separator: str | None = None
    closing: str = ""
    parameter: str | None = None
    notation: Literal["json", "python", "gemma", "xml"] = "json"
    """That of the arguments. `xml` writes a list or an object as parameters too."""
    variants: Sequence[str] = ()
    """Other ways to write `call`."""
    options: Sequence[str] = ("",)
    """One of these stands for {#option}."""
    types: Mapping[str, str] = field(default_factory=dict)
    """What stands for {#type} in `parameter`, for each type of JSON."""
    wrapping: tuple[str, str] | None = None
    """What may stand around a parameter's text."""
    needs_name: bool = False
    """Whether only a tool's name tells a call from the other parts of a reply."""
    hint: str | None = None
    """A text that marks a template as having this format, though it shows no past calls."""

    @property
    def calls(self) -> list[str]:
        return [self.call, *self.variants]

    @property
    def is_json(self) -> bool:
        return self.notation == "json" and not self.parameter

    @property
    def has_bare_quotes(self) -> bool:
        """LFM's templates escape no quotes, so one ends an argument only before `AFTER_STRINGS`."""
        return self.notation == "python"

    def starts(self, name: str | None = None) -> list[str]:
        """How the calls can begin: up to the name, or as far as this name settles them."""
        heads = (call.replace("{name}", name) if name else call for call in self.calls)
        return list({it + start_of(head): None for head in heads for it in self.openings})

    def other_name(self) -> str | None:
        """Matches any name, where that cannot run into the text beside it."""
        beside = {piece[:1] for call in self.calls for piece in call.split("{name}")[1:]}
        if any(call.startswith("{name}") for call in self.calls):
            beside |= {text[-1:] for text in (*self.openings, self.separator or "")}
        if any(map(str.isalnum, beside)) or "_" in beside:
            return None
        signs = "".join(sign for sign in ".:-" if sign not in beside)
        return f"[A-Za-z0-9_{signs}]{{1,128}}"

    def any_key(self) -> str:
        """Matches the key of a parameter, up to the text after it."""
        after = (self.parameter or "").partition("{key}")[2][:1]
        ends = r'<>"\n' + (rf"\x{ord(after):02x}" if "" < after <= "~" else after)
        return rf"[^{ends}\x2f ][^{ends}]*"

    def heads(self, name: str) -> dict[str, str]:
        """The ways in which a model may write a call up to this name, each with the usual one."""
        heads: dict[str, str] = {}
        for opening, call in product(self.openings, self.calls):
            before, _, after = call.partition("{name}")
            head = opening + before + name
            if PLACEHOLDER.search(before):  # An id comes first, so the key for that has to do.
                head = (opening + start_of(before)).rstrip('": ')
                if not head[-1:].isalnum():
                    return {}
            elif not self.trigger and after.startswith('"'):  # Any JSON may have a "name".
                head += start_of(after).rstrip('": ')
            own = self.trigger or ""
            rest = head.removeprefix(own).lstrip()
            for listed in {rest, rest.removeprefix("["), f"[{rest}"}:
                spelt = listed.replace('"parameters', '"arguments'), listed.replace('"', "'")
                heads |= {own + each: head for each in spelt}
            heads |= {own + head: head, head: head}  # A small model may write its tag twice.
        return heads

    def regex(self, pattern: str, **own: str) -> str:
        """What a pattern matches. `own` has the regular expressions for its other placeholders."""
        choices = {"option": self.options, "type": self.types.values()}
        known = {name: f"(?:{'|'.join(map(re.escape, it))})" for name, it in choices.items()}
        known |= FREE | own
        pieces = enumerate(PLACEHOLDER.split(pattern))
        return "".join(known[piece] if at % 2 else re.escape(piece) for at, piece in pieces)

    def spell(self, calls: Sequence[Call]) -> Iterator[str]:
        """The format's text and the calls' own in turn. It begins and ends with the format's."""
        pending = self.openings[0]
        for index, call in enumerate(calls):
            values = {"index": str(index), "label": call.id, "option": self.options[0]}
            values |= {**call._asdict(), "arguments": self.spell_arguments(call.arguments)}
            first, *rest = PLACEHOLDER.split(self.call)
            pending += (self.separator or "") * bool(index) + first
            for placeholder, text in zip(rest[::2], rest[1::2], strict=True):
                yield from (pending, values[placeholder])
                pending = text
        yield pending + self.closing

    def spell_arguments(self, arguments: Mapping[str, Any]) -> str:
        pairs = arguments.items()
        if pattern := self.parameter:
            label = self.types.get("string", "")
            return "".join(fill(pattern, key=key, value=_text(it), type=label) for key, it in pairs)
        if self.notation == "python":
            return f"({', '.join(f'{key}={value!r}' for key, value in pairs)})"
        if self.notation == "gemma":
            quoted = (f"{key}:{GEMMA_QUOTE}{_text(value)}{GEMMA_QUOTE}" for key, value in pairs)
            return f"{{{','.join(quoted)}}}"
        return _text(arguments)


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
        if [it for it in PLACEHOLDER.findall(self.call) if it not in FREE] != ["name", "arguments"]:
            raise ValueError("call needs {name}, and then {arguments}")
        if self.parameter is not None:
            pieces = [*PLACEHOLDER.split(self.parameter), self.call.partition("{arguments}")[2]]
            if pieces[1:-1:2] != ["key", "value"] or not all(map(str.strip, pieces)):
                raise ValueError("parameter needs {key}, then {value}, and text around each")
        for start in self.format().starts():
            if not start or not start.startswith(self.trigger or ""):
                raise ValueError("the calls must begin with some text, and that with the trigger")
        return self

    def format(self) -> Format:
        return Format(**dict(self))


def start_of(pattern: str) -> str:
    return PLACEHOLDER.split(pattern)[0]


def fill(pattern: str, **values: str) -> str:
    return PLACEHOLDER.sub(lambda found: values.get(found[1], found[0]), pattern)


def _text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
