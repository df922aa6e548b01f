"""The body of `/v1/messages`, and the chat that it means."""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Discriminator,
    Field,
    Tag,
    ValidationError,
    field_validator,
    model_validator,
)
from pydantic.json_schema import SkipJsonSchema

from gateway import Hint, RequestError, RequestObject, omit
from gateway_anthropic.blocks import Cacheable, Content, Json
from gateway_anthropic.messages import HistoryReader, Turn, refusal, tool_changes

MOST_TOOLS = 2048
# A chat's fields that have another name here, or whose results a message has no place for.
REFUSED = (
    *("prompt", "max_completion_tokens", "stream_options", "functions", "function_call", "echo"),
    *("logprobs", "top_logprobs", "prompt_logprobs", "return_token_ids", "token_events"),
)
SPELLINGS = {
    "messages.*": "messages",
    "continue_final_message": "messages",
    "stop": "stop_sequences",
    "tool_choice.function": "tool_choice",
    "parallel_tool_calls": "tool_choice.disable_parallel_tool_use",
    "response_format.json_schema": "output_config.format",
    "response_format": "output_config.format",
    "reasoning_effort": "thinking",
}


class Tool(Cacheable):
    type: Literal["custom"] = "custom"
    name: str
    description: str = ""
    input_schema: Json
    input_examples: list[Json] = []
    strict: bool = False
    defer_loading: bool = Field(False, description="It is shown in the result that loads it.")
    eager_input_streaming: bool = Field(False, description="Input always streams as it is made.")
    allowed_callers: list[str] = ["direct"]

    @field_validator("allowed_callers")
    @classmethod
    def _is_direct(cls, callers: list[str]) -> list[str]:
        if "direct" not in callers:
            raise ValueError("no code runs here, so the model must call it 'direct'")
        return callers

    def definition(self) -> Json:
        examples = (f"Example: {json.dumps(it, ensure_ascii=False)}" for it in self.input_examples)
        return {
            "name": self.name,
            "description": "\n".join([self.description, *examples]),
            "parameters": self.input_schema,
        }

    def as_function(self, *, is_deferred: bool) -> Json:
        flags = {"strict": self.strict or None, "defer_loading": is_deferred or None}
        return {"type": "function", "function": self.definition() | flags}


class BuiltInTool(RequestObject):
    """Anthropic runs it, or its models know it without a schema."""

    model_config = ConfigDict(extra="allow")

    type: str
    name: str = ""


def _kind_of(tool: Any) -> str:
    kind = tool.get("type") if isinstance(tool, dict) else getattr(tool, "type", None)
    return "<custom>" if kind in (None, "custom") else "<built in>"


AnyTool = Annotated[Tool, Tag("<custom>")] | Annotated[BuiltInTool, Tag("<built in>")]


def _defined(definition: Json, path: str) -> Tool:
    try:
        return Tool.model_validate(definition, context="omit")
    except ValidationError as error:
        [first, *_] = error.errors()
        raise refusal(".".join(map(str, [path, *first["loc"]])), first["msg"]) from None


class ToolChoice(RequestObject):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool = False

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.type == "tool") != (self.name is not None):
            raise ValueError("the type 'tool' and the key 'name' go together")
        return self


class Thinking(RequestObject):
    type: Annotated[Literal["enabled", "adaptive", "disabled"], Hint] = "adaptive"
    budget_tokens: int | None = Field(None, ge=1)
    display: Annotated[Literal["summarized", "omitted"], Hint] = "summarized"


class Format(RequestObject):
    type: Literal["json_schema"]
    schema_: Json = Field(alias="schema")


class OutputConfig(RequestObject):
    effort: Annotated[Literal["low", "medium", "high", "xhigh", "max"] | None, Hint] = None
    format: Format | None = None


