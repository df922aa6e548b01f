"""What every API can ask for, whichever way it spells it: tools, a format and thinking.

Each value has its path in the client's request as `param`, so an error about it names that.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias, get_args

from gateway.errors import RequestError

Effort: TypeAlias = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
TOOL_NAME = r"^[A-Za-z0-9_.:-]{1,128}$"


@dataclass(frozen=True)
class Tool:
    name: str
    description: str | None = None
    parameters: Mapping[str, Any] | None = None
    """A JSON schema. None if it takes no arguments."""
    strict: bool = False
    """Whether to refuse a schema that cannot be enforced in full."""
    is_deferred: bool = False
    """It can be called, but is kept out of the prompt."""
    param: str = field(default="tools", kw_only=True)
    schema_key: str = field(default="parameters", kw_only=True)
    """What the client calls `parameters`."""

    def __post_init__(self) -> None:
        if not re.fullmatch(TOOL_NAME, self.name):
            raise _refusal(f"{self.param}.name", f"should match the pattern '{TOOL_NAME}'")


@dataclass(frozen=True)
class Toolset:
    """None leaves a choice to the model's `defaults`."""

    offered: tuple[Tool, ...] = ()
    mode: Literal["none", "auto", "required"] | None = None
    allowed: str | tuple[str, ...] | None = None
    """The names of those that may be called. A single name demands exactly that call."""
    allows_many: bool | None = None
    param: str = field(default="tools", kw_only=True)

    @property
    def is_idle(self) -> bool:
        return not self.offered and self.mode != "required"


@dataclass(frozen=True)
class ReplyFormat:
    kind: Literal["text", "json_object", "json_schema"] | None = None
    """None leaves it to the model's `defaults`."""
    schema: Mapping[str, Any] | None = None
    labels: Mapping[str, Any] = field(default_factory=dict)
    """The schema's `name`, `description` and `strict`, which only a remote server reads."""
    param: str = field(default="format", kw_only=True)
    schema_param: str = field(default="", kw_only=True)
    """If the schema is not at `param` itself."""

    @property
    def is_idle(self) -> bool:
        return self.kind in (None, "text")


@dataclass(frozen=True)
class Thinking:
    effort: str | None = None
    """None leaves it to the model's `defaults`."""
    most_tokens: int | None = None
    is_optional: bool = False
    """True if a model that cannot think may answer without."""
    param: str = field(default="thinking", kw_only=True)

    def __post_init__(self) -> None:
        if self.effort not in (None, *get_args(Effort)):
            raise _refusal(self.param, f"should be one of {', '.join(get_args(Effort))}")

    @property
    def is_idle(self) -> bool:
        return self.is_optional or self.effort in (None, "none")


@dataclass(frozen=True)
class KnownField:
    """A field of a vendor's API. It says what happens where no plugin that is on declares it."""

    idle_values: tuple[Any, ...] = ()
    """These ask for nothing. Any other is refused, even under `unknown_fields: ignore`."""
    reason: str = "no plugin that is on provides it for this route"
    is_hint: bool = False
    """A lenient route leaves it out and names it."""
    is_tuning: bool = False
    """It only tunes its own server, so every route that generates leaves it out and names it."""

    def is_idle(self, value: object) -> bool:
        # The types must match too: `logprobs: 0` asks for logprobs, although 0 == False.
        return any(type(value) is type(idle) and value == idle for idle in self.idle_values)


def _refusal(param: str, problem: str) -> RequestError:
    return RequestError(f"{param}: {problem}.", param=param)
