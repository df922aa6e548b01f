"""The tools, the format and the effort in force, once the input's items have changed them."""

from dataclasses import dataclass
from typing import Any

from gateway import omit
from gateway_responses.items import Json, refusal
from gateway_responses.tools import MOST_TOOLS


@dataclass
class Configuration:
    tools: list[Json]
    format: Json | None
    effort: Any

    def __post_init__(self) -> None:
        self.tools = list(self.tools)
        self._withdrawn: list[Json] = []

    def apply(self, item: Json, path: str) -> None:
        match item.get("type"):
            case "additional_tools" | "tool_search_output":
                for tool in _tools(item.get("tools"), f"{path}.tools"):
                    self._add(tool)
            case "configuration_update":
                reasoning, text, tools = (
                    _object(item, it, path) for it in ("reasoning", "text", "tools")
                )
                self.effort = reasoning.get("effort") or self.effort
                self.format = _object(text, "format", f"{path}.text") or self.format
                omit(*(f"reasoning.{key}" for key in reasoning if key != "effort"))
                self._update_tools(tools, f"{path}.tools")

    def _update_tools(self, update: Json, path: str) -> None:
        for key in update.keys() - {"replace", "remove", "add"}:
            raise refusal(f"{path}.{key}", "should be `add`, `remove` or `replace`")
        if update.get("replace") is not None:
            self._withdrawn += self.tools
            self.tools = []
        for at, reference in enumerate(_tools(update.get("remove"), f"{path}.remove")):
            tool = self._known(reference, f"{path}.remove[{at}]")
            self._withdrawn.append(tool)
            self.tools = [each for each in self.tools if not _is_same(each, tool)]
        for key in ("replace", "add"):
            for at, entry in enumerate(_tools(update.get(key), f"{path}.{key}")):
                match entry:
                    case {"definition": dict(tool)}:
                        self._add(tool)
                    case {"reference": dict(reference)}:
                        self._add(self._known(reference, f"{path}.{key}[{at}].reference"))
                    case _:
                        raise refusal(f"{path}.{key}[{at}]", "give a `definition` or a `reference`")

    def _known(self, reference: Json, path: str) -> Json:
        """The latest definition of a tool that is on offer, or once was."""
        del self._withdrawn[:-MOST_TOOLS]
        for tool in (*self.tools, *reversed(self._withdrawn)):
            if _is_same(tool, reference) and not reference.get("namespace"):
                return tool
        raise refusal(path, "it should name a whole tool that was defined before")

    def _add(self, tool: Json) -> None:
        """One that is there already keeps its place, and so the prompt's cached prefix."""
        place = next((at for at, each in enumerate(self.tools) if _is_same(each, tool)), None)
        if place is None:
            self.tools.append(tool)
        else:
            self.tools[place] = _merged(self.tools[place], tool)
        if len(self.tools) > MOST_TOOLS:
            raise refusal("tools", f"there are over {MOST_TOOLS}", "limit_exceeded")


def _merged(old: Json, new: Json) -> Json:
    """A search finds only some of a namespace's tools."""
    match old.get("tools"), new.get("tools"):
        case list(before), list(added):
            names = {str(each.get("name")) for each in added if isinstance(each, dict)}
            kept = (
                it for it in before if not (isinstance(it, dict) and str(it.get("name")) in names)
            )
            return new | {"tools": [*kept, *added]}
    return new


def _is_same(tool: Json, other: Json) -> bool:
    return all(tool.get(key) == other.get(key) for key in ("name", "type", "server_label"))


def _object(item: Json, key: str, path: str) -> Json:
    if not isinstance(value := item.get(key) or {}, dict):
        raise refusal(f"{path}.{key}", "should be an object")
    return value


def _tools(given: Any, path: str) -> list[Json]:
    if not isinstance(given := given or [], list) or not all(isinstance(it, dict) for it in given):
        raise refusal(path, "should be a list of tools")
    return given