class CountRequest(BaseModel, strict=True, extra="allow"):
    """Further fields, such as `temperature` and `seed`, mean what they do in a chat."""

    model: str = "default"
    messages: list[Turn] = Field(min_length=1, examples=[[{"role": "user", "content": "Hi"}]])
    system: Content = []
    tools: list[Annotated[AnyTool, Discriminator(_kind_of)]] = Field([], max_length=MOST_TOOLS)
    tool_choice: ToolChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    cache_control: Json | None = Field(None, description="Every prefix is cached, marked or not.")
    context_management: Json | None = Field(None, description="A conversation is never edited.")
    output_format: Format | None = Field(None, description="As `output_config.format`.")
    thread: SkipJsonSchema[Any] = None
    compaction: SkipJsonSchema[Any] = None
    resumption: SkipJsonSchema[Json | None] = None

    def as_chat(self) -> Json:
        self._refuse_what_is_not_offered()
        tools = self._tools_in_force()
        reader = HistoryReader({it.name: it.definition() for it in tools if it.defer_loading})
        messages = list(reader.read(self.system, self.messages))
        # A search that Anthropic would run cannot load a tool here.
        can_load = not any(tool.type.startswith("tool_search") for tool in self.tools)
        functions = [
            it.as_function(is_deferred=it.defer_loading and (can_load or it.name in reader.loaded))
            for it in tools
        ]
        last: Json = messages[-1] if messages else {"role": None}
        if continues := last["role"] == "assistant" and "tool_calls" not in last:
            continues = bool(last["content"] or "reasoning_content" in last)
            del messages[len(messages) - (not continues) :]
        format, choice = self.output_config.format or self.output_format, self.tool_choice
        return dict.fromkeys(REFUSED) | {
            "model": self.model,
            "messages": messages,
            "continue_final_message": continues or None,
            "tools": functions or None,
            "tool_choice": choice and self._choice(choice),
            "parallel_tool_calls": False if choice and choice.disable_parallel_tool_use else None,
            "response_format": format
            and {"type": "json_schema", "json_schema": {"name": "reply", "schema": format.schema_}},
            "reasoning_effort": "none" if self._forbids_thinking() else None,
            "n": 1,
        }

    def allowance(self) -> tuple[str, int | None] | None:
        """Agents ask for thinking whatever the model is, so it is allowed and not demanded."""
        effort = self.output_config.effort
        if self._forbids_thinking() or not (self.thinking or effort):
            return None
        return effort or "high", self.thinking.budget_tokens if self.thinking else None

    def omitted(self) -> list[str]:
        tools = [each.name or each.type for each in self.tools if isinstance(each, BuiltInTool)]
        return [*tools, *(it for it in ("context_management", "resumption") if getattr(self, it))]

    def spellings(self) -> dict[str, str]:
        spellings = dict(SPELLINGS)
        for n, at in enumerate(at for at, tool in enumerate(self.tools) if isinstance(tool, Tool)):
            spellings[f"tools[{n}].function"] = f"tools[{at}]"
            spellings[f"tools[{n}].function.parameters"] = f"tools[{at}].input_schema"
        return spellings

    def _refuse_what_is_not_offered(self) -> None:
        if self.thread is not None:
            raise refusal("thread", "this server keeps no messages. Send the whole conversation")
        if self.compaction is not None and isinstance(self, MessagesRequest):
            raise refusal("compaction", "this server compacts nothing. Ask the model for a summary")
        if (self.resumption or {}).get("token"):
            raise refusal("resumption", "send the reply so far as the last message instead")

    def _tools_in_force(self) -> list[Tool]:
        """After the conversation's additions and removals."""
        tools = [tool for tool in self.tools if isinstance(tool, Tool)]
        if not (changes := list(tool_changes(self.messages))):
            return tools
        known, withdrawn = {tool.name: tool for tool in tools}, set[str]()
        for path, change in changes:
            match change.tool:
                case {"type": "tool_definition", "definition": dict(given)} if (
                    _kind_of(given) == "<custom>"
                ):
                    tool = _defined(given, f"{path}.tool.definition")
                case {"type": "tool_reference", "name": str(name)} if name in known:
                    tool = known[name]
                case {"type": "tool_reference", "name": name} if all(
                    it.name != name for it in self.tools
                ):
                    raise refusal(f"{path}.tool.name", "there is no such tool")
                case _:  # It is one of Anthropic's own, or an MCP server's.
                    omit(change.type)
                    continue
            known[tool.name] = tool.model_copy(update={"defer_loading": False})
            withdrawn.discard(tool.name)
            if change.type == "tool_removal":
                withdrawn.add(tool.name)
        return [tool for name, tool in known.items() if name not in withdrawn]

    def _forbids_thinking(self) -> bool:
        return self.thinking is not None and self.thinking.type == "disabled"

    def _choice(self, choice: ToolChoice) -> str | Json:
        built_in = [each.name for each in self.tools if isinstance(each, BuiltInTool)]
        has_no_other = built_in and len(built_in) == len(self.tools)
        if choice.name in built_in or (choice.type == "any" and has_no_other):
            message = "tool_choice: it demands one of Anthropic's own tools, which are not here."
            raise RequestError(message, param="tool_choice", code="unsupported_parameter")
        if choice.name is not None:
            return {"type": "function", "function": {"name": choice.name}}
        return "required" if choice.type == "any" else choice.type


class MessagesRequest(CountRequest):
    max_tokens: int = Field(ge=0, examples=[64], description="Capped at the end of the context.")
    stop_sequences: list[str] | None = None
    stream: bool = False

    def as_chat(self) -> Json:
        own = {"max_tokens": self.max_tokens, "stop": self.stop_sequences, "stream": self.stream}
        return super().as_chat() | own
