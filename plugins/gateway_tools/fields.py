"""OpenAI's fields for tools, and what they offer to the model."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, TypeAlias

from pydantic import BaseModel, Discriminator, Field, Tag

from gateway import RequestError, RequestObject
from gateway_tools import legacy
from gateway_tools.formats import ToolFormat

MOST_TOOLS = 2048
SHOWN_AS = "x-shown-as"
"""A keyword of `parameters`: a simpler schema for the prompt. The whole is still enforced."""


class Name(RequestObject):
    name: str = Field(pattern=r"^[A-Za-z0-9_.:-]{1,128}$")


class Function(Name):
    description: str = ""
    parameters: dict[str, Any] = {"type": "object", "properties": {}}
    strict: bool = Field(False, description="Refuse a schema that cannot be enforced in full.")
    defer_loading: bool = Field(False, description="Keep it out of the prompt. It can be called.")


class Tool(RequestObject):
    type: Literal["function"]
    function: Function


class Named(RequestObject):
    type: Literal["function"]
    function: Name


class Subset(RequestObject):
    mode: Literal["auto", "required"]
    tools: list[Named] = Field(min_length=1, max_length=MOST_TOOLS)


class Allowed(RequestObject):
    type: Literal["allowed_tools"]
    allowed_tools: Subset


def _kind_of(choice: object) -> str:
    """So that an error is about the form that was meant."""
    if isinstance(choice, dict):
        return "Allowed" if choice.get("type") == "allowed_tools" else "Named"
    return type(choice).__name__ if isinstance(choice, RequestObject) else "Mode"


Choice: TypeAlias = (
    Annotated[Literal["none", "auto", "required"], Tag("Mode")]
    | Annotated[Named, Tag("Named")]
    | Annotated[Allowed, Tag("Allowed")]
)


class Fields(BaseModel, strict=True):
    aliases: ClassVar = legacy.ALIASES
    from_aliases: ClassVar = staticmethod(legacy.as_tools)

    tools: list[Tool] = Field([], max_length=MOST_TOOLS)
    tool_choice: Annotated[Choice, Discriminator(_kind_of)] = "auto"
    parallel_tool_calls: bool = True
    tool_format: ToolFormat | None = Field(
        None, description="How the model writes a call. By default, its chat template says."
    )


@dataclass(frozen=True)
class Offer:
    shown: list[dict[str, Any]]
    """The tools, as templates take them."""
    callable: Mapping[str, Function]
    """By the path of each in the request."""
    is_required: bool
    allows_many: bool


def read_offer(fields: Fields) -> Offer | None:
    """None if no call may be made."""
    choice, paths = fields.tool_choice, dict[str, str]()
    functions = {f"tools[{at}].function": tool.function for at, tool in enumerate(fields.tools)}
    for path, function in functions.items():
        if paths.setdefault(function.name, path) != path:
            raise _refusal(f"{path}.name", f"two tools are called '{function.name}'")
        types = function.parameters.get("type", "object")
        if "object" not in (types if isinstance(types, list) else [types]):
            raise _refusal(f"{path}.parameters", "its type must be 'object'")
    if choice == "none" or (choice == "auto" and not functions):
        return None
    if not functions:
        raise _refusal("tool_choice", "it asks for a call, and there are no tools")

    names, is_required = list(paths), choice != "auto"
    if isinstance(choice, Named):
        names = [choice.function.name]
    elif isinstance(choice, Allowed):
        names = [each.function.name for each in choice.allowed_tools.tools]
        is_required = choice.allowed_tools.mode == "required"
    for name in names:
        if name not in paths:
            raise _refusal("tool_choice", f"there is no tool '{name}' in `tools`")
    return Offer(
        [_shown(it) for it in functions.values() if not it.defer_loading]
        or [_shown(it) for it in functions.values()],
        {paths[name]: functions[paths[name]] for name in names},
        is_required,
        fields.parallel_tool_calls and not isinstance(choice, Named),
    )


def _shown(function: Function) -> dict[str, Any]:
    """Templates fail without a description or parameters, and no model was trained on `strict`."""
    shown = function.model_dump(exclude={"strict", "defer_loading"})
    if isinstance(stand_in := function.parameters.get(SHOWN_AS), dict):
        shown["parameters"] = stand_in
    return {"type": "function", "function": shown}


def _refusal(param: str, problem: str) -> RequestError:
    return RequestError(f"{param}: {problem}.", param=param)
