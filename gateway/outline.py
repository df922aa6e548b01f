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

    kind: Literal["json_object", "json", "regex", "choice", "grammar"]
    value: Any
    param: str
    """The field that asked for it."""
    rules: Mapping[str, "Constraint"] = field(default_factory=dict)
    """JSON schemas for the rules that a Lark grammar leaves undefined."""
    strict: bool = True
    """False lets a rule's schema be loosened, where it would otherwise be refused."""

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


@dataclass(frozen=True)
class Outline:
    aside: Aside | None = None
    answer: Constraint | None = None
    alternatives: tuple[Alternative, ...] = ()
    may_answer: bool = True
    """False leaves only the alternatives."""

    @property
    def constraints(self) -> list[Constraint]:
        """Those of the alternatives, and last the answer's."""
        answer = [self.answer] if self.answer and self.may_answer else []
        return [*(each.constraint for each in self.alternatives), *answer]

    @property
    def has_parts(self) -> bool:
        return bool(self.aside or self.alternatives)

    @property
    def allows_any_text(self) -> bool:
        return self.may_answer and not self.answer
