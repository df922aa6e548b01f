"""OpenAI's fields for tools, and what they offer to the model."""

from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar, Literal, TypeAlias, cast

from pydantic import BaseModel, Discriminator, Field, Tag

from gateway import RequestError, RequestObject, Tool, Toolset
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


class Offered(RequestObject):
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

    tools: list[Offered] = Field([], max_length=MOST_TOOLS)
    tool_choice: Annotated[Choice, Discriminator(_kind_of)] = "auto"
    parallel_tool_calls: bool = True
    tool_format: ToolFormat | None = Field(
        None, description="How the model writes a call. By default, its chat template says."
    )

    @staticmethod
    def from_tools(tools: Toolset) -> dict[str, Any]:
        """In OpenAI's form, which is what a remote server and the model's `defaults` have."""
        choice: Any = tools.mode
        if isinstance(tools.allowed, str):
            choice = _named(tools.allowed)
        elif tools.allowed:
            subset = Subset.model_construct(mode=choice, tools=list(map(_named, tools.allowed)))
            choice = Allowed.model_construct(type="allowed_tools", allowed_tools=subset)
        return {
            "tools": list(map(_offered, tools.offered)) or None,
            "tool_choice": choice,
            "parallel_tool_calls": tools.allows_many,
        }


def _named(name: str) -> Named:
    return Named.model_construct(type="function", function=Name.model_construct(name=name))


def _offered(tool: Tool) -> Offered:
    own: dict[str, Any] = {"description": tool.description, "parameters": tool.parameters}
    own |= {"strict": tool.strict or None, "defer_loading": tool.is_deferred or None}
    given: dict[str, Any] = {key: value for key, value in own.items() if value is not None}
    return Offered.model_construct(
        type="function", function=Function.model_construct(name=tool.name, **given)
    )


@dataclass(frozen=True)
class Offer:
    shown: list[dict[str, Any]]
    """The tools, as templates take them."""
    callable: list[Tool]
    is_required: bool
    allows_many: bool


def read_toolset(fields: Fields, given: Toolset | None) -> Toolset:
    """With the model's defaults, and with the paths that a dialect has `given`."""
    offered = []
    for at, each in enumerate(fields.tools):
        own = each.function
        tool = given.offered[at] if given and given.offered else None
        tool = tool or Tool(
            own.name,
            strict=own.strict,
            is_deferred=own.defer_loading,
            param=f"tools[{at}].function",
        )
        offered.append(replace(tool, description=own.description, parameters=own.parameters))
    choice = fields.tool_choice
    if isinstance(choice, Named):
        return Toolset(tuple(offered), "required", choice.function.name, allows_many=False)
    if isinstance(choice, Allowed):
        names = tuple(each.function.name for each in choice.allowed_tools.tools)
        return Toolset(tuple(offered), choice.allowed_tools.mode, names, fields.parallel_tool_calls)
    return Toolset(tuple(offered), choice, None, fields.parallel_tool_calls)


def read_offer(tools: Toolset) -> Offer | None:
    """None if no call may be made."""
    by_name: dict[str, Tool] = {}
    for tool in tools.offered:
        if by_name.setdefault(tool.name, tool) is not tool:
            raise _refusal(f"{tool.param}.name", f"two tools are called '{tool.name}'")
        types = schema_of(tool).get("type", "object")
        if "object" not in (types if isinstance(types, list) else [types]):
            raise _refusal(f"{tool.param}.{tool.schema_key}", "its type must be 'object'")
    if tools.mode == "none" or (tools.mode == "auto" and not (by_name or tools.allowed)):
        return None
    if not by_name:
        raise _refusal("tool_choice", "it asks for a call, and there are no tools")
    names = [tools.allowed] if isinstance(tools.allowed, str) else tools.allowed or list(by_name)
    for name in names:
        if name not in by_name:
            raise _refusal("tool_choice", f"there is no tool '{name}' in `tools`")
    shown = [tool for tool in tools.offered if not tool.is_deferred] or tools.offered
    return Offer(
        list(map(_shown, shown)),
        [by_name[name] for name in dict.fromkeys(names)],
        tools.mode == "required",
        bool(tools.allows_many),
    )


def schema_of(tool: Tool) -> dict[str, Any]:
    return cast("dict[str, Any]", tool.parameters)


def _shown(tool: Tool) -> dict[str, Any]:
    """Templates fail without a description or parameters, and no model was trained on `strict`."""
    stand_in = schema_of(tool).get(SHOWN_AS)
    schema = stand_in if isinstance(stand_in, dict) else tool.parameters
    shown = {"name": tool.name, "description": tool.description, "parameters": schema}
    return {"type": "function", "function": shown}


def _refusal(param: str, problem: str) -> RequestError:
    return RequestError(f"{param}: {problem}.", param=param)
