"""The shape of a reply, as data: perhaps an aside, and then an answer or one of its alternatives.

Masks can only intersect, and "think, then call a tool or answer in this schema" is a sequence and
a union. So plugins each add their piece to one outline, and the core follows it.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from gateway.errors import RequestError


@dataclass(frozen=True)
class Constraint:
    """A format. `gateway_compile` makes a logits processor of it."""

    kind: Literal["json_object", "json", "regex", "choice", "grammar", "text"]
    """`text` is for a rule alone: a string that fits a JSON schema, without quotes or escapes."""
    value: Any
    param: str
    """The field that asked for it."""
    rules: Mapping[str, "Constraint"] = field(default_factory=dict)
    """What a Lark grammar leaves undefined: `json` for its rules, and `text` for its terminals."""
    strict: bool = True
    """False lets a rule's schema be loosened, where it would otherwise be refused."""
    source: Any = field(default=None, kw_only=True, repr=False)
    """What the client gave, if the value was made from that. `limits.schema_bytes` measures it."""

    def refusal(self, problem: object) -> RequestError:
        return RequestError(f"{self.param}: {str(problem).rstrip('.')}.", param=self.param)


@dataclass(frozen=True)
class Aside:
    """Free text between two markers, with which a reply may begin."""

    name: str
    opening: str
    closing: str
    is_open: bool = False
    """True if the prompt has the opening."""
    limit: int | None = None
    """After this many tokens, the closing is forced."""
    bypass: str | None = None
    """A marker that may come in place of the whole aside."""


@dataclass(frozen=True)
class Alternative:
    """Text in a format that may take the answer's place. It lasts until the reply ends."""

    name: str
    constraint: Constraint
    triggers: tuple[str, ...]
    """Every text of the format begins with one of these, which commits the reply to it."""
    at_start: bool = False
    """Otherwise it may also follow an answer that has no format."""
    has_preface: bool = True
    """False if the model was told to begin with it. Any other text then speaks for the answer."""
    ends_aside: tuple[str, ...] = field(default=(), kw_only=True)
    """Beginnings of the format that count within the aside too, and so end it."""
    heads: Mapping[str, str] = field(default_factory=dict, kw_only=True, hash=False)
    """With these, a trigger in free text counts only if the text from it on is one of the keys.

    White space is ignored, and the key's last word must end there. It is then read as its value.
    """
    placeholder: str = field(default="", kw_only=True)
    """A word that stood for a head's last in the model's instructions, and that it may copy."""


@dataclass(frozen=True)
class Outline:
    aside: Aside | None = None
    answer: Constraint | None = None
    alternatives: tuple[Alternative, ...] = ()
    may_answer: bool = True
    """False leaves only the alternatives."""
    frames: tuple[str, ...] = field(default=(), kw_only=True)
    """Markers around the parts, such as a channel's header. After one, any part may begin."""

    @property
    def constraints(self) -> list[Constraint]:
        """Those of the alternatives, and last the answer's."""
        answer = [self.answer] if self.answer and self.may_answer else []
        return [*(each.constraint for each in self.alternatives), *answer]

    @property
    def has_parts(self) -> bool:
        return bool(self.aside or self.alternatives or self.frames)

    @property
    def allows_any_text(self) -> bool:
        return self.may_answer and not self.answer
