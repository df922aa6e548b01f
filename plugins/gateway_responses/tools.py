"""A request's tools as a chat's functions, and the way back from a call to its tool."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any, cast

from gateway import Tool, Toolset, read_tool
from gateway_responses.grammars import Budget, GrammarError, lark_as_regex
from gateway_responses.items import CUSTOM_KEY, Json, flat_name, refusal

MOST_TOOLS = 2048
MOST_NAME_LENGTH = 128
# The result is the client's to make, and every tool is shown from the start.
IDLE_KEYS = {"type", "output_schema", "defer_loading"}


@dataclass(frozen=True)
class Target:
    """What a function of the chat stands for."""

    name: str
    namespace: str | None = None
    is_custom: bool = False


class Toolbox:
    def __init__(self, tools: list[Json]) -> None:
        self._offered: list[Tool] = []
        self.omitted: list[str] = []
        self._targets: dict[str, Target] = {}
        self._by_namespace = defaultdict[str | None, list[str]](list)
        self._by_name: dict[str, str] = {}
        self._budget = Budget()
        for at, tool in enumerate(tools):
            if _is_built_in(tool):
                self.omitted.append(tool["type"])
            elif tool.get("type") == "namespace":
                self._add_namespace(tool, f"tools[{at}]")
            else:
                self._add(tool, f"tools[{at}]")

    def target(self, function: str) -> Target:
        return self._targets.get(function, Target(function))

    def choosing(self, choice: str | Json | None) -> Toolset:
        offered = tuple(self._offered)
        match choice:
            case None | "none" | "auto":
                return Toolset(offered, cast("Any", choice))
            case {"type": "allowed_tools", "tools": list(tools), **rest}:
                if len(tools) > MOST_TOOLS:
                    raise refusal(
                        "tool_choice.tools", f"there are over {MOST_TOOLS}", "limit_exceeded"
                    )
                names: set[str] = set()
                for at, tool in enumerate(tools):
                    if not _is_built_in(tool):
                        names.update(self._named(tool, f"tool_choice.tools[{at}]"))
                if rest.get("mode") not in ("auto", "required"):
                    raise refusal("tool_choice.mode", "should be 'auto' or 'required'")
                if not tools:
                    raise refusal("tool_choice.tools", "should have at least one")
                if names:
                    mode: Any = rest["mode"]
                    return Toolset(offered, mode, tuple(sorted(names)))
                if rest["mode"] == "auto":
                    return Toolset(offered, "none")
            case dict() if choice.get("type") == "namespace":
                return self.choosing(
                    {"type": "allowed_tools", "mode": "required", "tools": [choice]}
                )
            case dict() if not _is_built_in(choice):
                return Toolset(offered, "required", self._named(choice, "tool_choice")[0])
            case "required" if offered or not self.omitted:
                return Toolset(offered, "required")
            case str() if choice != "required":
                raise refusal("tool_choice", "should be 'none', 'auto' or 'required'")
        problem = "it demands a hosted tool, and this server runs no tools itself"
        raise refusal("tool_choice", problem, "unsupported_parameter")

    def _named(self, tool: Any, path: str) -> list[str]:
        match tool:
            case {"type": "namespace", "name": str(name)}:
                return self._by_namespace.get(name, [name])
            case {"type": "function" | "custom", "name": str(name)}:
                flat = flat_name(tool.get("namespace"), name)
                return [flat if flat in self._targets else self._by_name.get(flat, flat)]
        raise refusal(path, "should have the type 'function' or 'custom', and a name")

    def _add_namespace(self, namespace: Json, path: str) -> None:
        name, tools = _string(namespace, "name", path), namespace.get("tools")
        if not isinstance(tools, list):
            raise refusal(f"{path}.tools", "should be a list")
        if len(name) > MOST_NAME_LENGTH:
            raise refusal(f"{path}.name", f"it has over {MOST_NAME_LENGTH} characters")
        about = _string(namespace, "description", path, "")
        for at, tool in enumerate(tools):
            if _is_built_in(tool):
                self.omitted.append(tool["type"])
            else:
                self._add(tool, f"{path}.tools[{at}]", name, about)
                about = ""  # The model reads it once, with the first of them.

    def _add(self, tool: Any, path: str, namespace: str | None = None, preface: str = "") -> None:
        if not isinstance(tool, dict) or tool.get("type") not in ("function", "custom"):
            raise refusal(f"{path}.type", "should be 'function', 'custom' or 'namespace'")
        if len(self._offered) == MOST_TOOLS:
            raise refusal("tools", f"there are over {MOST_TOOLS}", "limit_exceeded")
        target = Target(_string(tool, "name", path), namespace, tool["type"] == "custom")
        function = {key: tool[key] for key in tool if key not in IDLE_KEYS}
        texts = [preface, _string(tool, "description", path, "")]
        if target.is_custom:
            parameters, rules = self._custom(function.pop("format", None), f"{path}.format")
            function |= {"parameters": parameters, "strict": True}
            texts.append(rules)
        function["name"] = name = flat_name(namespace, target.name)
        function["description"] = "\n".join(filter(None, texts)) or None
        schema = "format" if target.is_custom else "parameters"
        self._by_namespace[namespace].append(name)
        self._by_name.setdefault(target.name, name)
        self._offered.append(read_tool(function, path, schema))
        self._targets[name] = target

    def _custom(self, format: Any, path: str) -> tuple[Json, str]:
        """A schema of one string, which every model's calls can carry, and words about it."""
        match format:
            case None | {"type": "text"}:
                return _one_string({}), ""
            case {"type": "grammar", "syntax": "regex" | "lark" as syntax, "definition": str(text)}:
                try:
                    regex = lark_as_regex(text, self._budget) if syntax == "lark" else text
                except GrammarError as error:
                    raise refusal(f"{path}.definition", str(error)) from None
                schema = _one_string({"pattern": f"^(?:{regex})$"})
                rules = f"`{CUSTOM_KEY}` must follow this {syntax} grammar:\n{text}"
                return schema | {"x-shown-as": _one_string({})}, rules
        raise refusal(path, "should be text, or a grammar with a `syntax` and a `definition`")


def _one_string(keywords: Json) -> Json:
    properties = {CUSTOM_KEY: {"type": "string", **keywords}}
    closed = {"required": [CUSTOM_KEY], "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}


def _is_built_in(tool: Any) -> bool:
    """OpenAI runs it, or its models know it without a schema."""
    kind = tool.get("type") if isinstance(tool, dict) else None
    return isinstance(kind, str) and kind not in ("function", "custom", "namespace")


def _string(tool: Json, key: str, path: str, default: str | None = None) -> str:
    if not isinstance(value := default if tool.get(key) is None else tool[key], str):
        raise refusal(f"{path}.{key}", "should be a string")
    return value
